"""What `inspect_data` counts, lists and draws."""

import shutil

import numpy as np
import pytest
from PIL import Image

from domainbed_ext.api.data import inspect_data
from tests.datasets.test_manifest import rows_of, saved
from tests.support import layouts
from tests.support.helpers import TINY, command, make_folder, train


def test_the_counts_and_the_problems_come_back_as_data(tmp_path):
    root = make_folder(tmp_path / "data")
    (root / "photo/cat/0.png").unlink()
    shutil.copy(root / "art/cat/1.png", root / "sketch/dog/copy.png")
    report = inspect_data("ImageFolder", root, hparams=TINY, output_dir=tmp_path / "sheets")
    assert report.domains.loc["photo", ["images", "train", "validation", "test"]].tolist() == [14, 12, 2, 12]
    assert report.classes.loc["cat"].to_dict() == {"art": 5, "photo": 4, "sketch": 5}
    assert list(report.near_duplicates.path) == [str(root / "art/cat/1.png"), str(root / "sketch/dog/copy.png")]
    assert [kind for kind, files in report.problem_files.items() if files] == ["two_labels"]
    assert sorted((tmp_path / "sheets").iterdir()) == [*report.contact_sheets, report.near_duplicates_file]
    assert report.is_trainable and report.fingerprint in str(report)


@pytest.mark.parametrize(("kind", "setting"), [("missing", "allow_missing_files"), ("unreadable", "skip_bad_files")])
def test_the_verdict_is_that_of_training_under_the_same_settings(kind, setting, tmp_path):
    root = make_folder(tmp_path / "data")
    sheet = saved(root, rows_of(root))
    (root / "photo/cat/0.png").unlink()
    if kind == "unreadable":
        (root / "photo/cat/0.png").write_text("no image")
    for is_set in (False, True):
        report = inspect_data("Manifest", sheet, hparams=TINY | {setting: is_set}, output_dir=tmp_path / "sheets")
        assert "photo/cat/0.png" in report.problem_files[kind][0]
        exit_code = train(sheet, tmp_path / "run", dataset="Manifest", steps=1, hparams={setting: is_set})
        assert report.is_trainable == (exit_code == 0) == is_set


def test_inspect_data_lists_every_problem_at_once_and_draws_sheets(tmp_path, said):
    root = layouts.build(tmp_path / "data", "PACS", "dassl")
    flags = {
        "dataset": "PACS",
        "data_dir": root,
        "split": "official",
        "output_dir": tmp_path,
        "hparams": {"image_size": 48},
    }
    assert command("inspect_data", **flags) == 0
    output = said()
    assert "No problem files" in output and "2,048" in output and "alarm clock" in output
    assert ["0", "art_painting", "15", "2,048", "12", "3", "15"] in [line.split() for line in output.splitlines()]
    sheet = np.asarray(Image.open(tmp_path / "PACS_3_sketch.png"))
    assert sheet.shape == (648, 1020, 3) and not np.array_equal(sheet[24:120], sheet[120:216])

    bad = sorted(root.rglob("*_0.png"))[:8]
    for path in bad:
        path.write_bytes(b"")
    (root / "pacs/images/sketch/dog/d3_c1_1.png").unlink()
    assert command("inspect_data", **flags) == 1
    output = said()
    assert all(str(path) in output for path in bad) and "  sketch/dog/d3_c1_1.png" in output


def test_a_contact_sheet_names_every_class_however_rare(tmp_path, monkeypatch):
    root, captions = make_folder(tmp_path / "data", domains=["art", "photo"], per_class=40), []
    (root / "art/emu").mkdir()
    (root / "art/dog/0.png").rename(root / "art/emu/0.png")
    monkeypatch.setattr("PIL.ImageDraw.ImageDraw.text", lambda self, place, text, *_, **__: captions.append(text))
    inspect_data("ImageFolder", root, hparams=TINY, output_dir=tmp_path / "sheets")
    assert len(captions) == 60 and list(dict.fromkeys(captions[:30])) == ["cat", "dog", "emu", "fox"]
