"""Makes a derived run's model from its parents' selected models. Every choice rests on the source domains."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import averages
from domainbed_ext.algorithms.derived import T3A, Derived, Ensemble, MemberSpec, Soup, class_columns
from domainbed_ext.errors import UserError
from domainbed_ext.networks import frozen
from domainbed_ext.runs import metrics, selection
from domainbed_ext.runs.lineage import Lineage
from domainbed_ext.runs.records import Record
from domainbed_ext.runs.run import Run
from domainbed_ext.training import batch_norm, evaluator
from domainbed_ext.training.checkpoint import read_attributes
from domainbed_ext.training.init import adapt
from domainbed_ext.training.init.parents import load_selected_model, read_parents, selected_step
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.trainer import Hook, Trainer
from domainbed_ext.utils.progress import progress

_BATCH_NORM_BATCHES = 100


def load_parents(run: RunContext) -> list[Run]:
    """Gives the algorithm its members, and returns the finished parents, the best on the sources first."""
    algorithm, args = run.algorithm, run.header.args
    if not (isinstance(algorithm, Derived) and args.parents):
        raise UserError("--parents and derived algorithms go together. Write such a row in a recipe: docs/sweeps.md.")
    all_parents = read_parents(Path(args.output_dir).parent, args.parents)
    parents = [parent for parent in all_parents if parent.finished]
    if not parents:
        raise UserError("This run is made from runs that have all diverged.")
    metric = metrics.get_metric(run.header.metric)
    parents.sort(key=lambda parent: -metric.merit(selection.select_record(parent.header, parent.records, metric)[1]))

    # A soup starts from the best parent, and T3A adapts only that one.
    members = parents if isinstance(algorithm, Ensemble) else parents[:1]
    for parent in members:
        algorithm.add(*_load_member(run, algorithm, parent))

    lineage = Lineage(
        parents={parent.folder.name: parent.digest for parent in parents},
        parent_steps=sum(_count_steps(parent) for parent in all_parents if parent.records),
        models=sum(map(_count_models, members if isinstance(algorithm, T3A) else parents)),
    )
    run.derive_from(lineage, parents[0].header.info.speed["precision"])
    return parents


def _count_steps(parent: Run) -> int:
    """Returns the training steps that went into a parent, which may itself be derived."""
    lineage = parent.header.lineage
    return lineage.parent_steps if lineage else parent.records[-1]["step"] + 1


def _count_models(parent: Run) -> int:
    """Returns the number of trained models that went into a parent, which may itself be derived."""
    lineage = parent.header.lineage
    return lineage.models if lineage else 1


def _load_member(run: RunContext, algorithm: Derived, parent: Run) -> tuple[MemberSpec, Algorithm]:
    """Builds a parent's selected model. If it averages its weights, the average becomes its only weights."""
    saved = load_selected_model(parent, selected_step(parent, run.header.metric))
    trained = saved["seen_images"].get("trained")
    if trained is not None and not np.isin(trained, run.seen_images.get("trained", [])).all():
        raise UserError(
            f"{parent.folder} has another split, and trained on images that this run would validate or test on. Give "
            "the parents one target, one trial and the same settings of the dataset."
        )
    columns = class_columns(saved["class_names"], algorithm.class_names, f"{parent.folder} and this run")
    if columns is not None and not isinstance(algorithm, Ensemble):
        raise UserError(f'{parent.folder} has its classes in another order. Give this run the same "class_order".')
    spec = MemberSpec(saved["args"]["algorithm"], saved["model_hparams"], saved["model_num_domains"], columns)
    member = algorithm.build(spec, saved["model_dict"])
    read_attributes.restore(member, saved["attributes"])
    if member.averages_weights:
        averages.adopt_average(member)
        spec = spec._replace(hparams=spec.hparams | {"averaging": "none", "ema_rate": 0.0})
    return spec, member


class Deriving(Hook):
    """Makes a soup, or adapts T3A, before the derived run is scored. An ensemble needs neither."""

    TRANSIENT = ("_parents", "_metrics_while_adapting")

    def __init__(self, parents: Sequence[Run]) -> None:
        self._parents = parents
        self._metrics_while_adapting: Record = {}

    def on_start(self, trainer: Trainer) -> None:
        is_resumed = bool(trainer.records)
        if is_resumed:
            return
        run, algorithm = trainer.context, trainer.algorithm
        if isinstance(algorithm, Soup):
            run.update_lineage(models=_make_soup(run, algorithm, self._parents))
        elif isinstance(algorithm, T3A):
            self._metrics_while_adapting, choice = adapt.adapt(run, algorithm)
            run.update_lineage(choice=choice)

    def on_record(self, trainer: Trainer, record: Record) -> None:
        # These replace the metrics of the final prototypes, which have seen images from later in the stream.
        record.update(self._metrics_while_adapting)


@torch.no_grad()
def _make_soup(run: RunContext, soup: Soup, parents: Sequence[Run]) -> int:
    """Sets the soup's weights to the mean of its parents', and returns the number of parents in it.

    A greedy soup tries the parents from the best down, and keeps each that does not lower its source validation score.
    """
    (member,) = soup.members
    is_greedy = soup.hparams["greedy"]
    weights = {}
    for key, value in frozen.changing_state(member).items():
        if isinstance(value, Tensor) and value.is_floating_point():
            weights[key] = value

    def load_mean(sums: dict[str, Tensor], count: int) -> None:
        for key, weight in weights.items():
            weight.copy_(sums[key] / count)
        batch_norm.estimate_statistics(run, member, _BATCH_NORM_BATCHES)

    sums = {key: weight.to("cpu", torch.float64, copy=True) for key, weight in weights.items()}
    count = 1
    load_mean(sums, count)
    best_merit = _source_merit(run) if is_greedy else 0
    for parent in progress("Averaging", " models", parents[1:]):
        _, candidate = _load_member(run, soup, parent)
        added = candidate.state_dict()
        if any(key not in added or added[key].shape != weight.shape for key, weight in weights.items()):
            raise UserError(f"{parent.folder} has another network than {parents[0].folder}, so they make no soup.")
        new_sums = {key: sums[key] + added[key] for key in weights}
        if is_greedy:
            load_mean(new_sums, count + 1)
            merit = _source_merit(run)
            if merit < best_merit:
                continue
            best_merit = merit
        sums, count = new_sums, count + 1
    load_mean(sums, count)
    return count


def _source_merit(run: RunContext) -> float:
    """Returns the model's source validation score, signed so that more is better."""
    validation = [one_pass for one_pass in evaluator.passes(run) if evaluator.is_source_validation(run, one_pass)]
    return selection.source_merit(run.header, evaluator.score(run, validation, 0))
