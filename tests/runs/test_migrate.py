"""Older headers, models and resume states are brought into today's format, and gain no fact that they did not hold."""

import pytest

from domainbed_ext.errors import UserError
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import DataFingerprints
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.training.checkpoint import torch_files
from tests.support.helpers import ROOT, records, train

FIXTURES = ROOT / "tests/fixtures"
VERSIONS = ["v1", "v2", "v3"]


def format_1_header(hparams=None, **args):
    stored = records(FIXTURES / "v1/model")[0]
    stored["args"] |= args
    stored["hparams"] |= hparams or {}
    return RunHeader.from_fields(stored, "a test")


def test_format_1_gains_what_a_later_release_recorded_of_the_same_run():
    old, new = (run_folder.read_header(FIXTURES / version / "model") for version in ("v1", "v3"))
    assert old.info.inner_counts == new.info.inner_counts == [12, 12, 12]
    assert old.info.checkpoint_freq == new.info.checkpoint_freq
    assert old.info.speed["precision"] == new.info.speed["precision"]
    assert old.identity.data == DataFingerprints(content=None, sizes=new.info.size_fingerprint)
    assert old.identity.differences(new.identity) == []


def test_what_format_1_did_not_record_stays_unknown():
    info = format_1_header(checkpoint_freq=None).info
    assert (info.fingerprint, info.checkpoint_freq, info.drawn, info.trained_parameters) == (None,) * 4
    assert info.copied_counts == info.unseen_classes == []


@pytest.mark.parametrize(
    ("dataset", "tested", "stand_in"),
    [("PACS", 15, 0.0), ("miniDomainNet", 3, 0.0), ("OfficeHome", 15, None), ("APlugins", None, None)],
)
def test_format_1s_official_split_is_described_only_as_far_as_it_is_certain(dataset, tested, stand_in):
    info = format_1_header({"split": "official"}, dataset=dataset).info
    assert info.inner_counts == [tested, None, None]
    assert info.stand_in_holdout == stand_in


def test_a_target_that_gave_unlabeled_images_has_an_unknown_size():
    assert format_1_header(uda_holdout_fraction=0.5).info.inner_counts == [None, 12, 12]


@pytest.mark.parametrize("version", VERSIONS)
def test_migrating_twice_changes_nothing(version):
    header = run_folder.read_header(FIXTURES / version / "model")
    assert RunHeader.from_fields(header.as_fields(), "a test") == header


def test_todays_header_is_stored_as_the_format_has_it(data, tmp_path):
    assert train(data, tmp_path, algorithm="VAUE", steps=1) == 0
    today, released = records(tmp_path)[0]["run"], records(FIXTURES / "v3/model")[0]["run"]
    assert {name: type(today[name]) for name in released} == {name: type(value) for name, value in released.items()}
    assert run_folder.read_header(tmp_path).as_fields()["run"] == today


@pytest.mark.parametrize("version", VERSIONS)
def test_every_model_and_resume_state_has_todays_keys(version):
    model = torch_files.load_model(FIXTURES / version / "model/model_best.pkl")
    assert model["backbone_config"] is None and model["model_hparams"]["pixel_range"] is None
    assert bool(model["seen_images"]) == (version == "v3")
    state = torch_files.load_resume_state(FIXTURES / version / "interrupted/resume.pkl")
    assert state["earlier_records"] + len(state["records"]) == 2
    assert {"hooks", "frozen", "loss_scale"} <= state.keys()
    assert {"submodules", "identities"} <= state["algorithm"].keys()


def test_a_resume_state_is_not_taken_for_a_model():
    with pytest.raises(UserError, match=r"resume\.pkl"):
        torch_files.load_model(FIXTURES / "v3/interrupted/resume.pkl")
