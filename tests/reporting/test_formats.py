"""Text, Markdown, LaTeX, HTML, CSV and figures. In each of them, users' names stay text."""

import csv
import io
import re
import shutil

import pandas as pd
import pytest
from PIL import Image

import domainbed_ext
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.reporting.render import figures, latex
from domainbed_ext.reporting.render.text import as_markdown, as_text
from domainbed_ext.runs.storage.run_folder import read_records
from tests.reporting.helpers import launch_two_rows, notes, write_planned_runs
from tests.support.helpers import (
    ROOT,
    TINY,
    command,
    compile_latex,
    launch,
    main_tables,
    make_folder,
    records,
    run_folders,
    write_picture,
)
from tests.support.written_runs import write_row, write_run


def test_awkward_names_stay_text_in_every_format(tmp_path, said):
    domains = ["=1+1 $x^{2$ #~\\", "R&D 50%", "[art_painting] <b>|é写真"]
    root, sweep = make_folder(tmp_path / "<i>&_", domains), tmp_path / "sweep_1"
    assert launch(root, sweep, algorithms=["ERM", "VAUE"]) == 0
    shutil.rmtree(run_folders(sweep)[0])
    assert command("collect_results", input_dir=sweep, latex=True, markdown=True, html=True, csv=True) == 0
    page = (sweep / "results.html").read_text()
    assert "R&amp;D 50%" in page and "&lt;b&gt;|é写真" in page and "<i>" not in page
    assert "data:image/png" in page and "http" not in page and "5 done, 1 not started" in page
    assert r"\[art\_painting\] \<b\>\|é写真" in (sweep / "results.md").read_text()
    cells = pd.read_csv(io.StringIO((sweep / "results.csv").read_text()))
    assert list(cells["column"][:3]) == [f"'{domains[0]}", *domains[1:]] and cells["accuracy"].dtype == float
    vaue = [folder for folder in run_folders(sweep) if records(folder)[0]["args"]["algorithm"] == "VAUE"]
    assert command("plot", "curves", runs=vaue, output=tmp_path / "curves.png") == 0
    assert Image.open(tmp_path / "curves.png").format == "PNG" and (tmp_path / "curves.pdf").exists()
    header, scored = read_records(vaue[0])
    curves = [line.get_ydata().tolist() for line in figures.averaging_curves(vaue[:1]).axes[0].lines]
    sources = [env for env in range(3) if env not in header.args.test_envs]
    assert curves == [
        pytest.approx([50 * sum(record[f"{model}env{env}_out_acc"] for env in sources) for record in scored])
        for model in ("online_", "")
    ]
    assert "Missing character" not in compile_latex(sweep / "results.tex")


def test_control_characters_in_names_stay_text(tmp_path, said):
    root = make_folder(tmp_path / "data", ["two\nlines", "b", "c"], ["\x1b[2Jcat", "dog"])
    odd = write_picture(root / "b/dog/one\rtwo.png")
    assert launch(root, tmp_path / "sweep", test_envs="two\nlines") == 0
    (run,) = (tmp_path / "sweep").glob("*/model_best.pkl")
    assert command("predict", model=run, images=root / "b", output=tmp_path / "out.csv") == 0
    assert command("evaluate", model=run, images=root) == command("collect_results", input_dir=tmp_path / "sweep") == 0
    assert command("inspect_data", dataset="ImageFolder", data_dir=root, output_dir=tmp_path, hparams=TINY) == 0
    output = said() + run.with_name("out.txt").read_text()
    assert "\x1b" not in output and "two\nlines" not in output and r"\x1b[2Jcat" in output
    assert r"of two\nlines" in notes(tmp_path / "sweep")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 12 and rows[-1][0] == str(odd)
    assert command("predict", model=run, images=tmp_path / "out.csv", output=tmp_path / "again.csv") == 0


def test_runs_that_may_have_failed_to_train_are_a_list(tmp_path):
    write_row(tmp_path, 0.5, algorithm="VAUE")
    for env in (0, 1):
        write_run(tmp_path, [env], [([0.1] * 4, [0.1] * 4)])
    report = build_report(tmp_path)
    assert as_text(report).count("\n  - ERM (target") == as_markdown(report).count("\n  - ERM (target") == 4
    (tmp_path / "results.tex").write_text(latex.as_document(report))
    assert latex.as_document(report).count(r"\item ERM (target") == 4 and compile_latex(tmp_path / "results.tex")


