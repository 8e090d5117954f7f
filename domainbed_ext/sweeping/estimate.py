"""`sweep check`: estimates what a launch would cost, from a few steps of each kind of job on this machine."""

import copy
import resource
import shutil
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from domainbed_ext.datasets.loader import image_cache
from domainbed_ext.errors import UserError, counted
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import lineage
from domainbed_ext.sweeping import time_left
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher
from domainbed_ext.sweeping.overview import MODELS_KEPT
from domainbed_ext.sweeping.result import Cost, SweepResult
from domainbed_ext.sweeping.survey import Survey
from domainbed_ext.sweeping.timing import Measurement, Stopwatch
from domainbed_ext.training import evaluator, setup
from domainbed_ext.training.speed import devices
from domainbed_ext.training.start import run_dataset
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils import cache_dir, log
from domainbed_ext.utils.progress import byte_size, duration

# An algorithm is asked about at most so many steps, to count those at which it wants a validation.
_STEPS_ASKED_ABOUT = 100_000
# The size of a run's logs, and of its share of the plan.
_OTHER_BYTES = 2000
# While a derived run saves its model, its memory holds the weights so many times.
_COPIES_WHILE_SAVING = 2


def check(survey: Survey, launcher: Launcher, device_name: str | None) -> SweepResult:
    """Logs and returns the cost of the missing jobs. Raises UserError for whatever would stop them.

    If some datasets cannot be read, the cost of the others is logged first.
    """
    device = devices.check(device_name)
    survey.report()
    survey.missing = [job for job in survey.missing if job.args.dataset not in survey.unreadable]
    if not survey.missing:
        survey.check_datasets_are_there()
    survey.check_data_and_weights()
    at_once = max(1, min(launcher.jobs_at_once(), len(survey.missing)))
    threads = torch.get_num_threads()
    torch.set_num_threads(launcher.threads_per_job())
    try:
        cost = _Estimate(survey, device).cost(at_once)
    finally:
        torch.set_num_threads(threads)

    on_gpu = f", and {byte_size(cost.gpu_bytes)} of the GPU's" if device.type == "cuda" else ""
    summary = (
        f"Time: about {duration(cost.seconds)} on this {devices.describe(device)}, "
        f"{counted(at_once, 'job')} at a time.\n"
        f"Peak memory: {byte_size(cost.host_bytes)} a job{on_gpu}.\n"
        f"Disk space: {byte_size(cost.disk_bytes)} in {survey.sweep_dir}, and "
        f"{byte_size(cost.running_disk_bytes)} more for each job that is running. "
        f"The image cache now holds {byte_size(image_cache.size_on_disk())}."
    )
    if survey.unreadable:
        log.info(f"This cost is only that of the {counted(len(survey.missing), 'job')} whose data is here.")
    log.info(summary)
    survey.check_datasets_are_there()
    _check_free_space(survey.sweep_dir, cost.disk_bytes + at_once * cost.running_disk_bytes)
    return SweepResult(survey.sweep_dir, survey.states, summary, cost=cost)


