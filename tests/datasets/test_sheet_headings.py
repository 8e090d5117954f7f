"""Columns that are found by their headings, and the one message about all the settings that a sheet needs."""

import shlex
import shutil

import pytest

from domainbed_ext import datasets
from domainbed_ext.datasets.images.digests import content_fingerprint
from domainbed_ext.datasets.listing import ImageOptions, list_images
from domainbed_ext.datasets.sheets import json_tables
from domainbed_ext.errors import UserError
from domainbed_ext.utils import limits
from tests.datasets.test_label_sheets import advice_in, one_hot
from tests.datasets.test_manifest import changed, content_of, csv, rows_of, saved
from tests.support.helpers import index_of, records, train

CLASSES = ["cat", "dog", "fox"]
SPLITS = ["train", "train", "train", "val", "test"] * 9


@pytest.fixture(scope="module")
def home(data, tmp_path_factory):
    return shutil.copytree(data, tmp_path_factory.mktemp("headings") / "images")


@pytest.fixture
def rows(home):
    return rows_of(home, {}).assign(group=lambda rows: rows.domain + rows.path.str[-5])


def read(sheet, **given):
    """Returns the index that training makes under these settings."""
    return index_of("Manifest", sheet, **datasets.with_implied_hparams("Manifest", str(sheet), given))


def fingerprint(sheet, **given):
    return content_fingerprint(read(sheet, **given), with_parts=True)


def refusal(sheet, **given):
    with pytest.raises(UserError) as error:
        read(sheet, **given)
    return str(error.value)


PLAIN = {
    "group": ["patient_id", "Patient ID", "patientId", "Patient No.", "subject", "lesion_id", "StudyInstanceUID"],
    "domain": ["site", "Hospital", "center", "site_id", "domain_name"],
    "split": ["subset", "Set", "partition", "data set", "Usage", "train/test", "Zweck"],
}


@pytest.mark.parametrize(("role", "heading"), [(role, heading) for role in PLAIN for heading in PLAIN[role]])
def test_a_plain_heading_is_used_and_named(role, heading, rows, home):
    rows = rows.assign(split=SPLITS)
    clean, sheet = saved(home, rows, "clean.csv"), saved(home, rows.rename(columns={role: heading}))
    assert fingerprint(sheet) == fingerprint(clean)
    assert any(repr(heading) in note for note in read(sheet).notes)
    for former in ("", role):
        assert fingerprint(sheet, **{f"{role}_column": former}) == fingerprint(saved(home, rows.drop(columns=role)))
        saved(home, rows.rename(columns={role: heading}))


def test_a_run_says_which_column_keeps_its_patients_apart(rows, home, tmp_path, said):
    sheet = saved(home, rows.rename(columns={"group": "patient_id"}))
    assert train(sheet, tmp_path, dataset="Manifest") == 0 and "'patient_id'" in said()
    assert records(tmp_path)[0]["run"]["grouped"]


@pytest.mark.parametrize("trained", [{}, {"group_column": "group"}, {"group_column": "mrn", "domain_column": "clinic"}])
def test_a_sheet_to_score_has_its_columns_found_too(trained, rows, home):
    sheet = saved(home, rows.rename(columns={"group": "subject", "domain": "site"}))
    index = list_images(sheet, class_names=CLASSES, trained=trained).index
    assert [len(domain.group_names) for domain in index.domains] == [5, 5, 5]


def test_other_columns_are_left_alone(rows, home):
    rows = rows.drop(columns="group")
    others = {"dataset": "vienna", "patient_age": 50, "age_group": "old", "fold": 1, "lesion_id": "", "site": "arm"}
    assert fingerprint(saved(home, rows.assign(**others))) == fingerprint(saved(home, rows))
    named = saved(home, rows.rename(columns={"domain": "subject"}))
    assert read(named, domain_column="subject").domains[0].groups is None


def test_flags_templates_and_one_hot_labels_go_with_found_columns(rows, home):
    flagged = saved(home, rows.assign(is_valid=[False, False, False, False, True] * 9))
    assert read(flagged).domains[0].parts.tolist() == [1, 1, 1, 1, 2] * 3
    expected = fingerprint(saved(home, rows))
    assert fingerprint(saved(home, one_hot(rows).rename(columns={"group": "patient", "domain": "site"}))) == expected
    parts = rows.assign(path=rows.path.str.partition("/")[2]).rename(columns={"domain": "site"})
    assert fingerprint(saved(home, parts), path_column="{site}/{path}") == expected


