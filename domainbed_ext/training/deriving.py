"""Makes a derived run's model from its parents' selected models. Every choice rests on the source domains."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext.algorithms import Algorithm, addons, bookkeeping
from domainbed_ext.algorithms.derived import T3A, Derived, Ensemble, Member, Soup, prototypes
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.networks import frozen
from domainbed_ext.progress import progress
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import formats, metrics, run, selection, states
from domainbed_ext.runs.lineage import Lineage
from domainbed_ext.runs.metrics import Predictions
from domainbed_ext.runs.records import OUT, Record, score_key
from domainbed_ext.runs.run import Run
from domainbed_ext.training import checkpoints, evaluation, feature_cache
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.trainer import Hook, Trainer

_STATISTICS_BATCHES = 100
# The paper's choices for the supports of each class. None keeps all.
_SUPPORTS = (1, 5, 20, 50, 100, None)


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
    spent = sum(_steps_spent(parent) for parent, _, _ in found.values() if parent and parent.records)
    models = sum(_models(parent) for parent in (parents[:1] if isinstance(algorithm, T3A) else parents))
    parts.info.lineage = Lineage({parent.folder.name: parent.digest for parent in parents}, spent, models)
    parts.info.cached_prefix = feature_cache.is_cached(algorithm, parts.dataset, parts.header.hparams)
    return parents


def _steps_spent(parent: Run) -> int:
    return lineage.parent_steps if (lineage := parent.header.lineage) else parent.records[-1]["step"] + 1


def _models(parent: Run) -> int:
    return lineage.models if (lineage := parent.header.lineage) else 1


def _selected_model(algorithm: Derived, parent: Run) -> tuple[Member, Algorithm]:
    """With the weights that predict as its only ones."""
    if not (file := parent.folder / run_folder.SELECTED_MODEL).exists():
        raise UserError(f"{parent.folder} has no {file.name}. Delete its folder, and launch with --keep_models best.")
    saved = checkpoints.load(file, formats.MODEL)
    member = Member(saved["args"]["algorithm"], saved["model_hparams"], saved["model_num_domains"])
    built = algorithm.build(member, saved["model_dict"])
    if built.averages_weights:
        bookkeeping.adopt_average(built)
        member = member._replace(hparams=member.hparams | {"averaging": "none", "ema_rate": 0.0})
    return member, built


class Deriving(Hook):
    TRANSIENT = ("_parents",)

    def __init__(self, parents: Sequence[Run]) -> None:
        self._parents = parents

    def on_start(self, trainer: Trainer) -> None:
        if not trainer.records and isinstance(trainer.algorithm, Soup):
            _make_soup(trainer.parts, trainer.algorithm, self._parents)
        elif not trainer.records and isinstance(trainer.algorithm, T3A):
            _adapt(trainer.parts, trainer.algorithm)


@torch.no_grad()
def _make_soup(parts: RunContext, soup: Soup, parents: Sequence[Run]) -> None:
    """A greedy one takes a parent, from the best down, only if that does not lower its source validation score."""
    (member,), greedy = soup.members, soup.hparams["greedy"]
    own = {key: tensor for key, tensor in frozen.changing_state(member).items() if _is_averaged(tensor)}

    def become(total: dict[str, Tensor], count: int) -> None:
        for key, tensor in own.items():
            tensor.copy_(total[key] / count)
        _estimate_statistics(parts, member)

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


def _estimate_statistics(parts: RunContext, member: Algorithm) -> None:
    """The mean of live batch-norm statistics is not the statistics of the mean of the weights."""
    live = [m for m in member.train().modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training]
    if not live:
        return
    member.eval()
    for norm in live:
        norm.train().reset_running_stats()
        norm.momentum = None
    for batch in parts.data.training_batches(parts.sources, parts.header.args.seed, range(_STATISTICS_BATCHES)):
        member.predict(parts.data.prepare(batch.inputs, batch.draws))


def _source_merit(parts: RunContext) -> float:
    work = [item for item in evaluation.passes(parts) if item.split == OUT and item.env in parts.sources]
    return _merit(parts, evaluation.score(parts, work, 0))


def _merit(parts: RunContext, source_scores: Record) -> float:
    metric = metrics.get_metric(parts.header.args.metric)
    record = {score_key(env, OUT): None for env in range(len(parts.data.splits))} | source_scores
    return metric.merit(selection.validation_scores(parts.header, [record], metric.name)[0])


@torch.no_grad()
def _adapt(parts: RunContext, adapted: T3A) -> None:
    """The number of supports is that which does best when each source's validation images stand for a target."""
    member = adapted.members[0].eval()
    trained = member.members[0] if isinstance(member, Soup) else member
    # VAUE and CMCL have several heads, which all score the same classes from the same features.
    if not (heads := addons.linear_heads(trained)):
        raise UserError(f"T3A needs a linear head, and {type(trained).__name__} has none here.")
    weight = torch.stack([head.weight for head in heads]).mean(0).cpu().double()
    bias = torch.stack([h.weight.new_zeros(len(weight)) if h.bias is None else h.bias for h in heads]).mean(0)
    head = weight, bias.cpu().double()
    records: dict[int | None, Record] = {supports: {} for supports in _SUPPORTS}
    for env in (env for env in parts.sources if len(parts.data.splits[env].out)):
        features, scores, labels = _seen(parts, member, {env: parts.data.splits[env].out})
        for supports, record in records.items():
            probabilities = (features @ prototypes(*head, features, scores, supports).T).softmax(1)
            values = metrics.score(Predictions(labels.numpy(), probabilities.numpy()))
            record |= {score_key(env, OUT, name): value for name, value in values.items()}
    supports = max(records, key=lambda supports: _merit(parts, records[supports]))
    targets = {env: parts.data.splits[env].inner for env in parts.header.args.test_envs}
    features, scores, _ = _seen(parts, member, targets)
    adapted.prototypes = prototypes(*head, features, scores, supports).to(heads[0].weight)
    assert parts.info.lineage is not None
    parts.info.lineage.choice = counted(supports, "support") if supports else "all supports"


def _seen(parts: RunContext, member: Algorithm, positions: dict[int, np.ndarray]) -> tuple[Tensor, Tensor, Tensor]:
    """The features, scores and labels of these images, in an order that is seeded, and not that of their classes."""
    random, size = np.random.default_rng(parts.header.args.trial_seed), evaluation.batch_size(parts)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for env, own in positions.items():
            yield from parts.data.evaluation_batches(env, random.permutation(own), size)

    with progress("Adapting", " images", total=sum(map(len, positions.values()))) as bar:
        both, labels = evaluation.gather(
            lambda x: torch.cat([member.extract_features(x), member.predict(x)], 1), batches(), bar
        )
    return both[:, : -parts.dataset.num_classes], both[:, -parts.dataset.num_classes :], labels
