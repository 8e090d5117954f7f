"""A sweep's jobs, with DomainBed's seeds and folder names."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from domainbed_ext.errors import UserError
from domainbed_ext.seeding import seed_hash
from domainbed_ext.training.arguments import Setting, TrainArgs

_ALWAYS_HASHED = (
    "dataset",
    "algorithm",
    "test_envs",
    "holdout_fraction",
    "hparams_seed",
    "data_dir",
    "task",
    "trial_seed",
    "seed",
)
_HASHED_IF_GIVEN = ("steps", "hparams", "checkpoint_freq", "uda_holdout_fraction")


@dataclass
class Job:
    args: TrainArgs
    setting: Setting
    folder: str

    @property
    def description(self) -> str:
        args = self.args
        targets = " ".join(map(str, args.test_envs)) or "none"
        place = f"target {targets}, trial {args.trial_seed}, draw {args.hparams_seed}"
        return f"{args.algorithm} on {self.setting.title}, {place}"


@dataclass(frozen=True)
class Search:
    """The trials, random-search draws and held-out domains that each setting is run with."""

    n_trials: int = 3
    n_hparams_from: int = 0
    n_hparams: int = 20
    single_test_envs: bool = False
    # One fixed choice of held-out domains, in place of each in turn.
    test_envs: Sequence[int | str] | None = None

    def __post_init__(self) -> None:
        if self.n_trials < 1:
            raise UserError(f"n_trials must be at least 1, not {self.n_trials}.")
        if not 0 <= self.n_hparams_from < self.n_hparams:
            raise UserError(
                f"n_hparams ({self.n_hparams}) must exceed n_hparams_from ({self.n_hparams_from}), from 0 up."
            )

    @property
    def draws(self) -> range:
        return range(self.n_hparams_from, self.n_hparams)


def held_out_choices(domains: int, single: bool) -> list[list[int]]:
    """Each domain alone and, for leave-one-domain-out selection, each pair."""
    pairs = [] if single else [list(pair) for pair in itertools.combinations(range(domains), 2)]
    return sorted([[env] for env in range(domains)] + pairs)


def make_jobs(template: TrainArgs, setting: Setting, held_out: Sequence[list[int]], search: Search) -> list[Job]:
    jobs = []
    for trial, test_envs, draw in itertools.product(range(search.n_trials), held_out, search.draws):
        seed = seed_hash(template.dataset, template.algorithm, test_envs, draw, trial)
        args = replace(template, test_envs=test_envs, hparams_seed=draw, trial_seed=trial, seed=seed)
        jobs.append(Job(args, setting, folder_name(args)))
    return jobs


def folder_name(args: TrainArgs) -> str:
    hashed = {name: getattr(args, name) for name in _ALWAYS_HASHED}
    hashed |= {name: getattr(args, name) for name in _HASHED_IF_GIVEN if getattr(args, name) not in (None, 0)}
    return hashlib.md5(json.dumps(hashed, sort_keys=True).encode(), usedforsecurity=False).hexdigest()
