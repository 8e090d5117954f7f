"""The sheets that inspect_site writes to be labelled, and what it measures when they come back."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from scipy import stats

from domainbed_ext import calibrate, evaluate, inspect_site, load_model, predict
from domainbed_ext.datasets.sheets.spelling import respell
from domainbed_ext.errors import UserError
from tests.inference.helpers import MARKUP_NAME, write_sheet, write_site
from tests.support.helpers import command, make_folder, train

CLASSES = (MARKUP_NAME, "dog", "fox")


def filled(sheet, **options):
    """Returns a sheet's rows with their true labels."""
    rows = pd.read_csv(sheet, **options)
    return rows.assign(label=[CLASSES[int(Path(path).stem[3:]) % 3] for path in rows.path])


@pytest.fixture(scope="module")
def drawn(deployed, tmp_path_factory):
    """A folder with a site of 150 images, of which 45 are grey, and its two sheets of 40 images each."""
    home = tmp_path_factory.mktemp("drawn")
    site = write_site(home / "site", 150, grey=45)
    inspect_site(deployed, site, to_label=home / "sample.csv", to_train=home / "train.csv", sample_size=40)
    return home


@pytest.fixture(scope="module")
def measured(deployed, drawn):
    """Returns a function that gives the accuracy, the ends of its interval and the counts for some labels."""

    def measure(labels, site=drawn / "site", **options):
        report = inspect_site(deployed, site, labels=labels, **options)
        return report["estimated_accuracy"], *report["accuracy_interval"], report["sample"]

    return measure


@pytest.fixture(scope="module")
def is_right(deployed, drawn):
    rows = filled(drawn / "sample.csv")
    return predict(deployed, rows)["class"] == rows.label


def test_the_sample_is_seeded_and_a_larger_one_keeps_its_labels(deployed, drawn, tmp_path):
    rows = pd.read_csv(drawn / "sample.csv")
    assert list(rows.columns) == ["path", "label"] and rows.label.isna().all() and rows.path.nunique() == 40
    backwards = sorted((drawn / "site").iterdir(), reverse=True)
    inspect_site(deployed, backwards, labels=filled(drawn / "sample.csv"), to_label=tmp_path / "more.csv")
    more = pd.read_csv(tmp_path / "more.csv")
    assert len(more) == 100 and more[:40].equals(filled(drawn / "sample.csv")) and more.label[40:].isna().all()
    assert command("inspect_site", model=deployed, images=drawn / "site", to_label=tmp_path / "1.csv", seed=1) == 0
    assert set(pd.read_csv(tmp_path / "1.csv").path) != set(more.path)


def test_the_accuracy_is_that_of_the_sample_however_it_was_saved(deployed, drawn, measured, is_right, tmp_path):
    rows, expected = filled(drawn / "sample.csv"), measured(filled(drawn / "sample.csv"))
    assert 0.5 < is_right.mean() < 1
    assert expected[:3] == pytest.approx((is_right.mean(), *stats.binomtest(is_right.sum(), 40).proportion_ci()))
    rows.loc[::2, "label"] = " " + rows.label.str.upper()
    rows.sort_values("label").to_csv(tmp_path / "a.csv", sep=";", index=False, encoding="utf-8-sig")
    rows.to_excel(tmp_path / "a.xlsx", index=False)
    assert measured(tmp_path / "a.csv") == expected
    assert measured(tmp_path / "a.xlsx", shutil.copytree(drawn / "site", tmp_path / "site")) == expected
    assert evaluate(deployed, tmp_path / "a.csv")["a"]["accuracy"] == expected[0]
    with pytest.raises(UserError, match="--images lacks"):
        measured(rows, write_site(tmp_path / "other", 20))


def test_skipping_or_deleting_the_hard_rows_does_not_flatter_the_model(drawn, measured, is_right):
    rows = filled(drawn / "sample.csv")
    accuracy, low, _, _ = measured(rows)
    skipping = measured(rows.assign(label=rows.label.where(is_right)))
    assert skipping[:3] == (None, low, 1) and skipping[3]["skipped"] == (~is_right).sum() > 4
    assert measured(rows.drop(index=rows.index[~is_right][:2]))[:2] == (accuracy, low)
    # Rows that the user has not got to yet are no skipped ones.
    assert measured(rows.assign(label=rows.label[:25]))[0] == pytest.approx(is_right[:25].mean())


def test_a_sheet_that_was_sorted_and_half_filled_gives_only_a_range(deployed, drawn, is_right):
    rows = filled(drawn / "sample.csv").sort_values("path")
    report = inspect_site(deployed, drawn / "site", labels=rows.assign(label=rows.label.iloc[:20]))
    low, high = report["accuracy_interval"]
    assert report["estimated_accuracy"] is None and low < is_right.mean() < high
    assert f"between {low:.0%} and {high:.0%}" in report["verdict"] and "20 images" in report["next_step"]
    with pytest.raises(UserError, match="no labels yet"):
        inspect_site(deployed, drawn / "site", labels=drawn / "sample.csv")


def test_the_next_step_is_an_update_where_the_model_cannot_be_deployed(deployed, drawn):
    def next_step(labels):
        return inspect_site(deployed, labels[["path"]], labels=labels)["next_step"]

    rows = filled(drawn / "sample.csv")
    assert "--error_rate" in next_step(rows)
    for labels in (rows.replace({"label": {"fox": "owl"}}), filled(drawn / "train.csv")[["path", "label"]]):
        step = next_step(labels)
        assert "--init_from" in step and "--error_rate" not in step


