"""Makes a derived run's model from its parents' selected models. Every choice rests on the source domains."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import bookkeeping
from domainbed_ext.algorithms.derived import T3A, Derived, Ensemble, Member, Soup
from domainbed_ext.errors import UserError, examples
from domainbed_ext.networks import frozen
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import metrics, run, selection, states, versions
from domainbed_ext.runs.lineage import Lineage
from domainbed_ext.runs.records import OUT, Record
from domainbed_ext.runs.run import Run
from domainbed_ext.training import batch_norm, evaluator, saved_files
from domainbed_ext.training.init import adapt
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.speed import devices, feature_cache
from domainbed_ext.training.trainer import Hook, Trainer
from domainbed_ext.utils.progress import progress

_STATISTICS_BATCHES = 100


def load_parents(parts: RunContext) -> list[Run]:
    """Gives the algorithm its members. Returns the finished parents, the best on the sources first."""
    algorithm, args = parts.algorithm, parts.header.args
    if not (isinstance(algorithm, Derived) and args.parents):
        raise UserError("--parents and derived algorithms go together. Write such a row in a recipe: docs/sweeps.md.")
    found = {name: run.load(Path(args.output_dir).parent / name) for name in args.parents}
    if waiting := [f"{name} ({state})" for name, (_, state, _) in found.items() if state not in states.SETTLED]:
        raise UserError(f"It is made from runs that are not finished: {examples(waiting)}. Launch the sweep again.")
    parents = [parent for parent, _, _ in found.values() if parent and parent.finished]
    if not parents:
        raise UserError("It is made from runs that have all diverged.")
    metric = metrics.get_metric(args.metric)
    parents.sort(key=lambda parent: -metric.merit(selection.select_record(parent.header, parent.records, metric)[1]))
    for parent in parents if isinstance(algorithm, Ensemble) else parents[:1]:
        algorithm.add(*_selected_model(algorithm, parent))
    _take_precision_of(parents[0], parts)
    spent = sum(_steps_spent(parent) for parent, _, _ in found.values() if parent and parent.records)
    models = sum(_models(parent) for parent in (parents[:1] if isinstance(algorithm, T3A) else parents))
    parts.info.lineage = Lineage({parent.folder.name: parent.digest for parent in parents}, spent, models)
    parts.info.cached_prefix = feature_cache.is_cached(algorithm, parts.dataset, parts.header.hparams)
    return parents


def _take_precision_of(parent: Run, parts: RunContext) -> None:
    """Has the derived run compute as its parent did, where the device can, so that their scores compare."""
    assert parent.header.info is not None
    precision = parent.header.info.precision.split()[-1]  # a run that has moved records "bf16, then fp32"
    if parts.header.hparams["precision"] == "auto" and precision in devices.native_precisions(parts.data.device):
        parts.header.hparams["precision"] = precision


def _steps_spent(parent: Run) -> int:
    return lineage.parent_steps if (lineage := parent.header.lineage) else parent.records[-1]["step"] + 1


def _models(parent: Run) -> int:
    return lineage.models if (lineage := parent.header.lineage) else 1


def _selected_model(algorithm: Derived, parent: Run) -> tuple[Member, Algorithm]:
    """With the weights that predict as its only ones."""
    if not (file := parent.folder / run_folder.SELECTED_MODEL).exists():
        raise UserError(f"{parent.folder} has no {file.name}. Delete its folder, and launch with --keep_models best.")
    saved = saved_files.load(file, versions.MODEL)
    member = Member(saved["args"]["algorithm"], saved["model_hparams"], saved["model_num_domains"])
    built = algorithm.build(member, saved["model_dict"])
    if built.averages_weights:
        bookkeeping.adopt_average(built)
        member = member._replace(hparams=member.hparams | {"averaging": "none", "ema_rate": 0.0})
    return member, built


class Deriving(Hook):
    TRANSIENT = ("_parents", "_scores_while_adapting")

    def __init__(self, parents: Sequence[Run]) -> None:
        self._parents = parents
        self._scores_while_adapting: Record = {}

    def on_start(self, trainer: Trainer) -> None:
        if not trainer.records and isinstance(trainer.algorithm, Soup):
            _make_soup(trainer.parts, trainer.algorithm, self._parents)
        elif not trainer.records and isinstance(trainer.algorithm, T3A):
            self._scores_while_adapting = adapt.adapt(trainer.parts, trainer.algorithm)

    def on_record(self, trainer: Trainer, record: Record) -> None:
        # The finished prototypes have seen images that came after the one being classified.
        record.update(self._scores_while_adapting)


@torch.no_grad()
def _make_soup(parts: RunContext, soup: Soup, parents: Sequence[Run]) -> None:
    """A greedy one takes a parent, from the best down, only if that does not lower its source validation score."""
    (member,), greedy = soup.members, soup.hparams["greedy"]
    own = {key: tensor for key, tensor in frozen.changing_state(member).items() if _is_averaged(tensor)}

    def become(total: dict[str, Tensor], count: int) -> None:
        for key, tensor in own.items():
            tensor.copy_(total[key] / count)
        batch_norm.estimate_statistics(parts, member, _STATISTICS_BATCHES)

    total, count = {key: tensor.to("cpu", torch.float64, copy=True) for key, tensor in own.items()}, 1
    become(total, count)
    best = _source_merit(parts) if greedy else 0
    for parent in progress("Averaging", " models", parents[1:]):
        weights = _selected_model(soup, parent)[1].state_dict()
        if any(key not in weights or weights[key].shape != tensor.shape for key, tensor in own.items()):
            raise UserError(f"{parent.folder} has another network than {parents[0].folder}, so they make no soup.")
        larger = {key: total[key] + weights[key] for key in own}
        if greedy:
            become(larger, count + 1)
            if (merit := _source_merit(parts)) < best:
                continue
            best = merit
        total, count = larger, count + 1
    become(total, count)
    assert parts.info.lineage is not None
    parts.info.lineage.models = count


def _is_averaged(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _source_merit(parts: RunContext) -> float:
    work = [item for item in evaluator.passes(parts) if item.split == OUT and item.env in parts.sources]
    return selection.source_merit(parts.header, evaluator.score(parts, work, 0))
