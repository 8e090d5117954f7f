"""The tables that papers print: the summary of several datasets, quoted figures, captions and labels."""

import re
import shutil

import pytest
from scipy import stats

import domainbed_ext
from domainbed_ext.errors import UserError
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.reporting.tables.presentation import Presentation
from tests.reporting.helpers import means, write_planned_runs
from tests.support.helpers import compile_latex
from tests.support.written_runs import flat, write_run

TABLES = '[[tables]]\ndataset = "PACS"\ncaption = "PACS & more"\nlabel = "tab:pacs"\n[[tables]]\ndataset = "VLCS"\n'
ROWS = (
    '[[rows]]\ncontrol_for = "C_1"\nlabel = "ERM"\n'
    '[[rows]]\nalgorithm = "CORAL"\nlabel = "C_1"\nlatex_label = \'C$_1$~\\cite{c}\'\n'
)
LITERATURE = "method,PACS,VLCS,DomainNet,Avg,latex_label\nC_1,70.1 ± 0.2,60.3,10,46.8,\nIRM,83.5,,,,IRM~\\cite{c}\n"


def accuracy(args):
    base = {"PACS": 0.8, "VLCS": 0.6}[args.dataset] + 0.01 * sum(args.test_envs)
    return base + (0.02 + 0.02 * args.trial_seed if args.algorithm == "CORAL" else 0)


def recipe_in(folder, top="", tables=TABLES, rows=ROWS):
    (folder / "paper.toml").write_text(f"steps = 1\nn_trials = 2\n{top}\n{tables}{rows}")
    return folder / "paper.toml"


def summary_of(sweep, **options):
    summary = build_report(sweep, presentation=Presentation(**options)).tables[-1]
    assert summary.is_summary
    return summary


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    """A sweep whose recipe and quoted figures have been deleted since its launch."""
    home = tmp_path_factory.mktemp("recipe")
    (home / "lit.csv").write_text(LITERATURE)
    recipe = recipe_in(home, "quoted = 'lit.csv'\ncaption = '100% of \\bad'\nlabel = 'tab:main_1'")
    sweep = write_planned_runs(recipe, tmp_path_factory.mktemp("sweep"), accuracy)
    shutil.rmtree(home)
    return sweep


def test_the_summary_has_each_datasets_average_their_mean_and_the_paired_difference(paper):
    summary = summary_of(paper)
    assert summary.columns == ["PACS", "VLCS", "Avg"]
    assert {row.name: means(row) for row in summary.rows} == {
        "ERM": [81.5, 61.5, 71.5],
        "C_1": [84.5, 64.5, 74.5],
        "C_1 (quoted)": [70.1, 60.3, 65.2],
        "IRM (quoted)": [83.5, None, None],
    }
    difference, interval = summary.rows[1].against_control, stats.ttest_1samp([2, 4], 0).confidence_interval()
    assert [difference.mean - difference.margin, difference.mean + difference.margin] == pytest.approx(interval)
    assert summary.rows[1].against_paper == pytest.approx(74.5 - 65.2)
    cells = domainbed_ext.collect(paper, table="summary", rows="C_1")
    assert cells.accuracy.tolist() == pytest.approx([84.5, 64.5, 74.5]) and set(cells.caption) == {"100% of \\bad"}


def test_a_summary_that_stands_alone_has_the_caveats_and_the_quoted_figures_as_printed(tmp_path):
    (tmp_path / "lit.csv").write_text("method,PACS,VLCS\nIRM,83.5 ± 0.25,78.5\n")
    recipe = recipe_in(tmp_path, "quoted = 'lit.csv'", rows=f'{ROWS}[[rows]]\nalgorithm = "VAUE"\nsteps = 2')
    sweep = write_planned_runs(recipe, tmp_path / "sweep", accuracy)
    domainbed_ext.collect(sweep, text=True, table="summary", rows=["VAUE", "IRM (quoted)"])
    text = (sweep / "results.txt").read_text()
    assert "83.5 +/- 0.25" in text and "Not shown: 2 further rows" in text and text.count("were not run here") == 1
    assert 'For VAUE the nearest is "ERM"' in text


def test_options_name_a_searched_row_with_or_without_its_number_of_samples(tmp_path):
    recipe = recipe_in(tmp_path, rows=ROWS + "search = { mmd_gamma = [0.1, 1] }")
    sweep = write_planned_runs(recipe, tmp_path / "sweep", accuracy)
    (row,) = summary_of(sweep, rows=["C_1"], baseline="ERM", rename={"C_1": "Ours"}).rows
    assert row.label == "Ours [2 samples]" and row.against_baseline.mean == pytest.approx(3)
    assert summary_of(sweep, rename={"C_1 [2 samples]": "Ours"}).rows[1].label == "Ours"


