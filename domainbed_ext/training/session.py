"""Takes a run from start to end: it locks the folder, resumes what is there, trains, and marks how the run ended."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
import torch
from filelock import FileLock, Timeout

from domainbed_ext import plugins
from domainbed_ext.algorithms.derived import Derived
from domainbed_ext.datasets.loader import stores
from domainbed_ext.errors import EXIT_DIVERGED, Damaged, Diverged, NeedsNewProcess, UserError
from domainbed_ext.runs import run
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.storage import run_folder, states
from domainbed_ext.training import introduction, resume, saved_files, setup
from domainbed_ext.training.autotuning import chooser
from domainbed_ext.training.autotuning.chooser import SpeedChoice
from domainbed_ext.training.hooks.builtin import Checkpoints, Progress, Records
from domainbed_ext.training.hooks.loggers import LOGGERS
from domainbed_ext.training.init import derive
from domainbed_ext.training.init.linear_probe import LinearProbe
from domainbed_ext.training.result import TrainResult, result_of
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.speed import cuda_graphs, devices
from domainbed_ext.training.speed.settings import SpeedSettingFailed, fallback_after
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.training.start.run_dataset import LoadedDataset
from domainbed_ext.training.trainer import HOOKS, Hook, Trainer
from domainbed_ext.utils import files, log, processes

# `sweep status` takes a run's lock for an instant to see whether it is held, so a run waits this long for it.
_LOCK_SECONDS = 3


def train(args: TrainArgs) -> TrainResult:
    """Checks the arguments, and then trains or resumes their run. A finished run is only read."""
    return train_checked(RunConfig.checked(args))


def train_checked(config: RunConfig) -> TrainResult:
    """Does what `train` does, for settings that have already been resolved and checked."""
    try:
        return _train_in_this_process(config)
    except NeedsNewProcess:
        if processes.is_worker:
            raise
    return _train_in_a_new_process(config)


def _train_in_this_process(config: RunConfig) -> TrainResult:
    args = config.args
    folder, device = Path(args.output_dir), devices.check(args.device)
    config.dataset_class.check_output_dir(args.data_dir, folder)
    resume.check_holds_no_files_of_the_user(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        earlier, loaded = resume.earlier_header(folder), None
        if earlier:
            # Nothing is written into the folder until it is known to hold this run.
            config = resume.config_as_started(config, earlier)
            loaded = LoadedDataset(config)
            resume.check_same_run(folder, earlier, config, loaded.identity)
            resume.reopen_if_a_model_is_damaged(folder, earlier)
        if (folder / run_folder.DONE).exists():
            return _report_finished(folder, config)
        resume.check_holds_no_other_model(folder, config)
        if earlier:
            resume.restart_if_paused_under_another_metric(folder, earlier, args)

        for mark in (run_folder.FAILED, run_folder.DIVERGED, run_folder.STOPPED, run_folder.PAUSED):
            (folder / mark).unlink(missing_ok=True)
        with _logged(folder):
            trainer = _train_with_fallbacks(config, device, earlier, loaded)
            result = result_of(folder, trainer.header, trainer.records, config.has_default_target)
            if trainer.step < config.steps - 1:
                log.info(f"Paused after step {trainer.step:,}.")
                (folder / run_folder.PAUSED).touch()
                return result
            log.info(str(result))
        files.write_text(folder / run_folder.DONE, "done")
        saved_files.remove_resume_state(folder)
    return result


def _train_with_fallbacks(
    config: RunConfig, device: torch.device, earlier: RunHeader | None, loaded: LoadedDataset | None
) -> Trainer:
    """Trains, and falls back on safer speed settings whenever the present ones fail or run out of memory.

    After a failure the run is built anew and goes on from its last checkpoint, so that nothing is left of the attempt.
    """
    folder, choice = Path(config.args.output_dir), None
    while True:
        context = setup.prepare(config, device, loaded, resumes=earlier is not None)
        loaded = None
        starting_hooks = _starting_hooks(context)
        if choice is None:
            log.info(introduction.introduce(context))
            resumed = earlier if (folder / run_folder.RESUME_STATE).exists() else None
            choice = _read_handed_over(folder, device) or chooser.choose(context, resumed)
        if device.type == "cuda" and cuda_graphs.capture_has_failed:
            _hand_over(folder, device, choice)
            raise NeedsNewProcess
        log.info(str(choice))
        context.open()
        (folder / run_folder.NEXT_SPEED_SETTINGS).unlink(missing_ok=True)
        try:
            return _run_trainer(context, choice, folder, starting_hooks)
        except Exception as error:
            choice = _fallback(context, choice, error)
        del context
        stores.release_resident()
        devices.release_cached_memory()


def _starting_hooks(context: RunContext) -> list[Hook]:
    """Returns the hooks that set the first weights. A derived run's parents are loaded here."""
    if context.config.args.parents or isinstance(context.algorithm, Derived):
        return [derive.Deriving(derive.load_parents(context))]
    if context.config.starts_from_a_probe:
        return [LinearProbe()]
    return []


