"""The records, model and resume state of format 4 still open. Release 0.4.0 wrote them into tests/fixtures/v4."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import domainbed_ext
from domainbed_ext.runs import parent
from domainbed_ext.runs.storage import run_folder
from tests.support.helpers import ROOT, records, train


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    for folder in ("v1/animals", "v4/continued", "v4/interrupted"):
        shutil.copytree(ROOT / "tests/fixtures" / folder, tmp_path / Path(folder).name, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)


def test_a_continued_model_finds_its_own_split_without_its_parent():
    header, (record,) = run_folder.read_records(Path("continued"))
    assert header.info.acting == ["inherit_split"] and not header.info.older_defaults
    assert header.as_fields()["run"] == records("continued")[0]["run"]
    scores = domainbed_ext.evaluate("continued")
    assert [domain["accuracy"] for domain in scores.values()] == pytest.approx(
        [record["env0_in_acc"], record["env1_out_acc"], record["env2_out_acc"]]
    )


def test_an_interrupted_run_resumes_to_the_unbroken_runs_losses(said):
    hparams = {"data_augmentation": True, "optimizer": "sgd", "momentum": 0.0}
    assert train("animals", "interrupted", keep_models="none", hparams=hparams) == 0
    assert "Resuming after step 2" in said()
    unbroken = json.loads(Path("interrupted/unbroken_losses.json").read_text())
    assert [record["loss"] for record in records("interrupted")] == pytest.approx(unbroken, rel=1e-3)


def test_a_calibration_with_a_flag_and_sets_gives_its_stored_answers():
    stored = ROOT / "tests/fixtures/v4/flagged"
    model = ROOT / "tests/fixtures/v3/model"
    domainbed_ext.predict(model, "animals", calibration=stored / "calibration.json", output="answers.csv")
    pd.testing.assert_frame_equal(pd.read_csv("answers.csv"), pd.read_csv(stored / "answers.csv"), atol=1e-4)


def test_an_updates_records_still_select_its_parent():
    header, stored = run_folder.read_records(ROOT / "tests/fixtures/v4/updated")
    assert header.info.init_from.is_update and len(header.info.init_from.origins) == 1
    assert parent.kept_record(stored[0], stored, header.metric)["step"] == parent.PARENT_STEP
