"""Tables for a paper: chosen rows, new labels, costs and fragments."""

import re
import shutil
import string

import pytest

import domainbed_ext
from domainbed_ext.errors import UserError
from domainbed_ext.reporting.tables.presentation import Presentation
from tests.reporting.helpers import QUICK, launch_two_rows
from tests.support.helpers import ROOT, TINY, command, compile_latex, main_tables, records


@pytest.fixture(scope="module")
def rivals(data, tmp_path_factory):
    sweep, hparams = tmp_path_factory.mktemp("rivals"), TINY | {"lr_schedule": "cosine"}
    flags = {"recipe": "rivals", "datasets": "ImageFolder", "data_dir": data, "steps": 9, "test_envs": 0}
    assert command("sweep", "launch", output_dir=sweep, hparams=hparams, n_trials=1, **flags, **QUICK) == 0
    return sweep


def test_rivals_have_equal_gradient_steps_and_the_control_shares_schedule_and_averaging(rivals):
    (table,) = main_tables(rivals)
    assert len(table.rows) == 11 and {row.runs[0].header.info.gradient_steps for row in table.rows} == {9}
    matched = [row.label for row in table.rows if row.against_control]
    assert matched == ["CMCL", "VAUE", "CMCL with VAUE's alignment"]
    assert "batch_size 4, averaging ema, lr_schedule cosine" in table.notes_text


def test_rows_are_chosen_ordered_and_renamed_in_the_notes_too_and_have_their_costs(rivals, said):
    rename = {"VAUE": "Ours", "ERM with averaging": "ERM"}
    presentation = Presentation(rows=["VAUE", "SWAD"], rename=rename, columns=["time", "memory", "parameters"])
    (table,) = main_tables(rivals, presentation=presentation)
    assert [row.label for row in table.rows] == ["Ours", "SWAD"] and "Not shown: 9 further rows." in table.notes_text
    assert '"ERM" for Ours' in table.notes_text and "VAUE" not in table.notes_text
    first, last = records(table.rows[1].runs[0].folder)
    assert table.rows[1].costs == {
        "Training (min)": pytest.approx((first["step_time"] + 8 * last["step_time"]) / 60),
        "Peak memory (GiB)": last["host_gb"],
        "Parameters (M)": pytest.approx(0.11, abs=0.005),
    }
    assert command("collect_results", input_dir=rivals, baseline="VAU") == 2 and "'VAU'" in said()


def test_a_fragment_compiles_inside_a_two_column_article(rivals, said):
    flags = {"baseline": "SWAD", "columns": ["time", "parameters"], "rename": ["DSU", f"R{string.punctuation}"]}
    said()
    assert command("collect_results", input_dir=rivals, latex=True, fragment=True, **flags) == 0
    fragment = (rivals / "results_fragment.tex").read_text()
    assert fragment == said() and "documentclass" not in fragment and r"\label{tab:rivals-" in fragment
    (rivals / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}Text.\input{results_fragment}\end{document}"
    )
    assert "Overfull" not in compile_latex(rivals / "paper.tex")


def test_a_baseline_that_is_the_control_has_one_column_and_a_table_can_stand_alone(data, tmp_path, capsys):
    shutil.copytree(data, tmp_path / "data")
    shutil.copytree(data / "art", tmp_path / "data/copy")
    with_a_warning = "hparams = { find_copies = false }"
    sweep = launch_two_rows(tmp_path, tmp_path / "data", with_a_warning, 'algorithm = "CORAL"', test_envs="copy")
    capsys.readouterr()
    assert command("collect_results", input_dir=sweep, baseline="ERM", latex=True, fragment=True, no_notes=True) == 0
    fragment, warnings = capsys.readouterr()
    assert fragment.count("vs. ") == 1 and "minipage" not in fragment and "Protocol" not in fragment
    assert "Warning:" in warnings and "test images" in warnings


def test_the_costs_of_the_dataframe_are_not_rounded(rivals):
    cells = domainbed_ext.collect(rivals, rows="SWAD", columns=["time", "parameters"]).dropna(subset="folders")
    (line,) = cells.to_dict("records")
    first, last = records(line["folders"])
    assert line["Training (min)"] == pytest.approx((first["step_time"] + 8 * last["step_time"]) / 60)
    assert line["Training (min)"] > 0 and line["Parameters (M)"] == last["run"]["trained_parameters"] / 1e6


@pytest.mark.parametrize(
    ("options", "at_fault"),
    [
        ({"rows": ["VAU"]}, "'VAU'"),
        ({"rename": {"CMCL": "VAUE"}}, "'VAUE'"),
        ({"baseline": "CMCL (quoted)"}, "CMCL (quoted)"),
        ({"columns": ["money"]}, "money"),
        ({"fragment": True}, "--fragment"),
        ({"notes": False, "all_notes": True}, "--all_notes"),
        ({"recipe": "pacs_cpu", "plain": True}, "--plain"),
        ({"recipe": "pacs_gpu"}, "'pacs_gpu'"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, at_fault):
    with pytest.raises(UserError, match=re.escape(at_fault)):
        domainbed_ext.collect(ROOT / "results/pacs_cpu", **options)
