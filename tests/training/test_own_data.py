"""What a run on the user's own data selects by and says, and the files that it leaves alone."""

import copy
import shutil

import pytest
import torch
from torch import nn

import domainbed_ext
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.training.start import unoptimised
from tests.support.helpers import TINY, interrupted_after, records, train, write_picture


@pytest.fixture(scope="module")
def imbalanced(tmp_path_factory):
    root = tmp_path_factory.mktemp("imbalanced")
    for site in ("north", "south"):
        for label, (name, count) in enumerate({"healthy": 45, "ill": 5}.items()):
            for number in range(count):
                write_picture(root / site / name / f"{number}.png", f"{site}{name}{number}", label)
    return root


def train_on(data, folder, hparams=None, **options):
    options = {"steps": 31, "checkpoint_freq": 15} | options
    hparams = TINY | {"batch_size": 8} | (hparams or {})
    return domainbed_ext.train(dataset="ImageFolder", data_dir=data, output_dir=folder, hparams=hparams, **options)


def test_balanced_accuracy_selects_on_imbalanced_data(imbalanced, data, tmp_path):
    result = train_on(imbalanced, tmp_path / "default")
    assert result.metric == "balanced_accuracy" and result.scores["north"]["balanced_accuracy"] > 0.9
    assert train_on(imbalanced, tmp_path / "given", metric="accuracy", steps=1).metric == "accuracy"
    assert train_on(data, tmp_path / "even", steps=1).metric == "accuracy"


def test_the_last_lines_expose_a_model_that_knows_one_class(imbalanced, tmp_path):
    result = train_on(imbalanced, tmp_path, {"class_balanced": False, "lr": 0.1}, metric="accuracy", steps=2)
    majority = run_folder.read_header(tmp_path).info.majority
    assert majority.name == "healthy" and majority.shares[0] == result.scores["north"]["accuracy"]
    assert records(tmp_path)[result.step]["never_predicted"] == ["ill"]
    assert "50.0%" in result.notes[1] and result.notes[1].count(f"{majority.shares[0]:.1%}") == 2
    assert " ill " in result.notes[2]


def test_the_last_line_says_that_the_first_site_was_held_out_by_default(data, tmp_path, said):
    for _ in ("trained", "read"):
        assert train(data, tmp_path / "default", steps=1) == 0
        last_line = said().strip().splitlines()[-1]
        assert "art" in last_line and "--test_envs" in last_line
    for name, targets in {"all": [], "named": "art"}.items():
        assert train(data, tmp_path / name, steps=1, test_envs=targets) == 0 and "--test_envs" not in said()
    assert records(tmp_path / "all")[0]["args"]["test_envs"] == []


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert train(data, folder) == 0
    return folder


@pytest.mark.parametrize("name", ["model_best.pkl", "model.pkl", "model_step2.pkl", "resume.pkl", "results.jsonl"])
def test_a_file_of_the_users_is_not_overwritten(name, finished, data, tmp_path, said):
    path = shutil.copy(finished / "model_best.pkl", tmp_path / name)
    (tmp_path / "out.txt").write_text("my notes")
    for _ in range(2):
        assert train(data, tmp_path) == 2 and name in said()
    assert {file.name for file in tmp_path.iterdir()} == {name, "out.txt"}
    assert path.read_bytes() == (finished / "model_best.pkl").read_bytes()
    path.rename(tmp_path / "kept")
    assert train(data, tmp_path, steps=1) == 0


def test_a_model_that_was_copied_into_an_unfinished_run_is_not_overwritten(finished, data, tmp_path, said):
    with interrupted_after(3):
        assert train(data, tmp_path, seed=1) != 0
    shutil.copy(finished / "model_best.pkl", tmp_path)
    assert train(data, tmp_path, seed=1) == 2 and "model_best.pkl" in said()


def test_a_paused_run_starts_again_under_another_metric(data, tmp_path):
    assert train(data, tmp_path, stop_after=2) == 0
    assert train(data, tmp_path, metric="macro_f1") == 0
    assert run_folder.read_header(tmp_path).metric == "macro_f1" and len(records(tmp_path)) == 3


def test_only_forgotten_parts_are_in_no_optimiser():
    model = nn.Module()
    model.network = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
    model.optimizers = [torch.optim.SGD(model.network.parameters(), 0.1)]
    model.twin = copy.deepcopy(model.network)
    model.teacher = nn.Linear(4, 2)
    model.projection = nn.Linear(4, 2).requires_grad_(False)
    model.reference = nn.Linear(4, 2).eval()
    assert unoptimised.names(model) == []
    model.network["second_head"] = nn.Linear(4, 2)
    model.critic = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    model.scale = nn.Parameter(torch.zeros(2))
    assert set(unoptimised.names(model)) == {"network.second_head", "critic", "scale"}


def test_a_forgotten_module_is_named_before_training(data, tmp_path, said):
    class Forgetful(domainbed_ext.algorithms.ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.critic = nn.Linear(4, 1)

    train_on(data, tmp_path / "forgetful", algorithm=Forgetful, steps=1)
    assert "critic" in (tmp_path / "forgetful/err.txt").read_text()
    train_on(data, tmp_path / "averaged", {"averaging": "swad"}, algorithm="CMCL", steps=1)
    assert "optimiser" not in (tmp_path / "averaged/err.txt").read_text()
