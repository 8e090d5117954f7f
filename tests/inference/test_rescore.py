"""Scoring a sweep's selected models on further labelled images."""

import shutil

import pandas as pd
import pytest

import domainbed_ext
from domainbed_ext.api.site import evaluate
from domainbed_ext.errors import UserError
from domainbed_ext.inference import scoring
from domainbed_ext.inference.commands.rescore import Rescorer
from tests.support.helpers import command, launch, main_tables, make_folder


@pytest.fixture(scope="module")
def sweep(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("further") / "sweep"
    assert launch(data, folder, n_hparams=2) == 0
    return folder


def test_each_cell_is_its_selected_models_score_on_its_targets_copies(sweep, tmp_path, monkeypatch, said):
    copies = make_folder(tmp_path / "noisy", classes=("dog", "cat", "fox"), per_class=4)
    cells = domainbed_ext.collect(sweep, images=copies).dropna(subset="folders").query("column != 'Avg'")
    assert len(cells) == 3
    for cell in cells.itertuples():
        expected = evaluate(cell.folders, images=copies)[cell.column]["accuracy"]
        assert cell.accuracy == pytest.approx(100 * expected)
    monkeypatch.delattr(scoring, "score_index")  # the scores are kept
    assert command("collect_results", input_dir=sweep, images=copies) == 0 and "tested on noisy" in said()
    shutil.rmtree(copies / "art")
    with pytest.raises(UserError, match="lacks the target art"):
        domainbed_ext.collect(sweep, images=copies)


def test_kept_scores_are_not_taken_for_those_of_other_labels(sweep, tmp_path):
    folder = make_folder(tmp_path, domains=["new"], per_class=2) / "new"
    (folder / "cat").rename(folder / "c-at")
    rows = pd.DataFrame({"path": file, "label": file.parent.name, "domain": "new"} for file in folder.glob("*/*"))
    rows.to_csv(tmp_path / "new.csv", index=False)
    choice = main_tables(sweep)[0].rows[0].rankings[0][0][0]
    # The folder c-at is the class cat, and the label c-at is not.
    assert [Rescorer(place, "accuracy")(choice, 0).tested.images for place in (folder, tmp_path / "new.csv")] == [6, 4]


def test_the_protocol_names_no_share_of_the_target_that_was_not_scored(sweep, data, said):
    assert command("collect_results", input_dir=sweep, images=data) == 0
    assert "Protocol: DomainBed's split. Selection" in said()


def test_images_that_trained_a_model_are_left_out(sweep, data, said):
    cells = domainbed_ext.collect(sweep, images=data / "art").dropna(subset="folders").set_index("column")
    expected = evaluate(cells.folders["photo"])["art (source validation)"]["accuracy"]
    assert cells.accuracy["photo"] == pytest.approx(100 * expected)
    assert command("collect_results", input_dir=sweep, images=data / "art") == 0 and "without the 12" in said()


def test_a_sweep_without_models_says_so(data, tmp_path):
    assert launch(data, tmp_path, test_envs="art", keep_models="none") == 0
    with pytest.raises(UserError, match="--keep_models none"):
        domainbed_ext.collect(tmp_path, images=data)
