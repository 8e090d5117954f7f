"""The one training loop."""

import math
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from domainbed_ext import files, run_folder
from domainbed_ext.errors import UserError
from domainbed_ext.progress import duration, progress
from domainbed_ext.reporting import validation
from domainbed_ext.run_folder import Record
from domainbed_ext.training import checkpoints, evaluation, state, tuning
from domainbed_ext.training.arguments import TrainArgs
from domainbed_ext.training.setup import Run
from domainbed_ext.training.stepping import Stepper


class Diverged(Exception):
    """A loss or a score is no longer a number."""


def run_loop(run: Run, folder: Path) -> list[Record]:
    """Trains from the folder's last checkpoint, or from the start, and saves the models."""
    args, data, steps = run.header.args, run.data, run.header.steps
    records = _resume(run, folder)
    remaining = range(records[-1]["step"] + 1 if records else 0, steps)
    stepper = Stepper(run.algorithm, data, len(run.sources), run.path)
    batches = data.training_batches(run.sources, args.seed, remaining)
    adapts = args.task == "domain_adaptation"
    started = time.perf_counter() - (records[-1]["elapsed"] if records else 0)
    interval_started, interval_first = time.perf_counter(), remaining.start
    run.algorithm.train()
    with progress("Training", " steps", total=steps, initial=remaining.start) as bar:
        for step, batch in zip(remaining, batches, strict=True):
            stepper(batch, data.unlabeled_batch(args.test_envs, args.seed, step) if adapts else None)
            bar.update()
            if step % run.checkpoint_freq and step != steps - 1:
                continue
            means = stepper.take_means()
            step_time = (time.perf_counter() - interval_started) / (step + 1 - interval_first)
            records.append(_make_record(run, step, means, step_time, started))
            _save_checkpoint(run, folder, records)
            bar.clear()
            print(_progress_line(run, records), flush=True)
            interval_started, interval_first = time.perf_counter(), step + 1
    if args.models_kept == "all":
        checkpoints.save(folder / run_folder.LAST_MODEL, _model_file(run, steps - 1))
    if args.models_kept != "none":
        selected = checkpoints.candidate_path(folder, validation.select_record(run.header, records)[0]["step"])
        with selected.open("rb") as source, files.atomic_file(folder / run_folder.SELECTED_MODEL) as target:
            shutil.copyfileobj(source, target)
    return records


def _make_record(run: Run, step: int, means: dict[str, float], step_time: float, started: float) -> Record:
    _check_finite(means, step)
    evaluation_started = time.perf_counter()
    scores = evaluation.score_splits(run, step)
    # The target's scores must not decide anything, this included.
    _check_finite(
        {f"a score on {run.header.info['domains'][env]}": scores[f"env{env}_out_acc"] for env in run.sources},
        step,
    )
    device = run.data.device
    smallest_domain = min(len(split.inner) for split in run.data.splits)
    return {
        **means,
        **scores,
        "step": step,
        "epoch": step / (smallest_domain / run.header.hparams["batch_size"]),
        "step_time": step_time,
        "eval_time": time.perf_counter() - evaluation_started,
        "elapsed": time.perf_counter() - started,
        "mem_gb": torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else 0.0,
    }


def _check_finite(values: dict[str, Any], step: int) -> None:
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            raise Diverged(f"{name} is {value} by step {step}")


def _save_checkpoint(run: Run, folder: Path, records: list[Record]) -> None:
    """The resume state is the commit point: what comes before it is new files, and what follows is derived."""
    args, step = run.header.args, records[-1]["step"]
    selected_step = validation.select_record(run.header, records)[0]["step"]
    if args.models_kept != "none":
        if selected_step == step:
            checkpoints.save(checkpoints.candidate_path(folder, step), _model_file(run, step))
        if args.save_model_every_checkpoint:
            checkpoints.save(folder / f"model_step{step}.pkl", _model_file(run, step))
    resume_state = {
        "header": _header_fields(run),
        "records": records,
        "algorithm": state.capture_algorithm(run.algorithm),
        "random": state.capture_random_state(run.data.device),
        "loss_scale": scaler.state_dict() if (scaler := tuning.loss_scaler(run.algorithm)) else None,
    }
    checkpoints.save(folder / run_folder.RESUME_STATE, resume_state)
    _write_records(run, folder, records)
    checkpoints.remove_candidates(folder, keep_step=selected_step)


def _resume(run: Run, folder: Path) -> list[Record]:
    path = folder / run_folder.RESUME_STATE
    if not path.exists():
        return []
    saved = checkpoints.load(path)
    before, now = saved["header"], _header_fields(run)
    compared = {
        "run": ["fingerprint", "counts", "backbone", "steps"],
        "args": ["algorithm", "test_envs", "trial_seed", "seed", "holdout_fraction"],
        "hparams": [name for name in now["hparams"] if name not in (*TrainArgs.INCIDENTAL_HPARAMS, "precision")],
    }
    if TrainArgs.from_dict(before["args"]).models_kept == "none" != run.header.args.models_kept:
        raise UserError(f"The run in {folder} has kept no model so far, so it can resume only with --keep_models none.")
    for section, names in compared.items():
        for name in names:
            if name in before[section] and before[section][name] != now[section][name]:
                raise UserError(
                    f"The run in {folder} cannot resume: its {name} was {before[section][name]} and is now "
                    f"{now[section][name]}. Restore that, or delete the folder to start again."
                )
    state.restore_algorithm(run.algorithm, saved["algorithm"], run.data.device)
    state.restore_random_state(saved["random"], run.data.device)
    if (scaler := tuning.loss_scaler(run.algorithm)) and saved.get("loss_scale"):
        scaler.load_state_dict(saved["loss_scale"])
    if run.path.precision not in (earlier := before["run"]["precision"]):
        earlier = f"{earlier}, then {run.path.precision}"
    run.header.info["precision"] = earlier
    _write_records(run, folder, saved["records"])
    print(f"Resuming after step {saved['records'][-1]['step']:,}.", flush=True)
    return saved["records"]


def _header_fields(run: Run) -> dict[str, Any]:
    args = asdict(run.header.args)
    if not args["plugins"]:
        del args["plugins"]
    return {"args": args, "hparams": run.header.hparams, "run": run.header.info}


def _write_records(run: Run, folder: Path, records: list[Record]) -> None:
    header = _header_fields(run)
    run_folder.write_records(folder, [record | header for record in records])


def _model_file(run: Run, step: int) -> dict[str, Any]:
    """DomainBed's keys, and what using the model takes."""
    return {
        "args": _header_fields(run)["args"],
        "model_input_shape": tuple(run.dataset.input_shape),
        "model_num_classes": run.dataset.num_classes,
        "model_num_domains": len(run.sources),
        "model_hparams": run.header.hparams,
        "model_dict": run.algorithm.state_dict(),
        "class_names": run.dataset.class_names,
        "step": step,
        "run": run.header.info,
    }


def _progress_line(run: Run, records: list[Record]) -> str:
    record, steps = records[-1], run.header.steps
    accuracy = validation.validation_accuracy(record, validation.source_weights(run.header, record))
    steps_left = steps - 1 - record["step"]
    left = steps_left * record["step_time"] + math.ceil(steps_left / run.checkpoint_freq) * record["eval_time"]
    loss = f"  loss {record['loss']:.4f}" if "loss" in record else ""
    # The first step includes start-up work, and says little about the rest.
    estimate = f"  {duration(left)} left" if record["step"] and steps_left else ""
    return f"step {record['step']:>{len(str(steps))}}/{steps}{loss}  source validation {accuracy:.1%}{estimate}"