def test_a_row_that_lacks_one_run_has_no_mean(tmp_path):
    def all_but_one(args):
        is_undone = (args.dataset, args.algorithm, args.test_envs, args.trial_seed) == ("VLCS", "CORAL", [3], 1)
        return None if is_undone else accuracy(args)

    control, method = summary_of(write_planned_runs(recipe_in(tmp_path), tmp_path / "sweep", all_but_one)).rows
    assert means(control)[-1] == 71.5 and means(method) == [84.5, 63.5, None] and not method.against_control
    assert [cell.trials for cell in method.cells[:2]] == [2, 1]


@pytest.mark.parametrize(
    ("further_table", "options"),
    [
        ("", {"test_envs": [0]}),
        ('[[tables]]\ndataset = "OfficeHome"\n', {"datasets": ["PACS", "VLCS"]}),
        ('[[tables]]\ndataset = "PACS"\ntitle = "small"\nhparams = { batch_size = 2 }\n', {}),
    ],
)
def test_some_targets_some_datasets_or_a_dataset_twice_give_no_mean(further_table, options, tmp_path):
    recipe = recipe_in(tmp_path, tables=TABLES + further_table)
    summary = summary_of(write_planned_runs(recipe, tmp_path / "sweep", accuracy, **options))
    assert [row.cells[-1] for row in summary.rows] == [None, None]
    assert bool(summary.rows[0].cells[0]) == bool(further_table)


@pytest.mark.parametrize("change", ["nothing", "flags", "recipe"])
def test_datasets_that_are_launched_apart_have_a_mean_only_with_the_same_settings(change, tmp_path):
    tables, sweep = TABLES + "hparams = { batch_size = 2 }\n", tmp_path / "sweep"
    write_planned_runs(recipe_in(tmp_path, tables=tables), sweep, accuracy, datasets=["PACS"])
    assert not any(table.is_summary for table in build_report(sweep).tables)
    recipe = recipe_in(tmp_path, tables=tables, rows=ROWS + ("hparams = { lr = 0.1 }" if change == "recipe" else ""))
    write_planned_runs(recipe, sweep, accuracy, datasets=["VLCS"], steps=2 if change == "flags" else None)
    assert any(row.cells[-1] for row in summary_of(sweep).rows) == (change == "nothing")
    write_planned_runs(recipe, sweep, accuracy, steps=2 if change == "flags" else None)
    assert [means(row)[-1] for row in summary_of(sweep).rows] == [71.5, 74.5]


def test_a_single_source_table_and_its_summary_have_each_methods_average(tmp_path):
    sweep = write_planned_runs(recipe_in(tmp_path), tmp_path / "sweep", accuracy, single_source=True)
    *_, control, method = build_report(sweep).tables[0].rows
    # The run on source s scores 86 - s on each target.
    assert means(control) == [84, pytest.approx(84 + 1 / 3), pytest.approx(84 + 2 / 3), 85, 84.5]
    assert method.against_control.mean == pytest.approx(3)
    assert [means(row) for row in summary_of(sweep).rows] == [[84.5, 64.5, 74.5], [87.5, 67.5, 77.5]]
    assert "Backbone" in build_report(sweep, presentation=Presentation(rows=[method.label])).tables[0].notes_text


def test_a_method_that_lacks_a_source_has_no_average_over_sources(tmp_path):
    for source in range(3):
        write_run(tmp_path, [env for env in range(4) if env != source], flat(0.1 * source))
    assert means(build_report(tmp_path).tables[0].rows[-1]) == [None, None, None, 10, None]


def test_fragments_share_a_document_and_only_latex_labels_are_not_escaped(paper, tmp_path):
    domainbed_ext.collect(paper, fragment=True, output=tmp_path / "all.tex")
    domainbed_ext.collect(paper, fragment=True, output=tmp_path / "vlcs.tex", table="vlcs", rename={"C_1": "C_2"})
    domainbed_ext.collect(paper, fragment=True, output=tmp_path / "own.tex", table="PACS", label="own", caption="A_1")
    first, renamed, own = ((tmp_path / f"{name}.tex").read_text() for name in ("all", "vlcs", "own"))
    for text in (r"\caption{PACS \& more}", r"{100\% of \textbackslash{}bad}", r"IRM~\cite{c} (quoted) & 83.5 &"):
        assert text in first
    assert first.count(r"C$_1$~\cite{c} &") == 3 and r"70.1 $\pm$ 0.2" in first
    assert r"C\_2 &" in renamed and r"\caption{A\_1}" in own
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\ref{tab:main_1}\ref{tab:pacs}\ref{own}"
        r"\input{all}\input{vlcs}\input{own}\begin{thebibliography}{1}\bibitem{c}C\end{thebibliography}\end{document}"
    )
    compile_latex(tmp_path / "paper.tex")
    assert not re.search("multiply|undefined", compile_latex(tmp_path / "paper.tex"))

    domainbed_ext.collect(paper, output=tmp_path / "whole", text=True, latex=True, markdown=True, csv=True, html=True)
    assert compile_latex(tmp_path / "whole.tex") and not list(paper.glob("results*"))
    for suffix in ("txt", "md", "csv", "html"):
        content = (tmp_path / f"whole.{suffix}").read_text()
        assert "100% of" in content and "74.5" in content and "quoted" in content and "cite" not in content


