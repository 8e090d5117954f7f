"""A run from start to end: who may use its folder, what is logged, and how it ended."""

import gc
import io
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import torch
from filelock import FileLock, Timeout

from domainbed_ext import __version__, datasets, files, run_folder
from domainbed_ext.errors import EXIT_DIVERGED, UserError, warn
from domainbed_ext.hparam import Hparams
from domainbed_ext.pipeline import stores
from domainbed_ext.reporting import validation
from domainbed_ext.run_folder import Record, RunHeader
from domainbed_ext.training import checkpoints, choosing, devices, paths, setup
from domainbed_ext.training.arguments import TrainArgs
from domainbed_ext.training.choosing import Choice
from domainbed_ext.training.loop import Diverged, run_loop
from domainbed_ext.training.paths import PathFailed


def train(args: TrainArgs) -> int:
    """Runs, resumes or, if it is finished, only reports the run. Returns the exit code."""
    hparams, steps = setup.resolve(args)
    folder, device = Path(args.output_dir), devices.choose(args.device)
    datasets.get_dataset_class(args.dataset).check_output_dir(args.data_dir, folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _exclusive(folder):
        _check_same_run(folder, args, steps)
        if (folder / run_folder.DONE).exists():
            checkpoints.remove_resume_state(folder)
            print(f"The run in {folder} is already done.\n{summary(*run_folder.read_records(folder))}")
            return 0
        half_written = folder.glob(f".*{files.PARTIAL_SUFFIX}")
        for leftover in (folder / run_folder.FAILED, folder / run_folder.DIVERGED, *half_written):
            leftover.unlink(missing_ok=True)
        with _logged(folder):
            try:
                header, records = _train_on_a_path_that_works(args, hparams, steps, device, folder)
            except Diverged as cause:
                files.write_text(folder / run_folder.DIVERGED, f"{cause}\n")
                checkpoints.remove_resume_state(folder)
                print(f"The run diverged: {cause}. Try a lower learning rate.", file=sys.stderr)
                return EXIT_DIVERGED
            print(summary(header, records), flush=True)
        files.write_text(folder / run_folder.DONE, "done")
        checkpoints.remove_resume_state(folder)
    return 0


def _train_on_a_path_that_works(
    args: TrainArgs, hparams: Hparams, steps: int, device: torch.device, folder: Path
) -> tuple[RunHeader, list[Record]]:
    """After a path fails, the run is built anew and goes on from its last checkpoint, so nothing is left of that."""
    choice = None
    while True:
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        run = setup.open_run(args, hparams, steps, device)
        if choice is None:
            print(_introduction(run.header), flush=True)
            resumes = (folder / run_folder.RESUME_STATE).exists()
            choice = choosing.choose(run, run_folder.read_header(folder) if resumes else None)
        print(choice, flush=True)
        try:
            run.take(choice.path, choice.reason)
            return run.header, run_loop(run, folder)
        except PathFailed as error:
            warn(f"{error}; the run goes on without.")
            choice = Choice(replace(choice.path, **{error.switch: False}), str(error))  # type: ignore[arg-type]
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            path = paths.leaner(choice.path, run.data.uses_device_memory)
            if path is None:
                raise UserError(_out_of_memory_advice(run)) from None
            choice = Choice(path, f"memory ran out on the path before ({choice.path})")
        del run
        stores.release_resident()
        gc.collect()
        torch.cuda.empty_cache()


def _out_of_memory_advice(run: setup.Run) -> str:
    hparams, side = run.header.hparams, run.dataset.input_shape[-1]
    return (
        f"The {run.header.info['device']} has too little memory for {len(run.sources)} x {hparams['batch_size']:,} "
        f"images of {side} px on {hparams['backbone']}, even with streamed data and activation checkpointing. Run "
        'fewer jobs at a time, or lower "batch_size" or "image_size"; those two change the result.'
    )


def summary(header: RunHeader, records: list[Record]) -> str:
    selected, accuracy = validation.select_record(header, records)
    lines = [f"Selected step {selected['step']:,}: source validation accuracy {accuracy:.1%}."]
    for env in header.args.test_envs:
        name = header.info["domains"][env] if header.info else env
        lines.append(f"Target domain {name}: test accuracy {selected[f'env{env}_in_acc']:.1%}.")
    if not header.args.test_envs:
        lines.append("No domain was held out, so there is no test accuracy.")
    return "\n".join(lines)


def _introduction(header: RunHeader) -> str:
    args, info = header.args, header.info
    roles = ["target" if env in args.test_envs else "source" for env in range(len(info["domains"]))]
    domains = zip(info["domains"], roles, info["counts"], strict=True)
    return "\n".join(
        [
            f"{args.algorithm} on {info['title']}, {header.hparams['split']} split, {info['steps']:,} steps",
            f"Backbone: {info['backbone']}; on {info['device']}; "
            f"domainbed_ext {__version__}, torch {torch.__version__}",
            "Domains: " + ", ".join(f"{name} ({role}, {count:,})" for name, role, count in domains),
            "Hyperparameters: " + ", ".join(f"{name}={value}" for name, value in sorted(header.hparams.items())),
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


def _check_same_run(folder: Path, args: TrainArgs, steps: int) -> None:
    earlier = run_folder.read_header(folder)
    if earlier is None:
        return
    setting = args.setting(datasets.get_dataset_class(args.dataset).title(args.data_dir), steps)
    if earlier.args.job_key(earlier.setting) != args.job_key(setting) or earlier.args.seed != args.seed:
        raise UserError(
            f"{folder} holds another run. Choose another --output_dir. That run was: {earlier.args.command()}"
        )
    if not earlier.info and not (folder / run_folder.DONE).exists():
        raise UserError(f"{folder} holds an unfinished run of DomainBed's, which cannot resume. Delete it first.")


class _Tee(io.TextIOBase):
    def __init__(self, stream: TextIO, log: TextIO) -> None:
        self._stream, self._log = stream, log

    def write(self, text: str) -> int:
        # A library's logger may keep this stream after the run has closed its log.
        if not self._log.closed:
            self._log.write(text)
        return self._stream.write(text)

    def flush(self) -> None:
        if not self._log.closed:
            self._log.flush()
        self._stream.flush()


@contextmanager
def _logged(folder: Path) -> Iterator[None]:
    """Copies the output to out.txt and err.txt, and leaves the reason for a failure in `failed`."""
    with (
        (folder / "out.txt").open("a", encoding="utf-8", errors="replace") as out,
        (folder / "err.txt").open("a", encoding="utf-8", errors="replace") as err,
        redirect_stdout(_Tee(sys.stdout, out)),  # type: ignore[type-var]
        redirect_stderr(_Tee(sys.stderr, err)),  # type: ignore[type-var]
    ):
        try:
            yield
        except Exception as error:
            expected = isinstance(error, UserError)
            reason = str(error) if expected else f"{type(error).__name__}: {error}"
            with suppress(OSError):  # the disk may be full
                files.write_text(folder / run_folder.FAILED, f"{reason}\n")
                err.write(f"{reason}\n" if expected else traceback.format_exc())
            raise
