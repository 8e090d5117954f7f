"""The one training loop. Everything but stepping and scoring is done by hooks."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from domainbed_ext import plugins
from domainbed_ext.datasets.loader.batches import STEPS_TO_PEAK
from domainbed_ext.errors import Diverged, UserError
from domainbed_ext.networks import frozen
from domainbed_ext.runs import metrics, selection
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.records import OUT, Record, is_checkpoint, score_key
from domainbed_ext.training import batch_norm, evaluator
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.checkpoint.object_state import ObjectState
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.speed import devices, optimize
from domainbed_ext.training.stepper import Stepper
from domainbed_ext.training.update import Comparison
from domainbed_ext.utils import processes


class Hook:
    """Code that runs inside the training loop. Each run makes its own instance, whose attributes resume with it.

    Override any of the methods, and add the class with `register_hook`.

    Examples:
        >>> class CountSteps(Hook):
        ...     steps = 0
        ...
        ...     def on_step(self, trainer, values):
        ...         self.steps += 1
        ...
        ...     def on_record(self, trainer, record):
        ...         record["steps_seen"] = self.steps
    """

    # Attributes that are not to be saved, such as an open log.
    TRANSIENT: tuple[str, ...] = ()

    def on_start(self, trainer: "Trainer") -> None:
        """Runs before the first step, and before the first step after resuming."""

    def on_step(self, trainer: "Trainer", values: dict[str, Any]) -> None:
        """Runs after each step, with what it returned: numbers, or tensors that the next step may overwrite."""

    def on_record(self, trainer: "Trainer", record: Record) -> None:
        """Runs after scoring. Keys that it adds to the record are stored."""

    def on_checkpoint(self, trainer: "Trainer") -> None:
        """Runs once the record is the last of `trainer.records`, and before the files are written."""

    def on_end(self, trainer: "Trainer") -> None:
        """Runs after the last checkpoint."""

    def on_exit(self, trainer: "Trainer") -> None:
        """Runs last of all, also after a failure or an interruption. Close here what the hook has opened."""


HOOKS: dict[str, type[Hook]] = {}
_Class = TypeVar("_Class", bound=type[Hook])


def register_hook(hook_class: _Class) -> _Class:
    """Adds a hook to every run. Use it as a class decorator.

    Args:
        hook_class: A subclass of `Hook` whose constructor takes no argument.

    Returns:
        The same class.

    Examples:
        >>> @register_hook
        ... class Greeting(Hook):
        ...     def on_start(self, trainer):
        ...         print("Training into", trainer.folder)
    """
    name = hook_class.__name__
    plugins.admit("hook", name, hook_class, HOOKS.get(name), register_hook, Hook)
    HOOKS[name] = hook_class
    return hook_class


class Trainer:
    """The training loop, as hooks see it.

    Attributes:
        algorithm: What is being trained.
        header: The run's `args` and `hparams`.
        folder: The run's folder.
        device: Where it trains.
        step: The step that was last taken, from 0.
        records: One for each checkpoint so far.
    """

    def __init__(self, context: RunContext, folder: Path, hooks: Sequence[Hook]) -> None:
        self.context = context
        self.folder = folder
        self.hooks = list(hooks)
        self.algorithm = context.algorithm
        self.device = context.data.device
        self.records: list[Record] = []
        self.step = -1
        # The best of the first `_compared` records, so that a checkpoint need not look at them all again.
        self._best: list[Record] = []
        self._compared = 0
        self._comparison = Comparison(context) if context.parent else None
        self._attributes = ObjectState(self.algorithm)
        self._hook_attributes = {type(hook).__name__: ObjectState(hook) for hook in hooks}

    @property
    def header(self) -> RunHeader:
        return self.context.header

    def train(self) -> None:
        """Trains from the first step, or from the state that was loaded."""
        try:
            self._train()
        finally:
            self._call("on_exit")
            # What a plugin has kept of this run's sources must not reach a job that has them as its target.
            if processes.is_worker and self._attributes.outlives_run():
                processes.is_used_up = True

    def _train(self) -> None:
        context, args, hparams, steps = self.context, self.header.args, self.header.hparams, self.header.steps
        remaining = range(self.step + 1, steps)
        stepper = Stepper(self.algorithm, context.data, context.domains_per_step, context.speed)
        batches = context.data.training_batches(context.sources, args.seed, remaining)
        self.algorithm.train()
        self._call("on_start")
        clock = _Clock(remaining.start, self.records[-1]["elapsed"] if self.records else 0)
        for step, batch in zip(remaining, batches, strict=True):
            if args.stop_after and self.records and self.records[-1]["step"] >= args.stop_after:
                return
            unlabeled = None
            if args.task == "domain_adaptation":
                unlabeled = context.data.unlabeled_batch(args.test_envs, args.seed, step)
            values = stepper(batch, unlabeled)
            self.step = step
            with self._warning_of_waits():
                self._call("on_step", values)
            if self.algorithm.wants_validation(step, steps):
                self.algorithm.observe_validation(evaluator.validation_loss(context))
            if step == steps - 1 and hparams.get("swad_final"):
                batch_norm.estimate_for_swad(context)
            if is_checkpoint(step, steps, context.checkpoint_freq, hparams["score_first_step"]):
                self._checkpoint(stepper, clock)
        self._call("on_end")

    def _checkpoint(self, stepper: Stepper, clock: "_Clock") -> None:
        """Scores the model, and hands the record to the hooks."""
        # Taking the means waits for the device, so the steps are timed after it.
        means = stepper.take_means()
        step_time = clock.seconds_per_step(self.step)
        _check_finite(means, self.step)
        scoring_started = time.perf_counter()
        scores = self._score()
        smallest_domain = min(len(split.inner) for split in self.context.data.splits)
        record = {
            **means,
            **scores,
            "step": self.step,
            "epoch": self.step / (smallest_domain / self.header.hparams["batch_size"]),
            "step_time": step_time,
            "eval_time": time.perf_counter() - scoring_started,
            "host_gb": devices.peak_host_memory(),
            "mem_gb": 0.0,
        }
        if self.device.type == "cuda":
            record["mem_gb"] = torch.cuda.max_memory_allocated(self.device) / 2**30
            record["train_mem_gb"] = self.context.data.peak_memory_without_data() / 2**30
            record["includes_startup"] = clock.includes_startup
        record["elapsed"] = clock.elapsed
        self._call("on_record", record)
        self.records.append(_storable(record))
        self._call("on_checkpoint")
        clock.start_interval(self.step + 1)

    def _score(self) -> Record:
        """Returns the scores of all splits. Raises if the sources' scores cannot select a model."""
        context, metric = self.context, self.header.metric
        if self._comparison:
            scores = self._comparison.score(is_first=not self.records)
        else:
            scores = evaluator.score(context, evaluator.passes(context), self.step)
        # Only the sources are checked, because the target must not decide even whether the run goes on.
        for env in context.sources:
            name, accuracy = self.header.info.domains[env], scores[score_key(env, OUT)]
            _check_finite({f"a score on {name}": accuracy}, self.step)
            if accuracy is not None and scores[score_key(env, OUT, metric)] is None:
                raise UserError(f"The metric {metric} has no value on {name}, so it cannot select.")
        return scores

    def selected(self) -> tuple[Record, float]:
        """Returns the best record so far by source validation, and its score. An update's may be its parent's."""
        candidates = self.records if self._comparison else self._best + self.records[self._compared :]
        best, score = selection.select_record(self.header, candidates, metrics.get_metric(self.header.metric))
        self._best, self._compared = [best], len(self.records)
        return best, score

    def state_dict(self) -> dict[str, Any]:
        """Returns everything that the run needs in order to resume exactly, except for the frozen weights."""
        scaler = optimize.loss_scaler(self.algorithm)
        return {
            "header": self.header.as_fields(),
            "records": self.records,
            "algorithm": {"model": frozen.changing_state(self.algorithm), **self._attributes.capture()},
            "frozen": self.context.frozen_digest,
            "hooks": {name: attributes.capture() for name, attributes in self._hook_attributes.items()},
            "random": random_state.capture_random_state(self.device),
            "loss_scale": scaler.state_dict() if scaler else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores a state that `state_dict` returned."""
        self.records = state["records"]
        self.step = self.records[-1]["step"]
        frozen.load_weights(self.algorithm, state["algorithm"]["model"], frozen.state_names(self.algorithm))
        self._attributes.restore(state["algorithm"], self.device)
        # Hooks may have been added or removed since.
        for name in self._hook_attributes.keys() & state["hooks"].keys():
            self._hook_attributes[name].restore(state["hooks"][name], self.device)
        random_state.restore_random_state(state["random"], self.device)
        scaler = optimize.loss_scaler(self.algorithm)
        if scaler and state["loss_scale"]:
            scaler.load_state_dict(state["loss_scale"])
        self.context.continue_from(RunHeader.from_fields(state["header"], "The resume state"))

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self, *arguments)

    @contextmanager
    def _warning_of_waits(self) -> Iterator[None]:
        """Makes torch warn, with the line of code, if a user's hook waits for the GPU."""
        if self.device.type != "cuda" or not HOOKS:
            yield
            return
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class _Clock:
    """Times a run, and the interval of steps since its last checkpoint."""

    def __init__(self, first_step: int, elapsed_before: float) -> None:
        self._first_step = first_step
        self._started = time.perf_counter() - elapsed_before
        self.start_interval(first_step)

    def start_interval(self, step: int) -> None:
        self._interval_step = step
        self._interval_started = time.perf_counter()

    def seconds_per_step(self, last_step: int) -> float:
        return (time.perf_counter() - self._interval_started) / (last_step + 1 - self._interval_step)

    @property
    def elapsed(self) -> float:
        """The seconds of the whole run, with those from before it resumed."""
        return time.perf_counter() - self._started

    @property
    def includes_startup(self) -> bool:
        """Whether the interval has any of this process's first steps, which compile, capture graphs and move data."""
        return self._interval_step <= self._first_step + STEPS_TO_PEAK


def _storable(record: Record) -> Record:
    """Converts the tensors and NumPy values that a hook may have added to plain numbers and lists."""
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}


def _check_finite(values: dict[str, Any], step: int) -> None:
    """Raises Diverged if a value is NaN or infinite."""
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            raise Diverged(f"{name} is {value} by step {step}")
