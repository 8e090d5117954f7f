"""`sweep check`: what a launch would cost, from a few steps of each kind of job on this machine."""

import copy
import gc
import resource
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from domainbed_ext.datasets.loader import image_cache
from domainbed_ext.errors import UserError, counted
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import halving, versions
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher
from domainbed_ext.sweeping.launching import Survey
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.training import evaluator, saved_files, setup
from domainbed_ext.training.autotuning import chooser
from domainbed_ext.training.autotuning.measure import Probe
from domainbed_ext.training.config import RunConfig
from domainbed_ext.training.speed import configs, devices, feature_cache
from domainbed_ext.training.trainer import Trainer
from domainbed_ext.utils import log
from domainbed_ext.utils.progress import duration

_SCORING_SECONDS = 1.0
_STEPS_LOOKED_AT = 100_000
# A run's logs, and its share of the plan.
_OTHER_BYTES = 2000


@dataclass
class Cost:
    seconds: float = 0.0
    disk_bytes: int = 0
    # Of one job: the most memory that it takes, and the resume state that it keeps until it ends.
    host_bytes: int = 0
    gpu_bytes: int = 0
    passing_bytes: int = 0
    # By description, what the cache lacks of each backbone's frozen features.
    prefixes: dict[str, feature_cache.Missing] = field(default_factory=dict)
    warm: bool = False


@dataclass
class _Rates:
    batch_size: int
    start_seconds: float
    step_seconds: float
    image_seconds: float
    saving_seconds: float
    model_bytes: int
    record_bytes: int
    # Of a run that is stopped early.
    state_bytes: int = 0


def check(request: Request, sweep_dir: Path, launcher: Launcher) -> Cost:
    """Raises UserError for whatever would stop the launch or its jobs."""
    launcher.check(request.template)
    device = devices.check(request.template.device)
    survey = Survey(request, sweep_dir, True, launcher)
    survey.report()
    survey.check_data_and_weights()
    kinds = defaultdict(list)
    lengths = _halved_lengths(survey)
    for job in (job for job in survey.missing if not job.parents):
        kinds[job.args.dataset, job.args.algorithm, job.args.hparams, job.steps, len(job.args.test_envs)].append(job)
    derived = _parents_read(survey)
    at_once = max(1, min(launcher.jobs_at_once(), len(survey.missing)))
    cost, threads = Cost(), torch.get_num_threads()
    torch.set_num_threads(launcher.threads_per_job())
    try:
        for jobs in kinds.values():
            _add_kind(cost, jobs, device, lengths, derived)
    finally:
        torch.set_num_threads(threads)
    for description, missing in cost.prefixes.items():
        count = len(missing.keys)
        cost.seconds += count * missing.seconds_each
        log.info(
            f"The cached features of {description}: {counted(count, 'image')} to compute once, in "
            f"{duration(count * missing.seconds_each / at_once)} and {_size(count * missing.bytes_each)} of the cache."
        )
    image_cache.check_space(sum(len(m.keys) * m.bytes_each for m in cost.prefixes.values()), "The feature cache")
    cost.seconds /= at_once
    cost.host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_gpu = f", and {_size(cost.gpu_bytes)} of the GPU's" if device.type == "cuda" else ""
    log.info(
        f"Time: about {duration(cost.seconds)} on this {devices.describe(device)}, "
        f"{counted(at_once, 'job')} at a time.\n"
        f"Peak memory: {_size(cost.host_bytes)} a job{on_gpu}.\n"
        f"Disk space: {_size(cost.disk_bytes)} in {sweep_dir}, and {_size(cost.passing_bytes)} more for each job that "
        f"is running. The image cache now holds {_size(image_cache.size_on_disk())}."
    )
    needed = cost.disk_bytes + at_once * cost.passing_bytes
    free = shutil.disk_usage(next(p for p in (sweep_dir, *sweep_dir.resolve().parents) if p.exists())).free
    if needed > free:
        raise UserError(
            f"The sweep needs {_size(needed)}, and the disk of {sweep_dir} has {_size(free)} free. Choose another "
            "--output_dir, or --keep_models best or none."
        )
    return cost


def _halved_lengths(survey: Survey) -> dict[str, list[int]]:
    """By folder, the lengths of its cell's runs. Which of them it will have is not known yet."""
    return {
        job.folder: halving.lengths(len(jobs), job.steps, rungs)
        for jobs, rungs in survey.halved
        for job in jobs.values()
    }


def _parents_read(survey: Survey) -> Counter[str]:
    """By folder: how many of the derived jobs read that run's model, and may score it."""
    return Counter(name for job in survey.missing for name in job.args.parents)


