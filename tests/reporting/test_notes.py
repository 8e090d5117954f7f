"""The notes state only what the records show, and hide nothing that keeps a figure from misleading."""

import re
import shutil

import pytest

import domainbed_ext
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.reporting.render.grid import lay_out
from domainbed_ext.reporting.tables.note import NoteKind
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.runs import selection
from tests.reporting.helpers import copy_of_results, first_table, means, notes, notes_of_kind
from tests.support import layouts
from tests.support.helpers import ROOT, TINY, command, launch, main_tables, make_folder, write_picture
from tests.support.written_runs import flat, write_row, write_run


@pytest.mark.parametrize("plans", sorted(ROOT.glob("results/*/plans")), ids=lambda path: path.parent.name)
def test_a_table_has_at_most_four_lines_of_protocol(plans):
    presentation = Presentation(columns=["time", "steps"])
    for table in build_report(plans.parent, presentation=presentation).tables:
        assert 1 <= len(notes_of_kind(table, NoteKind.PROTOCOL)) <= 4


def test_the_details_are_behind_a_flag_and_what_could_mislead_is_not(tmp_path, said):
    sweep = copy_of_results("pacs_cpu", tmp_path)
    remark, quotation, precision = "a twentieth as many images", "not run here", "same precision"
    assert command("collect_results", input_dir=sweep) == 0
    quiet = said()
    assert all(text in quiet for text in (remark, quotation, precision, "One trial", "Protocol:"))
    assert "fingerprint" not in quiet

    assert command("collect_results", input_dir=sweep, all_notes=True) == 0
    full = said()
    assert "fingerprint" in full and set(quiet.splitlines()) < set(full.splitlines())

    assert command("collect_results", input_dir=sweep, no_notes=True) == 0
    output, bare = said(), (sweep / "results.txt").read_text()
    assert all(text in output and text not in bare for text in (remark, quotation, precision))


def test_a_label_that_reads_like_a_warning_makes_none(tmp_path):
    write_row(tmp_path, 0.5, info={}, dataset="Mine")
    write_row(tmp_path, 0.6, algorithm="CORAL", info={"min_sources": 3}, dataset="Mine")
    write_run(tmp_path, [0, 1], flat(0.5), info={}, dataset="Mine")
    tables = build_report(tmp_path, presentation=Presentation(rename={"CORAL": "Warning: slow"})).tables
    table, averages = (table for table in tables if table.rule == selection.LEAVE_ONE_OUT.name)
    assert any(note.text.startswith("Warning: slow") for note in table.notes)
    assert not notes_of_kind(averages, NoteKind.WARNING) + notes_of_kind(table, NoteKind.WARNING)


def test_an_unknown_precision_is_not_taken_for_another_one(tmp_path):
    write_row(tmp_path, 0.5, dataset="Mine")
    write_row(tmp_path, 0.6, algorithm="CORAL", info={"environments": list("0123")}, dataset="Mine")
    assert len(first_table(tmp_path).rows) == 2 and "same precision" not in notes(tmp_path)


def test_hiding_the_rows_that_trained_well_does_not_hide_a_run_that_failed(tmp_path):
    write_row(tmp_path, 0.5, algorithm="VAUE")
    write_run(tmp_path, [0], [([0.1] * 4, [0.1] * 4)])
    for shown, warning_count in (("ERM", 1), ("VAUE", 0)):
        (table,) = main_tables(tmp_path, presentation=Presentation(rows=[shown]))
        assert len(notes_of_kind(table, NoteKind.WARNING)) == warning_count


def test_rows_that_differ_in_precision_get_a_warning(tmp_path):
    write_row(tmp_path, 0.5, info={"precision": "bf16"}, dataset="Mine")
    write_row(tmp_path, 0.6, algorithm="CORAL", info={"precision": "fp32"}, dataset="Mine")
    (warning,) = notes_of_kind(first_table(tmp_path), NoteKind.WARNING)
    assert "bf16 for ERM; fp32 for CORAL" in warning.text