@pytest.mark.parametrize(
    "sheet",
    [
        "method,venue,year,A,C,P,S\nIRM,arXiv,2019,80,70,90,60.4\n",
        "\ufeffFrom the paper\r\n\r\nAlgorithm;Sketch;photo;Art painting;cartoon;Avg.\r\nIRM;60,4;90 %;80;70;75,1\r\n",
        "dataset,method,A,C,P,S,L\nVLCS,IRM,,1,,2,3\npacs,IRM,80,70,90,60.4,-\n",
    ],
)
def test_quoted_figures_are_found_by_their_headings(sheet, tmp_path):
    (tmp_path / "lit.csv").write_text(sheet, newline="")
    recipe = recipe_in(tmp_path, tables='[[tables]]\ndataset = "PACS"\nquoted = "lit.csv"\n')
    (table,) = build_report(write_planned_runs(recipe, tmp_path / "sweep", lambda args: None)).tables
    assert table.rows[-1].name == "IRM (quoted)" and means(table.rows[-1]) == [80, 70, 90, 60.4, 75.1]


@pytest.mark.parametrize(
    ("top", "sheet", "at_fault"),
    [
        ("quoted = 'lot.csv'", "", "lot.csv"),
        ("quoted = 'lit.csv'", "method,Avg\nIRM,80\n", "`dataset`"),
        ("quoted = 'lit.csv'", "method,DomainNet\nIRM,30\n", "no figure"),
        ("quoted = 'lit.csv'", "name,PACS\nIRM,80\n", "`method`"),
        ("quoted = 'lit.csv'", "method,PACS,VCLS\nIRM,80,70\n", "VCLS"),
        ("quoted = 'lit.csv'", "method,dataset,Avg\nIRM,PCAS,70\n", "PCAS"),
        ("quoted = 'lit.csv'", "method,PACS\nIRM,good\n", "'good'"),
        ("quoted = 'lit.csv'", "method,PACS\nIRM,0.8\n", "percent"),
        ("quoted = 'lit.csv'", "method,PACS\nIRM,80\nIRM,81\n", "line 3"),
        ("quoted = 'lit.csv'", "method,PACS,latex_label\nIRM,80,A & B\n", "latex_label"),
        ("quoted = 'lit.csv'", "method,PACS,latex_label\nIRM,80,\\cite{a\n", "latex_label"),
        ("quoted = 'lit.csv'", "method,PACS,latex_label\nIRM,80,A_b~\\cite{a_b}\n", "latex_label"),
        ("label = 'a}b'", "", "`label`"),
        ("label = 'tab:pacs'", "", "`label`"),
        ("[[tables]]\ndataset = 'VLCS'\nhparams = { lr = 0.1 }", "", "`title`"),
        ("[hparams]\ncaption = 'Mine'", "", "`caption`"),
        ("quoted = 'lit.csv'\n[[rows]]\nalgorithm = 'VAUE'\nquoted_as = 'IMR'", "method,PACS\nIRM,80\n", "`quoted_as`"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(top, sheet, at_fault, tmp_path):
    (tmp_path / "lit.csv").write_text(sheet)
    with pytest.raises(UserError, match=re.escape(at_fault)):
        write_planned_runs(recipe_in(tmp_path, top), tmp_path / "sweep", accuracy)


def test_a_latex_label_whose_backslash_toml_has_read_is_refused_until_it_has_single_quotes(tmp_path):
    row = '[[rows]]\nalgorithm = "ERM"\nlatex_label = "\\textbf{ERM}"'
    with pytest.raises(UserError, match="latex_label"):
        write_planned_runs(recipe_in(tmp_path, rows=row), tmp_path / "sweep", accuracy)
    sweep = write_planned_runs(recipe_in(tmp_path, rows=row.replace('"', "'")), tmp_path / "sweep", lambda args: None)
    assert summary_of(sweep).rows[0].spec.latex == ("ERM", r"\textbf{ERM}")