def test_the_sensitivity_figure_shows_the_cells_and_its_legend_only_what_is_drawn(data, tmp_path):
    sweep = launch_two_rows(
        tmp_path, data, "", 'algorithm = "CORAL"\nvary = { mmd_gamma = [0.1, 10] }', test_envs="photo"
    )
    (panel,) = domainbed_ext.plot("lambdas", input_dir=sweep).axes
    assert {text.get_text() for text in panel.get_legend().get_texts()} == {"photo", "photo, control"}
    control, *cells = (row.cells[1].mean for row in main_tables(sweep)[0].rows)
    assert list(panel.lines[-1].get_ydata()) == [control, control]
    assert panel.containers[0].lines[0].get_xydata().tolist() == [[0.1, cells[0]], [10, cells[1]]]


@pytest.mark.parametrize(
    ("vary", "scale", "ticks"),
    [
        ("mmd_gamma = [10, 0.1, 1]", "log", None),
        ("mmd_gamma = [0, 0.1, 1, 10]", "symlog", None),
        ("mmd_gamma = [0.1, 0.5, 1]", "linear", None),
        ("freeze_bn = [true, false]", "linear", ["true", "false"]),
        ("optimizer = ['sgd', 'adamw']", "linear", ["sgd", "adamw"]),
    ],
)
def test_each_methods_study_has_a_panel_with_the_axis_that_its_values_call_for(vary, scale, ticks, tmp_path):
    rows = "".join(f"[[rows]]\nalgorithm = 'CORAL'\nlabel = '{label}'\nvary = {{ {vary} }}\n" for label in "ab")
    (tmp_path / "mine.toml").write_text(f"steps = 1\nn_trials = 1\n[[tables]]\ndataset = 'PACS'\n{rows}")
    sweep = write_planned_runs(tmp_path / "mine.toml", tmp_path / "sweep", lambda args: 0.5, test_envs=[0])
    panels = domainbed_ext.plot("lambdas", input_dir=sweep).axes
    assert [panel.get_xscale() for panel in panels] == [scale, scale]
    assert ticks in (None, [text.get_text() for text in panels[0].get_xticklabels()])


def test_the_recipes_control_is_drawn_with_its_value_if_it_matches_no_varied_row(tmp_path):
    rows = "rows = [{ algorithm = 'CORAL', vary = { lr = [0.1, 0.2] } }, { control_for = 'CORAL' }]"
    (tmp_path / "mine.toml").write_text(f"steps = 1\nhparams = {{ lr = 0.3 }}\n{rows}\n[[tables]]\ndataset = 'PACS'")
    sweep = write_planned_runs(tmp_path / "mine.toml", tmp_path / "sweep", lambda args: args.overrides["lr"])
    control = domainbed_ext.plot("lambdas", input_dir=sweep).axes[0].lines[-1]
    assert control.get_label() == "Avg, control (0.3)" and list(control.get_ydata()) == pytest.approx([30, 30])


def test_a_figures_title_has_two_lines_and_no_spelled_out_line_break():
    run = build_report(ROOT / "results/pacs_cpu").tables[0].rows[1].folders(0)[0]
    (panel,) = domainbed_ext.plot("curves", runs=run).axes
    assert panel.get_title() == "CMCL on PACS\ntarget art_painting"
    curves = figures.table_curves(build_report(run).tables[0])
    assert curves.axes[0].get_ylabel() == "Source validation\naccuracy (%)"
    assert figures.literal("a\nb", "$c$") == "a\\nb\n\\$c\\$"


@pytest.mark.parametrize("is_single_run", [False, True])
def test_the_pages_links_lead_to_the_selected_runs(is_single_run, tmp_path):
    runs = write_row(tmp_path, 0.5)
    folder, expected = (runs[0], runs[:1]) if is_single_run else (tmp_path, runs)
    assert command("collect_results", input_dir=folder, html=True) == 0
    links = re.findall('href="([^"]*)"', (folder / "results.html").read_text())
    assert {folder / link for link in links} == set(expected)
