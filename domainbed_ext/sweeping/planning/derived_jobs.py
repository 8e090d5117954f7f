"""Plans a recipe's derived row. It has a job for each target and trial of its parents, whose split it shares."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import msgspec

from domainbed_ext import hparam, hparams_registry
from domainbed_ext.datasets.images import reading
from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats.migrate import ADDED_HPARAMS
from domainbed_ext.sweeping import jobs
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning.recipes import RecipeRow
from domainbed_ext.sweeping.planning.request import Search
from domainbed_ext.sweeping.planning.row_search import RowSearch

# The members of an ensemble all get the same batch, and none may have trained on an image that it is scored on.
_SHARED_BY_PARENTS = (
    "backbone", "weights", "image_size", "pixel_mean", "pixel_std", *reading.NAMES,
    "find_copies", "split_dir", "split_column", "split_values",
    "domain_column", "group_column", "groups_within_domains", "stratify_groups",
)  # fmt: skip
# These decide which weights a model has.
_SHARED_IN_A_SOUP = ("nonlinear_classifier", "train_last_blocks", "lora_rank")


def row_search(row: RecipeRow, parents: Mapping[str, RowSearch], search: Search) -> RowSearch:
    """Returns the one setting of the row's jobs. `parents` has the searches of its parent rows, by label."""
    _check_parents(row, parents, search)
    first = next(iter(parents.values())).config
    space = hparams_registry.space(row.algorithm, first.args.dataset, first.overrides)
    overrides = {name: value for name, value in first.overrides.items() if name in space and name != "greedy"}
    names = " and ".join(parent.config.args.algorithm for parent in parents.values())
    overrides["derived_from"] = f"{names} {_digest(parents.values(), search)}"
    overrides["parent_runs"] = sum(map(len, parents.values()))
    if row.greedy:
        overrides["greedy"] = True
    hparams = hparam.format_overrides(overrides)
    return RowSearch(replace(first.args, algorithm=row.algorithm, hparams=hparams, steps=None, checkpoint_freq=None))


def _check_parents(row: RecipeRow, parents: Mapping[str, RowSearch], search: Search) -> None:
    first = next(iter(parents.values())).config
    if first.args.models_kept == "none":
        raise UserError("It is made from other runs' models, so they must be kept. Use --keep_models best.")
    for label, parent in parents.items():
        for config in parent.examples:
            if row.soup_of and not (config.starts_from_a_probe or config.hparams.get("head_init") == "text"):
                raise UserError(
                    f"It averages weights, which needs runs with a shared start. Give {label} the hyperparameter "
                    'head_init = "linear_probe".'
                )
            if row.adapted_from and (config.hparams["nonlinear_classifier"] or search.test_envs == []):
                raise UserError('It needs a held-out domain, and a linear head: "nonlinear_classifier": false.')
            for name in _SHARED_BY_PARENTS + (_SHARED_IN_A_SOUP if row.soup_of else ()):
                if config.hparams.get(name) != first.hparams.get(name):
                    raise UserError(f"It needs runs with the same {name}, and {label} has another.")


def _digest(parents: Iterable[RowSearch], search: Search) -> str:
    """Returns a digest of the parents' settings and searches. Stored runs are known by it, so it must not change."""
    described = []
    for parent in parents:
        config, left_out = parent.config, (*ADDED_HPARAMS, "metric")
        values = {name: value for name, value in config.setting.values.items() if name not in left_out}
        setting = msgspec.structs.replace(config.setting, values=values)
        seeds = search.samples if "derived_from" in config.hparams else parent.seeds
        ranges = config.search_digest if seeds.stop > 1 else False
        described.append((setting.canonical_text, ranges, sorted(parent.grid.items()) or seeds))
    return hashlib.sha256(repr(described).encode()).hexdigest()[:6]


def make_jobs(shared_args: TrainArgs, planned: Sequence[Job], parent_rows: Sequence[Sequence[int]]) -> Iterator[Job]:
    """Yields a job for each target and trial that every parent row has.

    `parent_rows` holds, for each parent row, the positions of its jobs in `planned`.
    """
    by_cell: dict[tuple[int, tuple[int, ...]], list[list[int]]] = defaultdict(lambda: [[] for _ in parent_rows])
    for row_number, positions in enumerate(parent_rows):
        for position in positions:
            args = planned[position].args
            by_cell[args.trial_seed, tuple(args.test_envs)][row_number].append(position)
    for (trial, test_envs), positions_by_row in by_cell.items():
        if not all(positions_by_row):
            continue
        parents = [position for positions in positions_by_row for position in positions]
        title = planned[parents[0]].title
        job = jobs.make_job(shared_args, title, steps=1, trial=trial, test_envs=list(test_envs))
        job.parents = parents
        yield job
