"""Measures a kind of job on this machine, by building its run and taking a few steps."""

import gc
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from domainbed_ext.networks import frozen
from domainbed_ext.runs.records import Record
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.training import evaluator, saved_files, setup
from domainbed_ext.training.autotuning import chooser
from domainbed_ext.training.autotuning.measure import Probe
from domainbed_ext.training.speed import feature_cache
from domainbed_ext.training.speed.settings import fallback_after
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.training.trainer import Trainer

# Scoring is timed on more and more images, until it takes this long.
_SCORING_SECONDS = 1.0


@dataclass(frozen=True)
class Measurement:
    """The times and file sizes of one run, at one batch size."""

    batch_size: int
    start_seconds: float = 0
    step_seconds: float = 0
    # The time to score one image, and to save one checkpoint.
    image_seconds: float = 0
    saving_seconds: float = 0
    model_bytes: int = 0
    record_bytes: int = 0
    # While a run is unfinished, it keeps its resume state and the part of its selected model that trains.
    resume_bytes: int = 0
    partial_model_bytes: int = 0
    # The weights that a derived run takes from such a run, without the frozen ones.
    member_bytes: int = 0


class Stopwatch:
    """Measures runs on one device, and notes the work that they share.

    Attributes:
        startup_seconds: The time to import the libraries and read the weights, which a worker does once.
        missing_features: The features that the cache lacks, by the description of their frozen backbone.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_started_up = False
        self.startup_seconds = 0.0
        self.missing_features: dict[str, feature_cache.MissingFeatures] = {}

    def measure(self, config: RunConfig) -> tuple[setup.RunContext, Measurement]:
        """Returns a run that has taken a few steps, and what it cost."""
        if not self._has_started_up:
            _, self.startup_seconds = self._prepare(config)
            self._has_started_up = True
        run, start_seconds = self._prepare(config)
        choice = chooser.choose(run)
        started = time.perf_counter()
        start_seconds -= self._note_missing_features(run.open(for_timing=True))
        start_seconds += time.perf_counter() - started
        run.record_speed(choice.settings, choice.reason)
        step_seconds = _time_steps(run)
        image_seconds, record = time_scoring(run)
        saving_seconds, sizes = _time_saving(run, record)
        return run, Measurement(
            config.hparams["batch_size"],
            start_seconds,
            step_seconds,
            image_seconds,
            saving_seconds,
            model_bytes=sizes[run_folder.LAST_MODEL],
            record_bytes=sizes[run_folder.RECORDS],
            resume_bytes=sizes[run_folder.RESUME_STATE],
            partial_model_bytes=sizes[run_folder.SELECTED_MODEL],
            member_bytes=_member_bytes(run),
        )

    def add_features_of(self, config: RunConfig) -> None:
        """Notes the cached features that a run needs, without timing it."""
        self._note_missing_features(setup.prepare(config, self._device).open(for_timing=True))

    def _prepare(self, config: RunConfig) -> tuple[setup.RunContext, float]:
        started = time.perf_counter()
        run = setup.prepare(config, self._device)
        return run, time.perf_counter() - started

    def _note_missing_features(self, run: setup.RunContext) -> float:
        """Adds the run's missing features to the others, and returns the seconds that it took to time them."""
        missing = run.missing_features
        if not missing:
            return 0.0
        earlier = self.missing_features.get(missing.description, missing)
        self.missing_features[missing.description] = missing._replace(keys=np.union1d(earlier.keys, missing.keys))
        return missing.seconds_spent


def _time_steps(run: setup.RunContext) -> float:
    """Returns the seconds of a step, with the speed settings that the run would end up with.

    It leaves the trained algorithm in the run, since its optimiser's state counts towards the files' sizes.
    """
    while True:
        try:
            return _probe(run)
        except Exception as error:
            run.speed = fallback_after(error, run.speed, data_on_device=False) or run.give_up(error)
        gc.collect()


def _probe(run: setup.RunContext) -> float:
    probe = Probe(run, run.speed)
    probe.warm_up()
    seconds = probe.seconds_per_step()
    run.algorithm = probe.algorithm
    return seconds


def time_scoring(run: setup.RunContext) -> tuple[float, Record]:
    """Returns the seconds that scoring takes for each image, and a record with all scores."""
    passes = evaluator.passes(run)
    record = evaluator.score(run, [each._replace(positions=each.positions[:3]) for each in passes], 0)
    longest = max(passes, key=lambda each: len(each.positions))
    images = evaluator.batch_size(run)
    while True:
        sample = longest._replace(positions=longest.positions[:images])
        # cuDNN searches for its kernels on the first batch of each shape, which a run pays for only once.
        if run.data.device.type == "cuda":
            evaluator.score(run, [sample], 0)
        started = time.perf_counter()
        evaluator.score(run, [sample], 0)
        seconds = time.perf_counter() - started
        if seconds > _SCORING_SECONDS or images >= len(longest.positions):
            return seconds / len(sample.positions), record
        images *= 3


def _member_bytes(run: setup.RunContext) -> int:
    """Returns the size of the weights that train. An average of them is not counted, since it replaces them."""
    state = frozen.changing_state(run.algorithm)
    weights = [value for key, value in state.items() if torch.is_tensor(value) and not key.startswith("average.")]
    # Modules that share a tensor store it once.
    return sum({weight.data_ptr(): weight.nbytes for weight in weights}.values())


def _time_saving(run: setup.RunContext, record: Record) -> tuple[float, dict[str, int]]:
    """Returns the seconds that saving a checkpoint takes, and the size of each of a run's files by its name."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trainer = Trainer(run, folder, [])
        started = time.perf_counter()
        saved_files.save_model(folder / run_folder.SELECTED_MODEL, run, 0, whole=False)
        saved_files.save_resume_state(folder, trainer.state_dict())
        run_folder.write_records(folder, run.header, [record])
        seconds = time.perf_counter() - started
        saved_files.save_model(folder / run_folder.LAST_MODEL, run, 0)
        return seconds, {path.name: path.stat().st_size for path in folder.iterdir()}
