"""Loads a sweep's runs, ours and DomainBed's, and decides which of them count."""

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from domainbed_ext import datasets, run_folder
from domainbed_ext.errors import UserError
from domainbed_ext.reporting import validation
from domainbed_ext.run_folder import DamagedRun, Record, RunHeader
from domainbed_ext.training.arguments import Setting

UNFINISHED, DIVERGED, DAMAGED, REPEATED = "unfinished", "diverged", "damaged", "repeated"
_DOMAINBED_SMALL_IMAGES = ("Debug28", "RotatedMNIST", "ColoredMNIST")


class RowKey(NamedTuple):
    setting: Setting
    backbone: str


@dataclass
class Run:
    """A run with a `problem` is left out of every figure."""

    folder: Path
    header: RunHeader
    records: list[Record]
    problem: str | None = None

    @cached_property
    def row_key(self) -> RowKey:
        return RowKey(self.header.setting, backbone_of(self.header))

    @property
    def protocol(self) -> str:
        # DomainBed's own train always makes its own split.
        return self.header.hparams["split"] if self.header.info else "domainbed"

    @cached_property
    def environments(self) -> tuple[str, ...]:
        if self.header.info:
            return tuple(self.header.info["environments"])
        known = datasets.find_dataset_class(self.header.args.dataset)
        if known and known.ENVIRONMENTS:
            return tuple(known.ENVIRONMENTS)
        return tuple(str(env) for env in range(validation.environment_count(self.records[0])))


class LeftOut(NamedTuple):
    folder: str
    problem: str
    detail: str


def backbone_of(header: RunHeader) -> str:
    """With the state of batch norm, which changes results as much as the weights do."""
    hparams = header.hparams
    name = header.info.get("backbone") or _domainbed_backbone(header)
    # Before DomainBed had the switch, batch norm was frozen.
    live = not hparams.get("freeze_bn", True) and name not in ("convnet", "mnist_cnn", "dinov2")
    return f"{name} with live batch norm" if live else name


def _domainbed_backbone(header: RunHeader) -> str:
    hparams, dataset = header.hparams, header.args.dataset
    if hparams.get("weights"):
        return f"{hparams.get('backbone')} from {Path(hparams['weights']).name}"
    if hparams.get("backbone", "auto") != "auto":
        return hparams["backbone"]
    if dataset in _DOMAINBED_SMALL_IMAGES or dataset == "DigitsDG":
        return "convnet" if dataset == "DigitsDG" else "mnist_cnn"
    if hparams.get("vit"):
        return "dinov2"
    if hparams.get("resnet50_augmix"):  # in DomainBed it wins over resnet18
        return "resnet50.ram_in1k"
    return "resnet18.tv_in1k" if hparams.get("resnet18") else "resnet50.tv_in1k"


def load_runs(sweep_dir: Path) -> tuple[list[Run], list[LeftOut]]:
    """Every run whose header can be read, and all that is left out. A run's own folder is a sweep of one."""
    if not sweep_dir.is_dir():
        raise UserError(f"{sweep_dir} is not a folder.")
    single = (sweep_dir / run_folder.RECORDS).exists()
    folders = [sweep_dir] if single else sorted(Path(entry) for entry in os.scandir(sweep_dir) if entry.is_dir())
    runs, left_out = [], []
    places: dict[tuple[object, ...], Run] = {}
    for folder in folders:
        present = set(os.listdir(folder))
        run, problem, detail = _load(folder, present)
        if run and not problem:
            args = run.header.args
            place = (run.row_key, run.environments, frozenset(args.test_envs), args.hparams_seed, args.trial_seed)
            if (first := places.setdefault(place, run)) is not run:
                problem, detail = REPEATED, f"same setting, trial and draw as {first.folder.name}; vary --trial_seed"
        if run:
            run.problem = problem
            runs.append(run)
        if problem:
            left_out.append(LeftOut(folder.name, problem, detail))
    return runs, left_out


def _load(folder: Path, present: set[str]) -> tuple[Run | None, str | None, str]:
    run = None
    if run_folder.RECORDS in present:
        try:
            run = Run(folder, *run_folder.read_records(folder))
        except DamagedRun as error:
            return _first_record_only(folder), DAMAGED, str(error).replace(f"{folder}{os.sep}", "")
    if run_folder.DONE not in present:
        for note, problem in ((run_folder.DIVERGED, DIVERGED), (run_folder.FAILED, UNFINISHED)):
            if note in present:
                return run, problem, (folder / note).read_text(encoding="utf-8", errors="replace").strip()
        if run is None:
            return None, UNFINISHED if "out.txt" in present else None, "no checkpoint yet"
        return run, UNFINISHED, f"at step {run.records[-1]['step']:,} of {run.header.steps:,}"
    if run is None:
        return None, DAMAGED, f"it has no {run_folder.RECORDS}"
    return run, *_check_finished(run)


def _check_finished(run: Run) -> tuple[str | None, str]:
    header, last = run.header, run.records[-1]["step"]
    length_known = header.info or header.args.steps or datasets.find_dataset_class(header.args.dataset)
    if length_known and last != header.steps - 1:
        return DAMAGED, f"{run_folder.RECORDS} ends at step {last:,} of {header.steps:,}"
    needed = {f"env{env}_out_acc" for env in range(len(run.environments))}
    needed |= {f"env{env}_in_acc" for env in header.args.test_envs}
    for record in run.records:
        if not needed <= record.keys():
            return DAMAGED, f"{run_folder.RECORDS} lacks {min(needed - record.keys())} at step {record['step']:,}"
        # DomainBed marks these as done.
        if not math.isfinite(sum(value for value in record.values() if type(value) is float)):
            return DIVERGED, f"its records are not finite by step {record['step']:,}"
    return None, ""


def _first_record_only(folder: Path) -> Run | None:
    """Enough to show the damaged run's row, and to give the command that fills it."""
    try:
        header = run_folder.read_header(folder)
    except DamagedRun:
        return None
    known = header and (header.info or datasets.find_dataset_class(header.args.dataset))
    return Run(folder, header, [{}]) if header and known else None