def _run_trainer(context: RunContext, choice: SpeedChoice, folder: Path, starting_hooks: list[Hook]) -> Trainer:
    devices.reset_peak_memory(context.data.device)
    context.apply_speed(choice.settings, choice.reason)
    # Users' hooks and the loggers come before `Checkpoints`, so that it saves what they have just done.
    user_hooks = [hook_class() for hook_class in HOOKS.values()]
    loggers = [LOGGERS[name]() for name in dict.fromkeys(context.header.args.log_to)]
    trainer = Trainer(context, folder, [*starting_hooks, *user_hooks, *loggers, Checkpoints(), Records(), Progress()])
    resume.restore(trainer)
    trainer.train()
    return trainer


def _fallback(context: RunContext, failed: SpeedChoice, error: Exception) -> SpeedChoice:
    """Returns the speed settings to go on with. Raises if there are none, or if the error is not theirs."""
    speed = fallback_after(error, failed.settings, context.data.uses_device_memory)
    if speed is None:
        context.give_up(error)
    if isinstance(error, SpeedSettingFailed):
        return SpeedChoice(speed, str(error))
    return SpeedChoice(speed, f"memory ran out with the speed settings before ({failed.settings})")


def _hand_over(folder: Path, device: torch.device, choice: SpeedChoice) -> None:
    """Stores the speed settings for the process that will go on with the run."""
    files.write_text(
        folder / run_folder.NEXT_SPEED_SETTINGS, msgspec.json.encode([devices.describe(device), choice]).decode()
    )


def _read_handed_over(folder: Path, device: torch.device) -> SpeedChoice | None:
    """Returns the speed settings that an earlier process stored, if it ran on the same kind of device."""
    try:
        name, choice = msgspec.json.decode(
            (folder / run_folder.NEXT_SPEED_SETTINGS).read_bytes(), type=tuple[str, SpeedChoice]
        )
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return choice if name == devices.describe(device) else None


def _train_in_a_new_process(config: RunConfig) -> TrainResult:
    args = config.args
    folder, names = Path(args.output_dir), (args.algorithm, args.dataset)
    log.info("A CUDA graph's capture has failed in this process, so the run goes on in another.")
    devices.release_cached_memory()
    code = processes.exit_code_in_new_process(
        partial(_train_with_plugins, args, plugins.modules_for(*names), plugins.pack(*names))
    )
    if code == EXIT_DIVERGED:
        raise Diverged(states.reason(folder))
    if code:
        cause = states.reason(folder) or f"exit code {code}"
        raise UserError(
            f"The run's new process failed ({cause}). If the GPU is in exclusive-process mode, end this process and "
            "start the run again: it resumes without CUDA graphs."
        )
    return result_of(folder, *run_folder.read_records(folder), config.has_default_target)


def _train_with_plugins(args: TrainArgs, modules: list[str], definitions: bytes) -> None:
    plugins.load(modules)
    plugins.unpack(definitions)
    train(args)


def _report_finished(folder: Path, config: RunConfig) -> TrainResult:
    finished, _, detail = run.load(folder)
    if finished is None or not finished.finished:
        raise Damaged(f"{folder} is marked as done, but {detail.rstrip('.')}. Choose another --output_dir.")
    if config.args.metric not in (None, finished.header.metric):
        log.warn(f"The run in {folder} selected by {finished.header.metric}. collect_results takes any --metric.")
    saved_files.remove_resume_state(folder)
    result = result_of(folder, finished.header, finished.records, config.has_default_target)
    log.info(f"The run in {folder} is already done.\n{result}")
    changes = resume.changes_by_todays_defaults(config)
    if changes:
        log.warn(
            f"That run has earlier defaults. Now {'; '.join(changes)}. To train it so, choose another --output_dir."
        )
    return result


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds the folder's lock. Raises UserError if another process has it."""
    try:
        lock = FileLock(folder / run_folder.LOCK).acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise UserError(f"Another process is training in {folder}.") from None
    with lock:
        yield


@contextmanager
def _logged(folder: Path) -> Iterator[None]:
    """Copies the messages to the run's logs, and leaves the reason for a bad end in `diverged` or `failed`."""
    with log.copied_to(folder / run_folder.OUTPUT, folder / run_folder.ERRORS) as error_log:
        try:
            yield
        except Diverged as cause:
            files.write_text(folder / run_folder.DIVERGED, f"{cause}\n")
            saved_files.remove_resume_state(folder)
            raise
        except Exception as error:
            is_expected = isinstance(error, UserError)
            reason = str(error) if is_expected else f"{type(error).__name__}: {error}"
            # The disk may be full.
            with suppress(OSError):
                files.write_text(folder / run_folder.FAILED, f"{reason}\n")
                error_log.write(f"{reason}\n" if is_expected else traceback.format_exc())
            raise