@pytest.mark.parametrize(
    ("name", "layout", "flags", "expected"),
    [
        ("OfficeHome", "domainbed", {}, "a seeded split with 10% for validation, in place of the official one"),
        ("OfficeHome", "dassl", {}, "official split, tested on all of the target. "),
        ("VLCS", "dassl", {}, "tested on all of the target (Dassl tests on its test/ folder alone)"),
        ("miniDomainNet", "dassl", {}, "tested on the target's own test list"),
        ("PACS", "dassl", {"split": None, "uda_holdout_fraction": 0.5}, "tested on 40% of the target"),
    ],
)
def test_the_protocol_is_the_one_that_ran(name, layout, flags, expected, tmp_path):
    root = layouts.build(tmp_path / "data", name, layout)
    assert launch(root, tmp_path / "sweep", datasets=name, test_envs=0, **{"split": "official"} | flags) == 0
    assert expected in notes(tmp_path / "sweep")


def test_what_a_forks_records_do_not_show_is_unknown(tmp_path):
    for folder in write_row(tmp_path, 0.5):
        (folder / "results.jsonl").write_text((folder / "results.jsonl").read_text().replace('"resnet18": false, ', ""))
    for subject in ("Data", "Test images", "Backbone", "Precision"):
        assert f"{subject}: unknown." in notes(tmp_path)


@pytest.mark.parametrize("hparams, has_tau", [({}, True), ({"align_min_side": 99}, False)])
def test_samples_are_not_said_to_differ_in_what_has_no_effect(data, tmp_path, hparams, has_tau):
    assert launch(data, tmp_path, algorithms=["VAUE"], test_envs=0, n_hparams=2, hparams=TINY | hparams) == 0
    (named,) = re.findall(r"The samples differ in (.*)\.", notes(tmp_path))
    assert "lr" in named and "resnet_dropout" not in named and ("tau" in named) == has_tau


def test_precisions_that_share_a_row_are_noted(data, tmp_path):
    for env, precision in enumerate(["bf16", "fp32"]):
        assert launch(data, tmp_path, test_envs=env, hparams=TINY | {"precision": precision}) == 0
    assert "Precision: bf16 and fp32." in notes(tmp_path) and "not all in the same precision" in notes(tmp_path)


@pytest.mark.parametrize("mixed, named", [(["CORAL", "ERM"], "ERM, CORAL"), (["CORAL", "ERM", "VAUE"], "each row")])
def test_rows_of_mixed_precision_share_one_warning(tmp_path, mixed, named):
    for algorithm in ("ERM", "CORAL", "VAUE"):
        for env, precision in enumerate(["fp32", "bf16" if algorithm in mixed else "fp32"]):
            write_run(tmp_path, [env], flat(0.5), {"precision": precision}, algorithm=algorithm)
    assert re.findall("the runs of (.*) were not all in the same precision", notes(tmp_path)) == [named]


def test_target_images_that_a_source_has_are_left_out_or_else_warned_of(tmp_path):
    root = make_folder(tmp_path / "data")
    shutil.copytree(root / "art/cat", root / "photo/cat/from_art")
    assert launch(root, tmp_path / "default", test_envs=0) == 0
    assert not notes_of_kind(first_table(tmp_path / "default"), NoteKind.WARNING)
    assert "in its target too: 5." in notes(tmp_path / "default")
    assert launch(root, tmp_path / "kept", test_envs=0, hparams=TINY | {"find_copies": False}) == 0
    assert "of the target art's 12 test images are in a source" in notes(tmp_path / "kept")


def test_classes_that_no_source_has_and_the_test_sizes_stand_under_the_table(tmp_path):
    root = make_folder(tmp_path / "data")
    (root / "art" / "dog").rename(root / "art" / "dogs")
    write_picture(root / "video" / "cat" / "only.png")
    assert launch(root, tmp_path / "sweep") == 0
    assert "the target art has classes that no source trains on: dogs." in notes(tmp_path / "sweep")
    assert "Test images: 12 of art, 12 of photo, 12 of sketch, 1 of video." in notes(tmp_path / "sweep")


