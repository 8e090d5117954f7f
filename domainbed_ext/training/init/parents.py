"""Reads the runs that a derived run is made from, and checks that their model files are their own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from domainbed_ext.errors import UserError, examples
from domainbed_ext.runs import metrics, selection
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.run import Run, load
from domainbed_ext.runs.storage import run_folder, states
from domainbed_ext.runs.storage.model_file import model_path
from domainbed_ext.training.checkpoint import torch_files


def read_parents(sweep_dir: Path, names: Sequence[str]) -> list[Run]:
    """Returns the runs in these folders of a sweep, or raises if one of them may still change."""
    parents, unfinished = [], []
    for name in dict.fromkeys(names):
        parent, state, _ = load(sweep_dir / name)
        if state not in states.SETTLED:
            unfinished.append(f"{name} ({state})")
        elif parent is not None:
            parents.append(parent)
    if unfinished:
        raise UserError(
            f"This run is made from runs that are not finished: {examples(unfinished)}. Launch the sweep again."
        )
    return parents


def selected_step(run: Run, metric: str) -> int:
    """Returns the step that source validation selects by a metric."""
    return selection.select_record(run.header, run.records, metrics.get_metric(metric))[0]["step"]


def load_selected_model(run: Run, step: int) -> dict[str, Any]:
    """Returns the content of a run's model file, and raises unless it is that run's model of this step."""
    kept_metric = run.header.metric
    kept_step = selected_step(run, kept_metric)
    if step != kept_step:
        raise UserError(
            f"This needs the model of step {step:,} of {run.folder}, which has kept that of step {kept_step:,}, "
            f"because it selected by {kept_metric}. Give --metric {kept_metric}."
        )
    file = model_path(run.folder)
    saved = torch_files.load_model(file)
    header = RunHeader.of_model(saved)
    differences = header.identity.differences(run.header.identity)
    if header.lineage != run.header.lineage:
        differences.append("it is made from other runs")
    if saved["step"] != step:
        differences.append(f"step is {saved['step']:,}, not {step:,}")
    if differences:
        raise UserError(
            f"{file} is not the model that this run selected: {examples(differences)}. Put its own "
            f"{run_folder.SELECTED_MODEL} back, or move the folder out of the sweep and launch again."
        )
    return saved
