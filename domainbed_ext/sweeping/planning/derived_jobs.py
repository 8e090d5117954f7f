"""The jobs of a recipe's derived row: one for each target and trial of its parents, so that they share a split."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from domainbed_ext import hparam, hparams_registry
from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.settings import ADDED_HPARAMS
from domainbed_ext.sweeping import jobs
from domainbed_ext.sweeping.jobs import Job, Search
from domainbed_ext.sweeping.planning.recipes import RecipeRow
from domainbed_ext.training.config import RunConfig

# The members of an ensemble are given one batch, of one split.
_SHARED = ("backbone", "weights", "image_size", "pixel_mean", "pixel_std", "pixel_range")


def template(row: RecipeRow, parents: Mapping[str, TrainArgs], search: Search) -> TrainArgs:
    """What all its jobs share. `parents` has that of each row that it is made from."""
    configs = {label: RunConfig.of(args) for label, args in parents.items()}
    first = next(iter(configs.values()))
    if first.args.models_kept == "none":
        raise UserError(f"{row.label} is made from other runs' models, so they must be kept. Use --keep_models best.")
    if row.soup_of and not first.starts_from_a_probe:
        raise UserError(
            f"{row.label} averages weights, which needs runs with a shared start. Give {row.soup_of} the "
            'hyperparameter head_init = "linear_probe".'
        )
    if row.adapted_from and (first.hparams["nonlinear_classifier"] or search.test_envs == []):
        raise UserError(f'{row.label} needs a held-out domain, and a linear head: "nonlinear_classifier": false.')
    for label, config in configs.items():
        if differing := [name for name in _SHARED if config.hparams.get(name) != first.hparams.get(name)]:
            raise UserError(f"{row.label} needs rows with the same {differing[0]}, and {label} has another.")
    samples = {label: 1 if "derived_from" in c.hparams else len(search.draws) for label, c in configs.items()}
    described = [(_spelled(c), search.n_hparams > 1 and c.search_digest, search.draws) for c in configs.values()]
    names = " and ".join(config.args.algorithm for config in configs.values())
    own = {
        "derived_from": f"{names} {hashlib.sha256(repr(described).encode()).hexdigest()[:6]}",
        "parent_runs": sum(samples.values()),
    } | ({"greedy": True} if row.greedy else {})
    space = hparams_registry.space(row.algorithm, first.args.dataset, first.overrides)
    inherited = {name: value for name, value in first.overrides.items() if name in space and name != "greedy"}
    hparams = hparam.format_overrides(inherited | own)
    return replace(first.args, algorithm=row.algorithm, hparams=hparams, steps=None, checkpoint_freq=None)


def _spelled(config: RunConfig) -> str:
    """Spells a parent's setting as all releases do, so that a stored derived run is still known by its digest."""
    values = {name: value for name, value in config.setting.values.items() if name not in ADDED_HPARAMS}
    return msgspec.structs.replace(config.setting, values=values).spelled


def make_jobs(shared: TrainArgs, planned: Sequence[Job], parent_rows: Sequence[Sequence[int]]) -> list[Job]:
    """`parent_rows` has the places in `planned` of each parent row's jobs."""
    cells: dict[tuple[int, tuple[int, ...]], list[list[int]]] = defaultdict(lambda: [[] for _ in parent_rows])
    for number, places in enumerate(parent_rows):
        for place in places:
            cells[planned[place].args.trial_seed, tuple(planned[place].args.test_envs)][number].append(place)
    made = []
    for (trial, test_envs), by_row in cells.items():
        if all(by_row):
            first = planned[by_row[0][0]]
            made.append(jobs.make_job(shared, first.title, 1, trial, list(test_envs), draw=0))
            made[-1].parents = [place for places in by_row for place in places]
    return made
