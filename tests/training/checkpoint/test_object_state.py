"""Whatever an algorithm keeps is restored on resuming, or refused by name."""

import collections
import dataclasses
import io
import itertools
import pathlib
import random
import re
import threading

import numpy as np
import pytest
import torch

from domainbed_ext import algorithms
from domainbed_ext.algorithms import walker
from domainbed_ext.training.checkpoint.object_state import ObjectState
from domainbed_ext.training.checkpoint.snapshot import Snapshot
from tests.support.helpers import assert_resumes_exactly, interrupted_after, make_algorithm, records, train

CPU = torch.device("cpu")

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


def test_containers_generators_and_a_submodules_counter_resume(data, tmp_path, said):
    flags = {"algorithm": "Hoarder", "steps": 9, "checkpoint_freq": 4, "skip_model_save": True}
    assert train(data, tmp_path / "whole", **flags) == 0
    with interrupted_after(6):
        assert train(data, tmp_path / "run", **flags) == 1
    assert train(data, tmp_path / "run", **flags) == 0 and "Resuming after step 4" in said()
    whole, resumed = (records(tmp_path / name)[-1] for name in ("whole", "run"))
    names = ["loss", "drawn", *(f"kept{n}" for n in range(7))]
    assert [resumed[name] for name in names] == [whole[name] for name in names]


@pytest.mark.parametrize(
    ("start", "change", "message"),
    [
        (lambda: (n for n in range(99)), lambda keeper: next(keeper.kept), "Keeper.kept would be lost"),
        (bytearray, lambda keeper: keeper.kept.append(1), "of a type that cannot be saved"),
        (lambda: None, lambda keeper: setattr(keeper, "kept", RunningMean()), "made after the constructor"),
        (lambda: None, lambda keeper: setattr(keeper, "late", torch.nn.Linear(1, 1)), "Keeper.late would be lost"),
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


def test_a_list_that_a_forward_hook_fills_is_still_read_after_resuming(data, tmp_path, own_registries):
    @algorithms.register_algorithm
    class Regularised(algorithms.ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.activations = activations = []
            self.featurizer.register_forward_hook(lambda module, inputs, output: activations.append(output))

        def step(self, stage, x, y, sizes):
            self.activations.clear()
            loss = torch.nn.functional.cross_entropy(self.network(x), y)
            penalty = sum(activation.square().mean() for activation in self.activations)
            algorithms.descend(loss + penalty, self.optimizer)
            return {"loss": loss.detach(), "penalty": torch.as_tensor(penalty).detach()}

    assert_resumes_exactly(data, tmp_path, algorithm="Regularised")
    assert records(tmp_path / "run")[-1]["penalty"] > 0


def resumed_after(change, make):
    """Changes one object, and returns a new one that was given its state through a file."""
    first, second, file = make(), make(), io.BytesIO()
    attributes = ObjectState(first)
    change(first)
    torch.save(attributes.capture(), file)
    file.seek(0)
    ObjectState(second).restore(torch.load(file, weights_only=True), CPU)
    return second


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (list, lambda held: held.append(1)),
        (set, lambda held: held.add(1)),
        (collections.deque, lambda held: held.append(1)),
        (collections.Counter, lambda held: held.update([1])),
        (lambda: np.zeros(1), lambda held: held.fill(1)),
        (lambda: torch.zeros(1, requires_grad=True), lambda held: held.data.fill_(1)),
    ],
)
def test_what_the_constructor_made_is_restored_in_place(make, change):
    originals = []

    def make_holder():
        originals.append(make())
        return Holder(nested={"key": (originals[-1],)})

    resumed = resumed_after(lambda holder: change(holder.nested["key"][0]), make_holder)
    assert resumed.nested["key"][0] is originals[1] and list(originals[1]) == [1]


def test_what_the_run_replaced_is_not_written_to_and_what_it_shared_stays_shared():
    defaults = [1]

    def change(holder):
        holder.weights = [2]
        holder.same_weights = holder.weights
        holder.means[0] = torch.ones(1)
        holder.front, holder.back = holder.back, holder.front

    def make():
        front = ["front"]
        return Holder(weights=defaults, means=[torch.zeros(1)] * 2, front=front, back=[], get_front=lambda: front)

    resumed = resumed_after(change, make)
    assert defaults == [1] and resumed.weights == [2] and resumed.same_weights is resumed.weights
    assert [mean.item() for mean in resumed.means] == [1, 0]
    assert resumed.back is resumed.get_front() and (resumed.front, resumed.back) == ([], ["front"])


def test_a_frozen_tower_is_not_walked_but_what_was_put_into_it_is(hub_model):
    def make():
        algorithm = make_algorithm("ERM", backbone=hub_model("siglip"), train_last_blocks=0)
        algorithm.featurizer.calls = 0
        algorithm.featurizer.network.blocks[0].counter = torch.nn.Identity()
        algorithm.featurizer.network.blocks[0].counter.calls = 0
        return algorithm

    def change(algorithm):
        algorithm.featurizer.calls, algorithm.featurizer.network.blocks[0].counter.calls = 1, 2

    resumed = resumed_after(change, make)
    blocks = resumed.featurizer.network.blocks
    assert (resumed.featurizer.calls, blocks[0].counter.calls) == (1, 2)
    walked = {id(value) for value in walker.walk(resumed)}
    assert id(blocks[0].counter) in walked and walked.isdisjoint(map(id, blocks[1].modules()))


def test_a_snapshot_undoes_changes_in_place():
    algorithm = make_algorithm("Hoarder")
    recent, weight, before = algorithm.recent, algorithm.classifier.weight, algorithm.classifier.weight.clone()
    snapshot = Snapshot(algorithm, CPU)
    draws = []
    for _ in range(2):
        algorithm.recent.append(1)
        algorithm.recent, algorithm.added = None, 1
        weight.data.add_(1)
        draws.append((algorithm.python.random(), torch.rand(()).item()))
        snapshot.restore()
        assert algorithm.recent is recent and not recent and not hasattr(algorithm, "added")
        assert algorithm.classifier.weight is weight and torch.equal(weight, before)
    assert draws[0] == draws[1]