@pytest.mark.parametrize(("sources", "target", "warns"), [(0.14, 0.5, True), (0.4, 0.5, False), (0.5, 0.01, False)])
def test_a_run_that_learnt_nothing_counts_and_is_named_on_its_sources_alone(tmp_path, sources, target, warns):
    write_row(tmp_path, 0.5, algorithm="VAUE")
    write_run(tmp_path, [1], [([sources, target, sources, sources], [target] * 4)])
    write_run(tmp_path, [0], [([0.1] * 4, [0.1] * 4)], algorithm="VAUE", hparams_seed=1)  # a sample that lost
    table, averages = build_report(tmp_path).tables[:2]
    assert means(table.rows[0])[1] == 100 * target
    warnings = [str(note) for note in notes_of_kind(table, NoteKind.WARNING)]
    assert len(warnings) == warns == len(notes_of_kind(averages, NoteKind.WARNING))
    assert all(
        "1 run that" in note and "- ERM [1 sample] (target C, trial 0: 14.0% against 50.0%)" in note
        for note in warnings
    )


def test_a_table_says_how_swad_differs_from_its_authors_code(data, tmp_path):
    assert launch(data, tmp_path, algorithms="SWAD", test_envs=0) == 0
    assert any("authors' code" in note.text for note in notes_of_kind(main_tables(tmp_path)[0], NoteKind.CAVEAT))


def test_labels_that_read_as_lists_can_be_told_apart_in_the_notes(tmp_path):
    write_row(tmp_path, 0.5, info={"precision": "bf16"})
    for algorithm in ("CORAL", "VAUE"):
        write_row(tmp_path, 0.6, algorithm=algorithm, info={"precision": "fp32"})
    assert "fp32 for CORAL, VAUE." in notes(tmp_path)
    renamed = build_report(tmp_path, presentation=Presentation(rename={"VAUE": "VAUE, ours"})).tables[0]
    assert 'fp32 for "CORAL", "VAUE, ours".' in renamed.notes_text
    renamed = build_report(tmp_path, presentation=Presentation(rename={"ERM": "A and B", "CORAL": "C and D"})).tables[0]
    assert 'bf16 for A and B; fp32 for "C and D", "VAUE".' in renamed.notes_text


def test_data_that_two_formats_fingerprint_differently_is_named_once(tmp_path):
    write_row(tmp_path, 0.5, info={})
    write_row(tmp_path, 0.6, algorithm="CORAL", info={"format_version": 2, "fingerprint": "g", "size_fingerprint": "f"})
    (note,) = [note.text for note in first_table(tmp_path).notes if note.text.startswith("Data:")]
    assert "Data: 36 images in 4 domains, fingerprint g (4 of 8 runs recorded only its classes and file sizes)." in note


@pytest.mark.parametrize(("domains_per_batch", "equals_erm"), [(1, True), (2, False)])
def test_a_row_says_if_it_equals_erm(domains_per_batch, equals_erm, tmp_path):
    write_row(tmp_path, 0.5, algorithm="CORAL", info={}, hparams={"domains_per_batch": domains_per_batch})
    assert ("equals ERM" in lay_out(first_table(tmp_path)).rows[0].label) == equals_erm
    assert ("equals_erm" in domainbed_ext.collect(tmp_path)) == equals_erm


def test_imbalanced_classes_are_tabulated_by_balanced_accuracy(tmp_path):
    root = make_folder(tmp_path / "data", per_class=8)
    for path in [path for folder in root.glob("*/cat") for path in sorted(folder.iterdir())[2:]]:
        path.unlink()
    assert launch(root, tmp_path / "sweep", test_envs=0) == 0
    by_default = domainbed_ext.collect(tmp_path / "sweep")
    assert by_default.equals(domainbed_ext.collect(tmp_path / "sweep", metric="balanced_accuracy"))
    assert "accuracy" not in by_default and "accuracy" in domainbed_ext.collect(tmp_path / "sweep", metric="accuracy")