@pytest.mark.parametrize(
    ("role", "first", "second"),
    [("group", "lesion_id", "patient_id"), ("domain", "site", "hospital"), ("split", "subset", "partition")],
)
def test_two_headings_for_one_role_are_both_named(role, first, second, rows, home):
    rows = rows.assign(split=SPLITS)
    expected = fingerprint(saved(home, rows))
    sheet = saved(home, rows.assign(**{second: rows[role]}).rename(columns={role: first}))
    message = refusal(sheet)
    assert first in message and second in message
    assert fingerprint(sheet, **advice_in(message)) == expected


def test_a_column_named_group_serves_only_if_it_keeps_each_patient_whole(rows, home):
    assert fingerprint(saved(home, rows.assign(patient=rows.path))) == fingerprint(saved(home, rows))
    sheet = saved(home, rows.assign(patient=rows.group, group=rows.label))
    message = refusal(sheet)
    assert "'group'" in message and advice_in(message) == {"group_column": "patient"}
    assert read(sheet, group_column="group").domains[0].group_names == CLASSES


def awkward(rows):
    """Returns the rows as a sheet that needs a setting for nearly everything."""
    rows = rows.assign(path="s3://bucket/" + rows.path, note="café", lesion_id=rows.path, split=[0, 0, 0, 1, 2] * 9)
    rows = rows.rename(columns={"path": "Bild", "label": "dx", "domain": "camera", "group": "patient"})
    return (csv(rows) + "s3://bucket/art/new.png,,art,x,,y,0\n").encode("cp1252")


def test_one_message_gives_all_settings_and_following_it_works(rows, home):
    expected = fingerprint(saved(home, rows.assign(split=SPLITS)))
    sheet = saved(home, awkward(rows))
    message = refusal(sheet)
    assert message.count("--hparams") == 1 and len(advice_in(message)) == 8
    assert fingerprint(sheet, **advice_in(message)) == expected
    assert advice_in(refusal(sheet, encoding="cp1252", label_column="dx")) == advice_in(message)


def test_the_commands_that_score_give_all_flags_at_once(rows, home):
    sheet = saved(home, awkward(rows))
    with pytest.raises(UserError) as error:
        list_images(sheet, class_names=CLASSES)
    flags = [shlex.split(flag) for flag in str(error.value).splitlines()[-1].split(" --")[1:]]
    options = ImageOptions(**{name: values[0] if values else True for name, *values in flags})
    assert len(list_images(sheet, options, class_names=CLASSES).paths) == 45


def test_a_column_that_cannot_be_guessed_does_not_hide_the_other_settings(rows, home):
    rows = rows.assign(path=rows.path.str.replace("/", "-"), age=3).rename(columns={"label": "Befund"})
    for name in rows.path:
        (home / "flat").mkdir(exist_ok=True)
        shutil.copy(home / name.replace("-", "/"), home / "flat" / name)
    sheet = saved(home, rows)
    advice = advice_in(refusal(sheet))
    assert advice == {"label_column": "HEADING", "image_root": str(home / "flat")}
    assert content_of(read(sheet, **advice | {"label_column": "Befund"}))[0] == CLASSES


def test_a_sheet_without_domains_hears_of_them_with_its_other_settings(rows, home):
    sheet = saved(home, rows[["path", "label"]].assign(path="s3://bucket/" + rows.path))
    with pytest.raises(UserError, match='"domain_column": "folder:3"') as error:
        datasets.list_domains("Manifest", str(sheet))
    assert len(read(sheet, **advice_in(error.value), domain_column="folder:3").domains) == 3


def test_a_split_with_an_unknown_name_is_not_passed_over(rows, home):
    sheet = saved(home, rows.assign(subset=["learn", "learn", "learn", "learn", "val"] * 9))
    assert "learn" in advice_in(refusal(sheet))["split_values"]


def test_a_fault_that_no_setting_mends_is_in_the_same_message(rows, home):
    message = refusal(saved(home, changed(rows, 9, domain="Art").rename(columns={"label": "y"})))
    assert "'Art' (line 9)" in message and advice_in(message) == {"label_column": "y"}


@pytest.mark.parametrize("name", ["labels.json", "labels.jsonl"])
def test_too_many_rows_on_one_line_of_json_are_refused_unparsed(name, rows, home, monkeypatch):
    monkeypatch.setattr(limits, "MANIFEST_LINES", 45)
    monkeypatch.delattr(json_tables, "_decode")
    assert "the limit is 45" in refusal(saved(home, rows.to_json(orient="records"), name))