class _Estimate:
    """Adds up the cost of a survey's missing jobs."""

    def __init__(self, survey: Survey, device: torch.device) -> None:
        self._jobs = survey.jobs
        self._missing = {job.folder for job in survey.missing}
        self._device = device
        self._stopwatch = Stopwatch(device)
        # It is not yet known which of its search's lengths a halved job will have, so it counts with their mean.
        self._halved_lengths = survey.halved_lengths
        # The measurement of each trained job, and the seconds of scoring it once, by its folder.
        self._measured: dict[str, tuple[Measurement, float]] = {}
        self._job_seconds: list[float] = []
        self._disk_bytes = 0
        self._running_disk_bytes = 0
        self._largest_derived_bytes = 0

    def cost(self, at_once: int) -> Cost:
        """Measures each kind of job, and returns the cost of all with so many side by side."""
        missing = [job for folder, job in self._jobs.items() if folder in self._missing]
        # The finished parents of a missing derived job are measured too.
        trained = {each.folder: each for job in missing for each in self._trained_behind(job)}
        kinds = defaultdict(list)
        for job in trained.values():
            args = job.args
            kinds[args.dataset, args.algorithm, job.kind_hparams, job.steps, len(args.test_envs)].append(job)
        for jobs in kinds.values():
            self._add_kind(jobs)
        for job in missing:
            if job.parents:
                self._add_derived_job(job)
        seconds = time_left.seconds_for(self._job_seconds, at_once)
        seconds += self._stopwatch.startup_seconds + self._seconds_for_features(at_once)
        # Linux gives the peak in KiB, and macOS in bytes.
        host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        host_bytes += _COPIES_WHILE_SAVING * self._largest_derived_bytes
        gpu_bytes = 0
        if self._device.type == "cuda":
            gpu_bytes = torch.cuda.max_memory_reserved(self._device) + self._largest_derived_bytes
        missing_features = self._stopwatch.missing_features
        return Cost(seconds, self._disk_bytes, self._running_disk_bytes, host_bytes, gpu_bytes, missing_features)

    def _trained_behind(self, job: Job) -> list[Job]:
        """Returns the job itself if it trains, and otherwise the trained jobs that it is made from."""
        if not job.parents:
            return [job]
        return [each for parent in job.args.parents for each in self._trained_behind(self._jobs[parent])]

    def _add_kind(self, jobs: Sequence[Job]) -> None:
        """Adds jobs that differ only in their targets, trial and sample.

        The smallest and the largest batch size are measured, and a step's time is taken to be linear between them.
        """
        configs = [RunConfig.of(job.args) for job in jobs]
        by_batch_size = {config.hparams["batch_size"]: config for config in configs}
        batch_sizes = sorted({min(by_batch_size), max(by_batch_size)})
        step_seconds = []
        for batch_size in batch_sizes:
            run, measured = self._stopwatch.measure(by_batch_size[batch_size])
            step_seconds.append(measured.step_seconds)
        validation_seconds = _images_validated_per_step(run, jobs[0].steps) * measured.image_seconds

        first = len(self._job_seconds)
        for job, config in zip(jobs, configs, strict=True):
            step = float(np.interp(config.hparams["batch_size"], batch_sizes, step_seconds))
            self._add_job(job, config.hparams, run, replace(measured, step_seconds=step + validation_seconds))
        seconds = self._job_seconds[first:]
        if not seconds:
            return
        # An atomic write keeps two copies of the resume state for a moment.
        running_bytes = 2 * measured.resume_bytes + measured.partial_model_bytes
        self._running_disk_bytes = max(self._running_disk_bytes, running_bytes)
        if run.info.cached_prefix and run.data.augments:
            # Only sources have augmented views, so each choice of targets needs other features.
            for config in {tuple(config.args.test_envs): config for config in configs}.values():
                self._stopwatch.add_features_of(config)
        log.info(
            f"{jobs[0].args.algorithm} on {jobs[0].title} ({run.speed}): {1000 * measured.step_seconds:,.1f} ms a step "
            f"of {run.domains_per_step} x {measured.batch_size}; {counted(len(seconds), 'job')} in "
            f"{duration(sum(seconds))}"
        )

    def _add_job(self, job: Job, hparams: Hparams, run: setup.RunContext, measured: Measurement) -> None:
        scoring_seconds = _images_scored(run, job, hparams) * measured.image_seconds
        self._measured[job.folder] = measured, scoring_seconds
        if job.folder not in self._missing:
            return
        lengths = np.array(self._halved_lengths.get(job.folder, [job.steps]))
        checkpoints = np.maximum(1, np.ceil((lengths - 1) / run.checkpoint_freq) + hparams["score_first_step"]).mean()
        # A halved run starts again in each round that it reaches.
        starts = np.unique(lengths).searchsorted(lengths).mean() + 1
        seconds = starts * measured.start_seconds + lengths.mean() * measured.step_seconds
        seconds += checkpoints * (scoring_seconds + measured.saving_seconds)
        self._job_seconds.append(float(seconds))

        share_finished = (lengths == job.steps).mean()
        finished_bytes = MODELS_KEPT[job.args.models_kept] * measured.model_bytes
        stopped_bytes = measured.resume_bytes + measured.partial_model_bytes
        kept_bytes = share_finished * finished_bytes + (1 - share_finished) * stopped_bytes
        self._disk_bytes += int(kept_bytes + checkpoints * measured.record_bytes) + _OTHER_BYTES

    def _add_derived_job(self, job: Job) -> None:
        """Adds a job that loads and scores its parents. Only an ensemble keeps the weights of more than one."""
        parents = [self._measured[each.folder] for each in self._trained_behind(job)]
        self._job_seconds.append(sum(measured.start_seconds + scoring / 2 for measured, scoring in parents))

        members = job.args.parents if job.args.algorithm == lineage.ENSEMBLE else job.args.parents[:1]
        sizes = [self._measured[self._trained_behind(self._jobs[member])[0].folder][0] for member in members]
        member_bytes = sum(measured.member_bytes for measured in sizes)
        # The members share their frozen weights.
        model_bytes = member_bytes + sizes[0].model_bytes - sizes[0].partial_model_bytes
        self._disk_bytes += MODELS_KEPT[job.args.models_kept] * model_bytes + sizes[0].record_bytes + _OTHER_BYTES
        # Until it is done, the run also keeps its resume state and the candidate for its model.
        self._running_disk_bytes = max(self._running_disk_bytes, 2 * member_bytes)
        self._largest_derived_bytes = max(self._largest_derived_bytes, model_bytes)

    def _seconds_for_features(self, at_once: int) -> float:
        """Logs what it takes to fill the feature cache, and returns the time. Raises if its disk is too small."""
        total_seconds, total_bytes = 0.0, 0
        for description, missing in self._stopwatch.missing_features.items():
            images = len(missing.keys)
            seconds, size = images * missing.seconds_each / at_once, images * missing.bytes_each
            log.info(
                f"The cached features of {description}: {counted(images, 'image')} to compute once, in "
                f"{duration(seconds)} and {byte_size(size)} of the cache."
            )
            total_seconds += seconds
            total_bytes += size
        cache_dir.check_space(total_bytes, "The feature cache")
        return total_seconds


