"""Takes a few steps of a run with given speed settings, to see what they compute and how long they take."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from domainbed_ext.networks import frozen
from domainbed_ext.training import setup
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.speed import devices, optimize
from domainbed_ext.training.speed.cuda_graphs import STEPS_BEFORE_CAPTURE
from domainbed_ext.training.speed.settings import SpeedSettings
from domainbed_ext.training.stepper import Stepper

_STEPS_SEARCHED_FOR_STAGES = 2000
_SAMPLES = 3
_SAMPLE_SECONDS = 0.1
_MAX_SAMPLE_STEPS = 20


@dataclass
class Trace:
    """What a few steps computed."""

    losses: Tensor
    # The change of each of the algorithm's modules, flattened.
    updates: dict[str, Tensor] = field(default_factory=dict)


class Probe:
    """Steps a new copy of a run's algorithm. All probes of a run start from the same weights."""

    def __init__(
        self, run: setup.RunContext, settings: SpeedSettings, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._device, self._clock = run.data.device, clock
        args = run.header.args
        random_state.seed_everything(args.seed)
        self.algorithm = run.config.build_algorithm(run.dataset).train()
        optimize.apply(self.algorithm, settings, self._device)
        self._stepper = Stepper(self.algorithm, run.data, run.domains_per_step, settings)
        steps_searched = min(run.header.steps, _STEPS_SEARCHED_FOR_STAGES)
        self._stages = Counter(self._stepper.next_stage() for _ in range(steps_searched))
        self._batches = list(run.data.training_batches(run.sources, args.seed, range(2)))
        adapts = args.task == "domain_adaptation"
        self._unlabeled = run.data.unlabeled_batch(args.test_envs, args.seed, 0) if adapts else None
        # On a GPU the last two rounds are replays, if CUDA graphs are on.
        self._rounds = STEPS_BEFORE_CAPTURE + 2 if self._device.type == "cuda" else 2

    def trace(self) -> Trace:
        """Takes each stage in turn, with random draws that depend only on the step. This also serves as `warm_up`."""
        before = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._tensors().items()}
        drew_on_device = self._stepper.draws_on_device
        self._stepper.draws_on_device = True
        losses: list[float] = []
        for repeat in range(self._rounds):
            for stage in self._stages:
                random_state.seed_everything(len(losses))
                losses.append(self._loss(stage, repeat))
        self._stepper.draws_on_device = drew_on_device
        changes = defaultdict(list)
        for name, tensor in self._tensors().items():
            if name in before and tensor.shape == before[name].shape:
                changes[name.partition(".")[0]].append((tensor.detach().cpu() - before[name]).flatten())
        updates = {module: torch.cat(pieces) for module, pieces in changes.items()}
        return Trace(torch.tensor(losses, dtype=torch.float64), updates)

    def warm_up(self) -> None:
        """Takes the steps that compile the network and capture its graphs."""
        for repeat in range(self._rounds - 1):
            for stage in self._stages:
                self._loss(stage, repeat)

    def seconds_per_step(self) -> float:
        """Returns the mean time of a step after the warm-up, with each stage weighted by its share of the steps."""
        random_state.seed_everything(0)
        total = 0.0
        for stage, count in self._stages.items():
            samples = [self._time(stage, 1)]
            if samples[0] < _SAMPLE_SECONDS:
                length = min(_MAX_SAMPLE_STEPS, round(_SAMPLE_SECONDS / samples[0]))
                samples = [self._time(stage, length)]
            else:
                length = 1
            samples += [self._time(stage, length) for _ in range(_SAMPLES - 1)]
            total += count * statistics.median(samples)
        return total / self._stages.total()

    def _time(self, stage: str, steps: int) -> float:
        devices.wait_for(self._device)
        started = self._clock()
        for step in range(steps):
            self._stepper.take(stage, self._batches[step % 2], self._unlabeled)
        devices.wait_for(self._device)
        return (self._clock() - started) / steps

    def _loss(self, stage: str, repeat: int) -> float:
        values = self._stepper.take(stage, self._batches[repeat % 2], self._unlabeled)
        return float(values["loss"] if "loss" in values else sum(values.values()))

    def _tensors(self) -> dict[str, Tensor]:
        named = (*self.algorithm.named_parameters(), *self.algorithm.named_buffers())
        frozen_ids = set(map(id, frozen.tensors(self.algorithm)))
        return {name: tensor for name, tensor in named if tensor.is_floating_point() and id(tensor) not in frozen_ids}
