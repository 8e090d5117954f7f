"""Whatever an algorithm keeps is restored on resuming, or refused by name."""

import collections
import dataclasses
import itertools
import pathlib
import random
import re
import threading

import numpy as np
import pytest
import torch

from domainbed_ext import algorithms
from tests.support.helpers import fill_the_disk_at_write, records, train

Pair = collections.namedtuple("Pair", "count tag")


class RunningMean:
    def __init__(self):
        self.total = 0

    def __call__(self, value):
        self.total += value
        return self.total


@dataclasses.dataclass(frozen=True)
class Constants:
    scale: float = 2.0


@algorithms.register_algorithm
class Hoarder(algorithms.ERM):
    TRANSIENT = ("scratch",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.recent, self.seen, self.by_pair = collections.deque(maxlen=3), set(), collections.Counter()
        self.generators = [torch.Generator().manual_seed(0), np.random.default_rng(0), np.random.RandomState(0)]
        self.python = random.Random(0)
        self.mixed, self.pair, self.mean = [self.classifier, 0], Pair(0, "a"), RunningMean()
        self.classifier.calls = 0
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.constants = [Constants(), re.compile("a"), pathlib.Path("a"), torch.device("cpu"), threading.Lock()]
        self.scratch = itertools.count()

    def update(self, minibatches, unlabeled=None):
        values = super().update(minibatches)
        self.schedule.step()
        self.classifier.calls += 1
        self.mixed[1] += 1
        self.hparams["momentum"] += 1
        self.device, self.dtype = minibatches[0][0].device, minibatches[0][0].dtype
        self.recent.append(self.classifier.calls)
        self.seen.add((len(self.seen), "x"))
        self.by_pair[1, 2] += 1
        self.pair = self.pair._replace(count=self.pair.count + 1)
        next(self.scratch)
        drawn = torch.rand((), generator=self.generators[0]).item() + sum(g.random() for g in self.generators[1:])
        kept = [sum(self.recent), len(self.seen), self.by_pair[1, 2], self.mixed[1], self.pair.count, self.mean(1)]
        kept.append(self.hparams["momentum"])
        return values | {"drawn": drawn + self.python.random()} | {f"kept{n}": value for n, value in enumerate(kept)}


def test_containers_generators_and_a_submodules_counter_resume(data, tmp_path, monkeypatch, said):
    flags = {"algorithm": "Hoarder", "steps": 9, "checkpoint_freq": 4, "skip_model_save": True}
    assert train(data, tmp_path / "whole", **flags) == 0
    with monkeypatch.context() as patch:
        fill_the_disk_at_write(patch, 5)
        assert train(data, tmp_path / "run", **flags) == 1
    assert train(data, tmp_path / "run", **flags) == 0 and "Resuming after step 4" in said()
    whole, resumed = (records(tmp_path / name)[-1] for name in ("whole", "run"))
    names = ["loss", "drawn", *(f"kept{n}" for n in range(7))]
    assert [resumed[name] for name in names] == [whole[name] for name in names]


@pytest.mark.parametrize(
    ("start", "change", "message"),
    [
        (lambda: (n for n in range(99)), lambda own: next(own.kept), "Keeper.kept would be lost"),
        (bytearray, lambda own: own.kept.append(1), "of a type that cannot be saved"),
        (lambda: None, lambda own: setattr(own, "kept", RunningMean()), "made after the constructor"),
        (lambda: None, lambda own: setattr(own, "late", torch.nn.Linear(1, 1)), "Keeper.late would be lost"),
    ],
)
def test_what_cannot_be_restored_is_refused_at_the_first_checkpoint(start, change, message, data, tmp_path, said):
    @algorithms.register_algorithm
    class Keeper(algorithms.ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.kept = start()

        def update(self, minibatches, unlabeled=None):
            change(self)
            return super().update(minibatches)

    assert train(data, tmp_path, algorithm="Keeper") == 2
    assert message in said() and not (tmp_path / "results.jsonl").exists()