def _images_validated_per_step(run: setup.RunContext, steps: int) -> float:
    """Returns the mean number of images that an algorithm such as SWAD scores between checkpoints, for each step."""
    asked = min(steps, _STEPS_ASKED_ABOUT)
    validations = sum(run.algorithm.wants_validation(step, asked) for step in range(asked))
    return validations * sum(len(run.data.splits[env].out) for env in run.sources) / steps


def _images_scored(run: setup.RunContext, job: Job, hparams: Hparams) -> int:
    """Returns the number of images that the job scores at each checkpoint. `run` is another job of its kind."""
    data = copy.copy(run.data)
    data.splits = run_dataset.split_domains(job.args, hparams, run.dataset)
    sources = [env for env in range(len(data.splits)) if env not in job.args.test_envs]
    return sum(len(each.positions) for each in evaluator.passes(replace(run, data=data, sources=sources)))


def _check_free_space(sweep_dir: Path, needed: int) -> None:
    nearest = next(path for path in (sweep_dir, *sweep_dir.resolve().parents) if path.exists())
    free = shutil.disk_usage(nearest).free
    if needed > free:
        raise UserError(
            f"The sweep needs {byte_size(needed)}, and the disk of {sweep_dir} has {byte_size(free)} free. "
            "Choose another --output_dir, or --keep_models best or none."
        )
