"""Autotuning, on the pretended GPU, with real processes."""

import json
import os

import pytest

from domainbed_ext import hparams_registry
from domainbed_ext.training.autotuning import autotune, chooser, verdicts
from domainbed_ext.training.autotuning.comparison import Outcome
from domainbed_ext.training.speed import devices
from domainbed_ext.training.speed.settings import SpeedSettings
from tests.support.helpers import (
    SMALL_RESNET,
    assert_same_weights,
    fill_the_disk_at_write,
    open_run,
    records,
    train,
    weights,
)
from tests.support.pretend_cuda import EXCLUSIVE_VARIABLE

FAULTY = {"algorithm": "Faulty", "plugins": "tests.support.faulty_plugin", "steps": 6, "checkpoint_freq": 5}
GRAPHS_ALONE = {"precision": "fp32", "compile": "off", "lr": 1e-5}


@pytest.fixture(autouse=True)
def _every_run_is_long(monkeypatch, tmp_path):
    monkeypatch.setattr(chooser, "STEPS_THAT_REPAY", {"cuda": 1, "cpu": 1})
    monkeypatch.setattr(verdicts, "autotuning_dir", lambda: tmp_path / "verdicts")


@pytest.fixture
def trials(monkeypatch):
    """Stands in for the trial's process: later candidates are faster. Holds the requests."""
    requests = []

    def run(request):
        requests.append(request)
        return [Outcome(path, 1 / place) for place, path in enumerate(request.candidates, 1)]

    monkeypatch.setattr(autotune, "run", run)
    return requests


def speed(folder):
    return records(folder)[-1]["run"]["speed"]


def test_with_no_flag_a_run_takes_the_fastest_path_that_passed(gpu, data, tmp_path, said):
    assert train(data, tmp_path / "run", **FAULTY, hparams={"fault": "none"}) == 0
    (verdict,) = (json.loads(file.read_text()) for file in tmp_path.glob("verdicts/*.json"))
    assert [outcome["problem"] for outcome in verdict] == [None] * 4
    fastest = SpeedSettings(**min(verdict, key=lambda outcome: outcome["seconds_per_step"])["settings"])
    assert fastest.as_hparams().items() <= speed(tmp_path / "run").items()
    assert f"Speed settings: {fastest}; the fastest of 4 that passed autotuning" in said()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crash", "it crashed (SIGSEGV)"),
        ("hang", "it gave no answer"),
        ("memory", "it seems to have run out of memory"),
        ("losses", "its losses differ"),
        ("nan", "its losses differ from the plain ones by nan%"),
        ("updates", "its updates of featurizer differ"),
    ],
)
def test_a_candidate_that_fails_costs_the_run_nothing(fault, cause, gpu, data, tmp_path, monkeypatch):
    monkeypatch.setattr(autotune, "PATIENCE", 0.5 if fault == "hang" else 10)
    for name, graphs in (("tried", "auto"), ("plain", False)):
        hparams = GRAPHS_ALONE | {"fault": fault, "cuda_graphs": graphs}
        assert train(data, tmp_path / name, **FAULTY, hparams=hparams) == 0
    assert f"not fp32, CUDA graphs: {cause}" in speed(tmp_path / "tried")["reason"] and not gpu.replays
    (verdict,) = (json.loads(file.read_text()) for file in tmp_path.glob("verdicts/*.json"))
    assert verdict[-1]["shortages"] == (fault in ("hang", "memory"))
    assert [r["loss"] for r in records(tmp_path / "tried")] == [r["loss"] for r in records(tmp_path / "plain")]
    assert_same_weights(weights(tmp_path / "tried"), weights(tmp_path / "plain"))


def test_the_candidates_after_a_crash_are_still_tried(gpu, data, tmp_path):
    assert train(data, tmp_path / "run", **FAULTY, hparams={"fault": "crash", "precision": "fp32"}) == 0
    reason = speed(tmp_path / "run")["reason"]
    assert reason.startswith("the fastest of 2") and reason.count("SIGSEGV") == 2


def exit_at_once(*_):
    os._exit(1)


def test_a_trial_that_cannot_start_costs_nothing_and_is_not_cached(data, tmp_path, monkeypatch):
    monkeypatch.setattr(autotune, "_try_in_worker", exit_at_once)
    assert train(data, tmp_path / "run", hparams=SMALL_RESNET) == 0
    assert speed(tmp_path / "run")["reason"] == "in autotuning the plain settings failed: it crashed (exit code 1)"
    assert not speed(tmp_path / "run")["fold_bn"] and not list(tmp_path.glob("verdicts/*.json"))