def test_a_class_that_the_model_lacks_is_an_error_and_a_misspelling_is_not(drawn, measured, is_right):
    rows = filled(drawn / "sample.csv")
    dog, fox = (rows.index[is_right & (rows.label == name)][0] for name in ("dog", "fox"))
    rows.loc[[dog, fox], "label"] = "owl", "dogfish"
    accuracy, _, _, counts = measured(rows)
    assert accuracy == pytest.approx(is_right.mean() - 2 / 40) and counts["unknown_classes"] == {"owl": 1, "dogfish": 1}
    for label in ("dgo", "1"):
        rows.loc[dog, "label"] = label
        with pytest.raises(UserError, match=rf"{label}.*row {dog}.*--new_classes"):
            measured(rows)
    assert measured(rows, new_classes="1")[0] == accuracy
    with pytest.raises(UserError, match="No label"):
        measured(rows.assign(label="Hund"))


def test_labels_take_the_spelling_of_the_one_class_that_they_stand_for():
    classes = ["007", "-1", "1", "sea_lion", "a", "A"]
    labels = ["7", "7.0", "-1.0", "01", "Sea  Lion", "a", "A", "7.5"]
    assert respell(labels, classes) == ["007", "007", "-1", "1", "sea_lion", "a", "A", "7.5"]


def test_the_list_for_training_is_no_measure_of_the_site(deployed, drawn, measured, tmp_path, said):
    rows = filled(drawn / "train.csv")
    assert set(rows.path).isdisjoint(pd.read_csv(drawn / "sample.csv").path)
    assert all(int(Path(path).stem[3:]) < 45 for path in rows.path[:25])
    inspect_site(deployed, drawn / "site", to_train=tmp_path / "alone.csv", sample_size=40)
    assert filled(tmp_path / "alone.csv").equals(rows)
    rows.sort_values("path").to_excel(tmp_path / "list.xlsx", index=False)
    assert command("evaluate", model=deployed, images=tmp_path / "list.xlsx", output=tmp_path / "page.html") == 0
    assert (
        "no measure of the site" in said() and "<b>These images do not measure" in (tmp_path / "page.html").read_text()
    )
    assert evaluate(deployed, rows)["images"]["is_training_list"]
    assert not evaluate(deployed, filled(drawn / "sample.csv"))["images"]["is_training_list"]
    for labels in (tmp_path / "list.xlsx", rows[["path", "label"]]):
        with pytest.raises(UserError, match="random sample"):
            measured(labels)


def test_no_label_is_ever_overwritten(deployed, drawn, tmp_path):
    sheet = shutil.copy(drawn / "sample.csv", tmp_path / "sample.csv")
    inspect_site(deployed, drawn / "site", to_label=sheet, sample_size=20)
    rows = pd.read_csv(sheet)
    for edited, separator in (
        (rows.assign(label=["dog"] + [""] * 19), ","),
        (filled(sheet), ";"),
        (rows.assign(me=1), ","),
    ):
        edited.to_csv(sheet, sep=separator, index=False)
        before = sheet.read_bytes()
        for flag in ("to_label", "to_train", "output", "save_calibration"):
            assert command("inspect_site", model=deployed, images=drawn / "site", **{flag: sheet}) == 2
        assert sheet.read_bytes() == before
    with pytest.raises(UserError, match="PIL"):
        inspect_site(deployed, [Image.new("RGB", (8, 8))] * 20, to_label=tmp_path / "new.csv")


def test_groups_are_sampled_and_counted_as_groups(deployed, drawn, measured, tmp_path):
    site = pd.DataFrame({"path": drawn / f"site/<i>{n}.png", "patient_id": f"={n // 5}"} for n in range(45, 150))
    inspect_site(deployed, site, to_label=tmp_path / "sample.csv", to_train=tmp_path / "train.csv", sample_size=48)
    rows = filled(tmp_path / "sample.csv")
    assert rows.group.value_counts().tolist() == [5] * 10 and rows.group.str.startswith("'=").all()
    assert set(rows.group).isdisjoint(pd.read_csv(tmp_path / "train.csv").group)
    accuracy, low, high, counts = measured(rows[["path", "label"]], site)
    assert (accuracy, low, high, counts["groups"]) == pytest.approx((1, 0.025 ** (1 / 10), 1, 10))
    with pytest.raises(UserError, match="has groups"):
        measured(rows, site[["path"]])
    assert measured(rows, site[["path"]], group_column="")[3]["groups"] is None


def test_the_sheets_work_as_they_are_with_a_run_whose_sheet_had_other_headings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folder(tmp_path / "data", per_class=20)
    write_sheet(tmp_path).rename(columns={"path": "scan", "label": "dx"}).to_csv("labels.csv", index=False)
    assert (
        train("labels.csv", "run", dataset="Manifest", steps=2, hparams={"path_column": "scan", "label_column": "dx"})
        == 0
    )
    calibrate("run")
    inspect_site("run", ["data/art", "data/photo"], to_label="sample.csv", to_train="train.csv", sample_size=36)
    for name in ("sample", "train"):
        rows = pd.read_csv(f"{name}.csv")
        rows["label"] = [
            Path(path).parent.name.title() if n % 2 else Path(path).parent.name for n, path in enumerate(rows.path)
        ]
        rows.to_csv(f"data/{name}.csv", index=False)
    scores = evaluate("run", "data/sample.csv")["sample"]
    assert (scores["images"], scores["trained_on"]) == (36, 0)
    assert calibrate("run", "data/sample.csv", output="site.json").images == 36
    assert train("data/train.csv", "updated", dataset="Manifest", init_from="run", test_envs=[], steps=1) == 0
    assert load_model("updated").class_names == load_model("run").class_names
