"""A run from start to end: who may use its folder, what is logged, and how it ended."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec
import torch
from filelock import FileLock, Timeout

from domainbed_ext import plugins
from domainbed_ext.algorithms.derived import Derived
from domainbed_ext.datasets.loader import stores
from domainbed_ext.errors import EXIT_DIVERGED, Damaged, Diverged, NeedsNewProcess, UserError, examples
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import metrics, run, selection, states
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import Identity
from domainbed_ext.runs.records import IN, Record, score_key
from domainbed_ext.training import fingerprints, resume, saved_files, setup
from domainbed_ext.training.autotuning import chooser
from domainbed_ext.training.autotuning.chooser import Choice
from domainbed_ext.training.config import RunConfig
from domainbed_ext.training.hooks.builtin import Checkpoints, Progress, Records
from domainbed_ext.training.hooks.loggers import LOGGERS
from domainbed_ext.training.init import derive
from domainbed_ext.training.init.linear_probe import LinearProbe
from domainbed_ext.training.speed import configs, cuda_graphs, devices, new_process
from domainbed_ext.training.speed.configs import PathFailed
from domainbed_ext.training.trainer import HOOKS, Hook, Trainer
from domainbed_ext.utils import files, log
from domainbed_ext.version import __version__

_CLASSES_SHOWN = 20


@dataclass(frozen=True)
class TrainResult:
    """A run's figures at the step that source validation selected. Scores are shares, from 0 to 1.

    Attributes:
        folder: The run's folder.
        step: The selected step.
        metric: The metric that selected it.
        validation: That metric's value on the source domains.
        scores: By the name of each target domain, and then by metric.
    """

    folder: Path
    step: int
    metric: str
    validation: float
    scores: dict[str, dict[str, float | None]]

    def __fspath__(self) -> str:
        """Lets the result stand for its folder, wherever a function takes a run or a model."""
        return str(self.folder)

    def __str__(self) -> str:
        metric = metrics.get_metric(self.metric)
        lines = [f"Selected step {self.step:,}: source validation {metric.title} {metric.text(self.validation)}."]
        for name, scores in self.scores.items():
            value = scores[self.metric]
            lines.append(
                f"Target domain {name}: test {metric.title} {'none' if value is None else metric.text(value)}."
            )
        if not self.scores:
            lines.append(
                f"No domain was held out, so there is no test {metric.title}, and that score is no evidence about a "
                "new site."
            )
        return "\n".join(lines)


def train(args: TrainArgs) -> TrainResult:
    """Runs, resumes or, if it is finished, only reports the run."""
    try:
        return _train_here(RunConfig.checked(args))
    except NeedsNewProcess:
        if new_process.is_replaceable:
            raise
    folder, names = Path(args.output_dir), (args.algorithm, args.dataset)
    log.info("A CUDA graph's capture has failed in this process, so the run goes on in another.")
    devices.release_cached_memory()
    code = new_process.call(partial(_train_with, args, plugins.modules_for(*names), plugins.pack(*names)))
    if code == EXIT_DIVERGED:
        raise Diverged(states.reason(folder))
    if code:
        raise UserError(
            f"The run's new process failed ({states.reason(folder) or f'exit code {code}'}). If the GPU is in "
            "exclusive-process mode, end this process and start the run again: it resumes without CUDA graphs."
        )
    return _result(folder, *run_folder.read_records(folder))


def _train_with(args: TrainArgs, modules: list[str], definitions: bytes) -> None:
    plugins.load(modules)
    plugins.unpack(definitions)
    train(args)


def _train_here(config: RunConfig) -> TrainResult:
    args = config.args
    folder, device = Path(args.output_dir), devices.check(args.device)
    config.dataset_class.check_output_dir(args.data_dir, folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _exclusive(folder):
        (folder / run_folder.QUEUED).unlink(missing_ok=True)
        if earlier := resume.earlier_header(folder):
            if earlier.info:
                config = replace(config, hparams=resume.hparams_as_started(config, earlier))
            data = fingerprints.data_of(args, setup.load_dataset(args, config.hparams)[0])
            identity = Identity.of(args, config.setting, data)
            resume.check_same_run(folder, earlier, identity, fingerprints.imported_source(config))
        if earlier and earlier.info and (damaged := saved_files.damaged_model(folder)):
            log.warn(f"{damaged} is damaged, so its run is trained again.")
            (folder / run_folder.DONE).unlink(missing_ok=True)
        if (folder / run_folder.DONE).exists():
            return _report_finished(folder, args)
        for mark in (run_folder.FAILED, run_folder.DIVERGED, run_folder.STOPPED, run_folder.PAUSED):
            (folder / mark).unlink(missing_ok=True)
        with _logged(folder):
            trainer = _train_on_a_path_that_works(config, device, earlier)
            result = _result(folder, trainer.header, trainer.records)
            if trainer.step < config.steps - 1:
                log.info(f"Paused after step {trainer.step:,}. Without --stop_after, the run goes on from there.")
                (folder / run_folder.PAUSED).touch()
                return result
            log.info(str(result))
        files.write_text(folder / run_folder.DONE, "done")
        saved_files.remove_resume_state(folder)
    return result


def _report_finished(folder: Path, args: TrainArgs) -> TrainResult:
    finished, _, detail = run.load(folder)
    if finished is None or not finished.finished:
        raise Damaged(f"{folder} is marked as done, but {detail.rstrip('.')}. Choose another --output_dir.")
    if finished.header.args.metric != args.metric:
        log.warn(f"The run in {folder} selected by {finished.header.args.metric}. collect_results takes any --metric.")
    saved_files.remove_resume_state(folder)
    result = _result(folder, finished.header, finished.records)
    log.info(f"The run in {folder} is already done.\n{result}")
    return result


def _train_on_a_path_that_works(config: RunConfig, device: torch.device, earlier: RunHeader | None) -> Trainer:
    """After a path fails, the run is built anew and goes on from its last checkpoint, so nothing is left of that."""
    folder, choice = Path(config.args.output_dir), None
    while True:
        parts = setup.prepare(config, device)
        starting: list[Hook] = [LinearProbe()] * config.starts_from_a_probe
        if config.args.parents or isinstance(parts.algorithm, Derived):
            starting = [derive.Deriving(derive.load_parents(parts))]
        if choice is None:
            log.info(_introduction(parts))
            resumed = earlier if (folder / run_folder.RESUME_STATE).exists() else None
            choice = _handed_over(folder, device) or chooser.choose(parts, resumed)
        if device.type == "cuda" and cuda_graphs.capture_has_failed:
            handed = msgspec.json.encode([devices.describe(device), choice])
            files.write_text(folder / run_folder.NEXT_PATH, handed.decode())
            raise NeedsNewProcess
        log.info(str(choice))
        parts.open()
        (folder / run_folder.NEXT_PATH).unlink(missing_ok=True)
        try:
            return _train_on(parts, choice, folder, starting)
        except Exception as error:
            cause = (
                str(error) if isinstance(error, PathFailed) else f"memory ran out on the path before ({choice.path})"
            )
            choice = Choice(
                configs.after(error, choice.path, parts.data.uses_device_memory) or parts.give_up(error), cause
            )
        del parts
        stores.release_resident()
        devices.release_cached_memory()


def _handed_over(folder: Path, device: torch.device) -> Choice | None:
    """The path that an earlier process chose for this one."""
    try:
        name, choice = msgspec.json.decode((folder / run_folder.NEXT_PATH).read_bytes(), type=tuple[str, Choice])
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return choice if name == devices.describe(device) else None


def _train_on(parts: setup.RunContext, choice: Choice, folder: Path, starting: list[Hook]) -> Trainer:
    devices.reset_peak_memory(parts.data.device)
    parts.take(choice.path, choice.reason)
    # Users' hooks come first, so that the checkpoint holds what they have just done.
    added = [*HOOKS.values(), *(LOGGERS[name] for name in dict.fromkeys(parts.header.args.log_to))]
    trainer = Trainer(parts, folder, [*starting, *(hook() for hook in added), Checkpoints(), Records(), Progress()])
    if saved := resume.saved_state(folder, parts.header, parts.frozen_digest):
        trainer.load_state_dict(saved)
    del saved
    trainer.train()
    return trainer


def _result(folder: Path, header: RunHeader, records: list[Record]) -> TrainResult:
    selected, validation = selection.select_record(header, records, metrics.get_metric(header.args.metric))
    scores = {
        header.info.domains[env] if header.info else str(env): {
            name: selected.get(score_key(env, IN, name)) for name in metrics.METRICS
        }
        for env in header.args.test_envs
    }
    return TrainResult(folder, selected["step"], header.args.metric, validation, scores)


def _introduction(parts: setup.RunContext) -> str:
    args, hparams, info = parts.header.args, parts.header.hparams, parts.info
    roles = ["target" if env in args.test_envs else "source" for env in range(len(info.domains))]
    domains = zip(info.domains, roles, info.counts, strict=True)
    split = f"{hparams['split']} split" + " by group" * bool(info.grouped)
    if info.stand_in_domains:
        split += f" (seeded for {examples(info.stand_in_domains)})"
    elif info.stand_in_holdout:
        split = f"a seeded split with {info.stand_in_holdout:.0%} for validation, in place of the official one"
    return "\n".join(
        [
            f"{args.algorithm} on {info.title}, {split}, {info.steps:,} steps",
            f"Backbone: {info.backbone}; on {info.device}; domainbed_ext {__version__}, torch {torch.__version__}",
            "Domains: " + ", ".join(f"{name} ({role}, {count:,})" for name, role, count in domains),
            *([f"Starts from the model of {args.init_from}."] if args.init_from else []),
            *([f"Trained: {how}."] if (how := parts.header.trained_part) else []),
            f"Classes: {examples(parts.dataset.class_names, _CLASSES_SHOWN)}",
            "Hyperparameters: " + ", ".join(f"{name}={value}" for name, value in sorted(hparams.items())),
        ]
    )


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    try:
        # `sweep status` takes the lock for an instant to see whether it is held.
        held = FileLock(folder / run_folder.LOCK).acquire(timeout=3)
    except Timeout:
        raise UserError(f"Another process is training in {folder}.") from None
    with held:
        yield


@contextmanager
def _logged(folder: Path) -> Iterator[None]:
    """Copies the messages to the run's logs, and leaves the reason for a bad end in `diverged` or `failed`."""
    with log.copied_to(folder / run_folder.OUTPUT, folder / run_folder.ERRORS) as err:
        try:
            yield
        except Diverged as cause:
            files.write_text(folder / run_folder.DIVERGED, f"{cause}\n")
            saved_files.remove_resume_state(folder)
            raise
        except Exception as error:
            expected = isinstance(error, UserError)
            reason = str(error) if expected else f"{type(error).__name__}: {error}"
            with suppress(OSError):  # the disk may be full
                files.write_text(folder / run_folder.FAILED, f"{reason}\n")
                err.write(f"{reason}\n" if expected else traceback.format_exc())
            raise