def test_rounding_alone_fails_no_candidate(data, tmp_path):
    assert train(data, tmp_path / "run", algorithm="VAUE", hparams=SMALL_RESNET | {"precision": "bf16"}) == 0
    assert speed(tmp_path / "run")["reason"].startswith("the fastest of 2 that passed")


def test_a_verdict_serves_every_run_of_its_shapes_and_typed_settings_need_none(trials, data, tmp_path):
    def tried(name, flags=None, **hparams):
        before = len(trials)
        assert train(data, tmp_path / name, steps=1, hparams=SMALL_RESNET | hparams, **flags or {}) == 0
        return len(trials) > before

    assert tried("first") and speed(tmp_path / "first")["fold_bn"]
    assert not tried("other draw", {"test_envs": 1, "seed": 4}, lr=0.02)
    assert (
        not tried("neighbour", batch_size=7)
        and tried("other batch", batch_size=8)
        and tried("other method", {"algorithm": "CORAL"})
    )
    assert not tried("typed", batch_size=5, fold_bn=False) and not speed(tmp_path / "typed")["fold_bn"]
    for file in tmp_path.glob("verdicts/*.json"):
        file.write_text(file.read_text()[:20])
    assert tried("after damage")


def test_a_short_run_has_no_trial(trials, data, tmp_path, monkeypatch):
    monkeypatch.setattr(chooser, "STEPS_THAT_REPAY", {"cpu": 6})
    assert train(data, tmp_path, hparams=SMALL_RESNET) == 0
    assert not trials and speed(tmp_path)["reason"] == "a run of under 6 steps would not repay autotuning"


def test_a_resumed_run_keeps_its_path_and_precision(gpu, trials, data, tmp_path, monkeypatch, said):
    assert train(data, tmp_path / "whole") == 0
    with monkeypatch.context() as patch:
        fill_the_disk_at_write(patch, 4)
        assert train(data, tmp_path / "run") == 1
    monkeypatch.setattr(chooser, "STEPS_THAT_REPAY", {"cuda": 100})
    monkeypatch.setattr(chooser.devices, "native_precisions", lambda device: ["fp16", "bf16", "fp32"])
    assert train(data, tmp_path / "run") == 0 and "Resuming after step" in said()
    assert speed(tmp_path / "run") == speed(tmp_path / "whole") and speed(tmp_path / "run")["cuda_graphs"]
    assert_same_weights(weights(tmp_path / "run"), weights(tmp_path / "whole"))


def test_running_out_of_memory_is_no_lasting_verdict(gpu, data, tmp_path, monkeypatch):
    tried, short = [], [True] * 4

    def run(request):
        tried.append(len(request.candidates))
        failing = short.pop() if short else False
        problem = {"problem": "it ran out of memory", "shortages": 1}
        return [
            Outcome(p, **problem) if failing and p.cuda_graphs else Outcome(p, 2 - p.cuda_graphs)
            for p in request.candidates
        ]

    monkeypatch.setattr(autotune, "run", run)
    parts = open_run(data, "ERM", "cuda")
    assert not any(chooser.choose(parts).settings.cuda_graphs for _ in range(4)) and tried == [4, 3, 3]
    short.clear()
    monkeypatch.setattr(verdicts, "_REST_SECONDS", -1)
    assert chooser.choose(parts).settings.cuda_graphs and chooser.choose(parts).settings.cuda_graphs and len(tried) == 4


def test_a_search_needs_few_verdicts(gpu, trials, data):
    for draw in range(60):
        size = hparams_registry.random_hparams("ERM", "PACS", draw)["batch_size"]
        chooser.choose(open_run(data, "ERM", "cuda", batch_size=size, lr=1e-3 / (1 + draw)))
    assert len(trials) == 2


@pytest.mark.parametrize("held", [False, True])
def test_a_gpu_in_exclusive_process_mode_is_autotuned(held, gpu, data, tmp_path, monkeypatch):
    monkeypatch.setenv(EXCLUSIVE_VARIABLE, str(tmp_path / "gpu.lock"))
    if held:  # as by a worker's earlier job
        devices.choose()
    else:
        monkeypatch.delattr(autotune, "run_here")
    hparams = GRAPHS_ALONE | {"fault": "none", "style": "dsu", "tau": 1}
    assert train(data, tmp_path / "run", **FAULTY, hparams=hparams) == 0 and speed(tmp_path / "run")["cuda_graphs"]
    assert train(data, tmp_path / "typed", **FAULTY, hparams=hparams | {"cuda_graphs": True}) == 0
    assert_same_weights(weights(tmp_path / "run"), weights(tmp_path / "typed"))