def _add_kind(
    cost: Cost, jobs: Sequence[Job], device: torch.device, halved: dict[str, list[int]], derived: Counter[str]
) -> None:
    """Jobs that differ only in their targets, trial and sample. A step's time is taken to be linear in the batch."""
    resolved = [RunConfig.of(job.args) for job in jobs]
    by_batch = {config.hparams["batch_size"]: config for config in resolved}
    rates = []
    for size in sorted({min(by_batch), max(by_batch)}):
        parts, measured = _measure(by_batch[size], device, cost)
        rates.append(measured)
    seconds, largest, steps = 0.0, rates[-1], jobs[0].steps
    looked_at = min(steps, _STEPS_LOOKED_AT)
    validations = sum(parts.algorithm.wants_validation(step, looked_at) for step in range(looked_at))
    for job, config in zip(jobs, resolved, strict=True):
        args, hparams = job.args, config.hparams
        step = np.interp(hparams["batch_size"], [r.batch_size for r in rates], [r.step_seconds for r in rates])
        lengths = np.array(halved.get(job.folder, [job.steps]))
        stops = np.maximum(1, np.ceil((lengths - 1) / parts.checkpoint_freq) + hparams["score_first_step"]).mean()
        scoring = _images_scored(parts, job, hparams) * largest.image_seconds
        # A halved run starts again at each rung that it passes.
        starts = np.unique(lengths).searchsorted(lengths).mean() + 1
        seconds += starts * largest.start_seconds + lengths.mean() * step + stops * (scoring + largest.saving_seconds)
        validated = sum(len(parts.data.splits[env].out) for env in parts.sources)
        seconds += validations * lengths.mean() / job.steps * validated * largest.image_seconds
        seconds += derived[job.folder] * (largest.start_seconds + scoring / 2)
        finished, models = (lengths == job.steps).mean(), {"all": 2, "best": 1, "none": 0}[args.models_kept]
        kept = finished * models * largest.model_bytes + (1 - finished) * largest.state_bytes
        cost.disk_bytes += int(kept + stops * largest.record_bytes) + _OTHER_BYTES
    cost.seconds += seconds
    if parts.info.cached_prefix and parts.data.augments:  # each other target's views are wanted by the other jobs
        for job in {tuple(job.args.test_envs): job for job in jobs}.values():
            _note_missing(cost, setup.prepare(RunConfig.of(job.args), device).open(for_timing=True))
    log.info(
        f"{jobs[0].args.algorithm} on {jobs[0].title} ({parts.path}): {1000 * largest.step_seconds:,.1f} ms a step of "
        f"{parts.domains_per_step} x {largest.batch_size}; {counted(len(jobs), 'job')} in {duration(seconds)}"
    )


def _measure(config: RunConfig, device: torch.device, cost: Cost) -> tuple[setup.RunContext, _Rates]:
    started = time.perf_counter()
    parts = setup.prepare(config, device)
    start_seconds = time.perf_counter() - started
    if not cost.warm:  # a worker imports the libraries, and reads the weights, once
        cost.warm, cost.seconds = True, cost.seconds + start_seconds
        return _measure(config, device, cost)
    choice, started = chooser.choose(parts), time.perf_counter()
    start_seconds -= _note_missing(cost, parts.open(for_timing=True))
    start_seconds += time.perf_counter() - started
    parts.path, parts.info.speed = choice.path, choice.path.as_hparams() | {"reason": choice.reason}
    step_seconds = _time_steps(parts)
    image_seconds, scores = _time_scoring(parts)
    with tempfile.TemporaryDirectory() as name:
        folder, trainer, started = Path(name), Trainer(parts, Path(name), []), time.perf_counter()
        saved_files.save_model(folder / run_folder.SELECTED_MODEL, parts, 0, whole=False)
        state = trainer.state_dict()
        saved_files.save(folder / run_folder.RESUME_STATE, state, versions.RESUME_STATE)
        run_folder.write_records(folder, parts.header, [scores])
        saving_seconds = time.perf_counter() - started
        saved_files.save_model(folder / run_folder.LAST_MODEL, parts, 0)
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    model_bytes = sizes[run_folder.LAST_MODEL]
    cost.passing_bytes = max(cost.passing_bytes, 2 * sizes[run_folder.RESUME_STATE] + sizes[run_folder.SELECTED_MODEL])
    if device.type == "cuda":
        cost.gpu_bytes = torch.cuda.max_memory_reserved(device)
    stopped = sizes[run_folder.RESUME_STATE] + sizes[run_folder.SELECTED_MODEL]
    times = start_seconds, step_seconds, image_seconds, saving_seconds
    return parts, _Rates(config.hparams["batch_size"], *times, model_bytes, sizes[run_folder.RECORDS], stopped)


def _note_missing(cost: Cost, parts: setup.RunContext) -> float:
    """Returns the seconds that it took to find what the frozen blocks cost."""
    if not (missing := parts.missing_prefix):
        return 0.0
    before = cost.prefixes.get(missing.description, missing)
    cost.prefixes[missing.description] = missing._replace(keys=np.union1d(before.keys, missing.keys))
    return missing.seconds_spent


def _time_steps(parts: setup.RunContext) -> float:
    """On the path that the run would end up on. It leaves the trained algorithm in `parts`."""
    while True:
        try:
            probe = Probe(parts, parts.path)
            probe.warm_up()
            seconds, parts.algorithm = probe.seconds_per_step(), probe.algorithm
            return seconds
        except Exception as error:
            parts.path = configs.after(error, parts.path, data_on_device=False) or parts.give_up(error)
        probe = None  # type: ignore[assignment]
        gc.collect()


def _time_scoring(parts: setup.RunContext) -> tuple[float, dict[str, float | None]]:
    """The seconds per image, and a record's scores."""
    passes, size = evaluator.passes(parts), evaluator.batch_size(parts)
    scores = evaluator.score(parts, [item._replace(positions=item.positions[:3]) for item in passes], 0)
    longest = max(passes, key=lambda item: len(item.positions))
    while True:
        sample = longest._replace(positions=longest.positions[:size])
        # cuDNN searches for its kernels on the first batch of each shape, which a run pays for only once.
        if parts.data.device.type == "cuda":
            evaluator.score(parts, [sample], 0)
        started = time.perf_counter()
        evaluator.score(parts, [sample], 0)
        seconds = time.perf_counter() - started
        if seconds > _SCORING_SECONDS or size >= len(longest.positions):
            return seconds / len(sample.positions), scores
        size *= 3


def _images_scored(parts: setup.RunContext, job: Job, hparams: Hparams) -> int:
    data = copy.copy(parts.data)
    data.splits = setup.split_domains(job.args, hparams, parts.dataset)
    sources = [env for env in range(len(data.splits)) if env not in job.args.test_envs]
    return sum(len(item.positions) for item in evaluator.passes(replace(parts, data=data, sources=sources)))


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
