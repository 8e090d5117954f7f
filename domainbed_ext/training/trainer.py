"""The one training loop. All that is not stepping and scoring is a hook."""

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
from domainbed_ext.runs.records import OUT, Record, is_checkpoint, score_key
from domainbed_ext.training import batch_norm, evaluator
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.checkpoint.object_state import Attributes
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.speed import devices, optimize
from domainbed_ext.training.stepper import Stepper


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
        """Before the first step, or the first after resuming."""

    def on_step(self, trainer: "Trainer", values: dict[str, Any]) -> None:
        """`values` are what the step returned: numbers, or tensors on the device that the next step may overwrite."""

    def on_record(self, trainer: "Trainer", record: Record) -> None:
        """After scoring. Keys that are added here are stored with the record."""

    def on_checkpoint(self, trainer: "Trainer") -> None:
        """The record is the last of `trainer.records`."""

    def on_end(self, trainer: "Trainer") -> None:
        """After the last checkpoint."""

    def on_exit(self, trainer: "Trainer") -> None:
        """Last of all, also after a failure or an interruption: the place to close what is open."""


HOOKS: dict[str, type[Hook]] = {}
_Class = TypeVar("_Class", bound=type[Hook])


def register_hook(hook_class: _Class) -> _Class:
    """A class decorator that adds a hook to every run.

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

    def __init__(self, parts: RunContext, folder: Path, hooks: Sequence[Hook]) -> None:
        self.parts, self.folder, self.hooks = parts, folder, list(hooks)
        self.header, self.algorithm, self.device = parts.header, parts.algorithm, parts.data.device
        self.records: list[Record] = []
        self.step = -1
        # The best of the first so many records, so that a checkpoint need not look at them all again.
        self._best: list[Record] = []
        self._compared = 0
        self._attributes = Attributes(self.algorithm)
        self._hook_attributes = {type(hook).__name__: Attributes(hook) for hook in hooks}

    def train(self) -> None:
        """From the start, or from the state that was loaded."""
        try:
            self._train()
        finally:
            self._call("on_exit")

    def _train(self) -> None:
        parts, args, steps = self.parts, self.header.args, self.header.steps
        remaining = range(self.step + 1, steps)
        stepper = Stepper(self.algorithm, parts.data, parts.domains_per_step, parts.path)
        batches = parts.data.training_batches(parts.sources, args.seed, remaining)
        adapts = args.task == "domain_adaptation"
        self.algorithm.train()
        self._call("on_start")
        started = time.perf_counter() - (self.records[-1]["elapsed"] if self.records else 0)
        interval_started, interval_first = time.perf_counter(), remaining.start
        for step, batch in zip(remaining, batches, strict=True):
            if args.stop_after and self.records and self.records[-1]["step"] >= args.stop_after:
                return
            values = stepper(batch, parts.data.unlabeled_batch(args.test_envs, args.seed, step) if adapts else None)
            self.step = step
            with self._waits_reported():
                self._call("on_step", values)
            if self.algorithm.wants_validation(step, steps):
                self.algorithm.observe_validation(evaluator.validation_loss(parts))
            if step == steps - 1 and self.header.hparams.get("swad_final"):
                batch_norm.estimate_for_swad(parts)
            if not is_checkpoint(step, steps, parts.checkpoint_freq, self.header.hparams["score_first_step"]):
                continue
            means = stepper.take_means()
            record = self._make_record(means, (time.perf_counter() - interval_started) / (step + 1 - interval_first))
            if self.device.type == "cuda":
                record["train_mem_gb"] = parts.data.peak_memory_without_data() / 2**30
                # The first steps of a process compile, capture graphs and move the data to the GPU.
                record["includes_startup"] = interval_first <= remaining.start + STEPS_TO_PEAK
            record["elapsed"] = time.perf_counter() - started
            self._call("on_record", record)
            self.records.append(_storable(record))
            self._call("on_checkpoint")
            interval_started, interval_first = time.perf_counter(), step + 1
        self._call("on_end")

    def selected(self) -> tuple[Record, float]:
        """The best record so far by source validation, and its score."""
        candidates = self._best + self.records[self._compared :]
        best, score = selection.select_record(self.header, candidates, metrics.get_metric(self.header.args.metric))
        self._best, self._compared = [best], len(self.records)
        return best, score

    def state_dict(self) -> dict[str, Any]:
        scaler = optimize.loss_scaler(self.algorithm)
        return {
            "header": self.header.as_fields(),
            "records": self.records,
            "algorithm": {"model": frozen.changing_state(self.algorithm), **self._attributes.capture()},
            "frozen": self.parts.frozen_digest,
            "hooks": {name: attributes.capture() for name, attributes in self._hook_attributes.items()},
            "random": random_state.capture_random_state(self.device),
            "loss_scale": scaler and scaler.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.records, self.step = saved["records"], saved["records"][-1]["step"]
        frozen.load_weights(self.algorithm, saved["algorithm"]["model"], frozen.state_names(self.algorithm))
        self._attributes.restore(saved["algorithm"], self.device)
        for name in self._hook_attributes.keys() & saved.get("hooks", {}).keys():
            self._hook_attributes[name].restore(saved["hooks"][name], self.device)
        random_state.restore_random_state(saved["random"], self.device)
        if (scaler := optimize.loss_scaler(self.algorithm)) and saved.get("loss_scale"):
            scaler.load_state_dict(saved["loss_scale"])
        info, began = self.parts.info, saved["header"]["run"]
        # A run that was begun before an edit stays marked as one of the old code.
        info.plugin_source, info.plugin_modules = began.get("plugin_source"), began.get("plugin_modules")
        earlier = began["precision"]
        info.precision = earlier if info.precision in earlier else f"{earlier}, then {info.precision}"

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self, *arguments)

    @contextmanager
    def _waits_reported(self) -> Iterator[None]:
        """torch then warns of a user's hook that makes the GPU wait, with its line."""
        if self.device.type != "cuda" or not HOOKS:
            yield
            return
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def _make_record(self, means: dict[str, float], step_time: float) -> Record:
        parts, step, started = self.parts, self.step, time.perf_counter()
        _check_finite(means, step)
        scores = evaluator.score(parts, evaluator.passes(parts), step)
        # The target's scores must not decide anything, this included.
        _check_finite({f"a score on {parts.info.domains[e]}": scores[score_key(e, OUT)] for e in parts.sources}, step)
        metric = self.header.args.metric
        for env in parts.sources:
            if scores[score_key(env, OUT, metric)] is None and scores[score_key(env, OUT)] is not None:
                raise UserError(f"The metric {metric} has no value on {parts.info.domains[env]}, so it cannot select.")
        smallest_domain = min(len(split.inner) for split in parts.data.splits)
        return {
            **means,
            **scores,
            "step": step,
            "epoch": step / (smallest_domain / self.header.hparams["batch_size"]),
            "step_time": step_time,
            "eval_time": time.perf_counter() - started,
            "host_gb": devices.peak_host_memory(),
            "mem_gb": torch.cuda.max_memory_allocated(self.device) / 2**30 if self.device.type == "cuda" else 0.0,
        }


def _storable(record: Record) -> Record:
    """A hook may have added tensors or NumPy's numbers."""
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}


def _check_finite(values: dict[str, Any], step: int) -> None:
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            raise Diverged(f"{name} is {value} by step {step}")
