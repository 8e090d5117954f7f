"""A sweep's jobs, with DomainBed's seeds and folder names."""

import hashlib
import itertools
import json
import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from domainbed_ext import plugins
from domainbed_ext.errors import UserError
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.utils import files, limits, log
from domainbed_ext.utils.seeding import seed_hash

_ALWAYS_HASHED = (
    "dataset", "algorithm", "test_envs", "holdout_fraction", "hparams_seed", "data_dir", "task", "trial_seed", "seed",
)  # fmt: skip
_HASHED_IF_GIVEN = ("steps", "hparams", "checkpoint_freq", "uda_holdout_fraction")


class Job(msgspec.Struct, omit_defaults=True):
    """One run of a sweep. A launcher's jobs can be pickled, and have their folder in `args.output_dir`."""

    args: TrainArgs
    # The name of its folder in the sweep, and of its data in tables.
    folder: str
    title: str
    steps: int
    # Of its identity; format 1 had none.
    digest: str | None = None
    # From `plugins.pack`.
    definitions: bytes = b""
    # Of the ranges that its hyperparameters were sampled from, if they were.
    search: str | None = None
    # For a derived job: the places of its parents in the plan's jobs. And the Slurm jobs that must end before it.
    parents: list[int] = []
    after: list[str] = []

    @property
    def description(self) -> str:
        args = self.args
        targets = " ".join(map(str, args.test_envs)) or "none"
        return (
            f"{args.algorithm} on {self.title}, target {targets}, trial {args.trial_seed}, sample {args.hparams_seed}"
        )

    def command(self) -> str:
        """The shell command that does what `run` does."""
        if names := plugins.unimportable(self.args.algorithm, self.args.dataset):
            raise UserError(
                f"{', '.join(names)} is defined in the running script, where a command cannot import it. Move it, "
                "with its registration, into a module, or use the local, multi_gpu or slurm launcher."
            )
        return self.args.command(sys.executable)

    def run(self) -> int:
        """Trains or resumes in this process, and returns `train`'s exit code."""

        def train() -> None:
            from domainbed_ext.training import session  # imports torch

            if self.definitions:
                plugins.unpack(self.definitions)
            session.train(self.args)

        return log.exit_code(train)

    def note_failure(self, reason: str) -> None:
        """For a job that ended before it could say why."""
        folder = Path(self.args.output_dir)
        if not any((folder / name).exists() for name in (run_folder.DONE, run_folder.FAILED, run_folder.DIVERGED)):
            with suppress(OSError):
                files.write_text(folder / run_folder.FAILED, f"{reason}\n")


@dataclass(frozen=True)
class Search:
    """The trials, hyperparameter samples and held-out domains that each setting is run with."""

    n_trials: int = 3
    n_hparams_from: int = 0
    n_hparams: int = 20
    single_test_envs: bool = False
    # One fixed choice of held-out domains, in place of each in turn.
    test_envs: list[int | str] | None = None
    single_source: bool = False
    folds: int | None = None
    halving: bool = False
    # Whether all algorithms get the same seed, and so the same initial weights and batches.
    shared_seeds: bool = False

    def __post_init__(self) -> None:
        ways = self.single_source + (self.folds is not None) + (self.test_envs is not None)
        if ways > 1:
            raise UserError("--single_source, --folds and --test_envs each say what is held out. Give one of them.")
        if self.halving and not (self.single_test_envs or ways):
            raise UserError(
                "--halving would stop runs that leave-one-domain-out selection needs, and so bias it. Add "
                "--single_test_envs."
            )
        if self.n_trials < 1:
            raise UserError(f"n_trials must be at least 1, not {self.n_trials}.")
        if not 0 <= self.n_hparams_from < self.n_hparams:
            raise UserError(
                f"n_hparams ({self.n_hparams}) must exceed n_hparams_from ({self.n_hparams_from}), from 0 up."
            )
        limits.check("n_trials", self.n_trials, limits.TRIALS)
        limits.check("n_hparams", self.n_hparams, limits.DRAWS)

    @property
    def draws(self) -> range:
        return range(self.n_hparams_from, self.n_hparams)


def held_out_choices(domains: int, single: bool) -> list[list[int]]:
    """Each domain alone and, for leave-one-domain-out selection, each pair."""
    if not single:
        limits.check("The number of pairs of domains", math.comb(domains, 2), limits.JOBS, "Add --single_test_envs.")
    pairs = [] if single else [list(pair) for pair in itertools.combinations(range(domains), 2)]
    return sorted([[env] for env in range(domains)] + pairs)


def fold_choices(domains: int, folds: int) -> list[list[int]]:
    """The domains are dealt out in their order, so every trial and row has the same folds."""
    if not 2 <= folds <= domains:
        raise UserError(f"--folds must be from 2 to the number of domains, {domains}, not {folds}.")
    return [list(range(first, domains, folds)) for first in range(folds)]


def make_jobs(template: TrainArgs, title: str, steps: int, held_out: Sequence[list[int]], search: Search) -> list[Job]:
    places = itertools.product(range(search.n_trials), held_out, search.draws)
    return [make_job(template, title, steps, *place, search.shared_seeds) for place in places]


def make_job(
    template: TrainArgs, title: str, steps: int, trial: int, test_envs: list[int], draw: int, shared_seeds: bool = False
) -> Job:
    args = replace(template, test_envs=test_envs, hparams_seed=draw, trial_seed=trial)
    args.seed = seed_of(args, shared_seeds)
    return Job(args, folder_name(args), title, steps)


def seed_of(args: TrainArgs, shared: bool) -> int:
    """Returns the seed that DomainBed gives the job. A shared seed is the one that it gives ERM."""
    algorithm = "ERM" if shared else args.algorithm
    return seed_hash(args.dataset, algorithm, args.test_envs, args.hparams_seed, args.trial_seed)


def in_launch_order(jobs: Iterable[Job]) -> list[Job]:
    """Trial by trial, and within one target by target, so that a sweep cut short has whole tables or columns."""
    return sorted(jobs, key=lambda job: (job.args.trial_seed, job.args.dataset, job.args.test_envs, bool(job.parents)))


def folder_name(args: TrainArgs) -> str:
    hashed = {name: getattr(args, name) for name in _ALWAYS_HASHED}
    hashed |= {name: getattr(args, name) for name in _HASHED_IF_GIVEN if getattr(args, name) not in (None, 0)}
    return hashlib.md5(json.dumps(hashed, sort_keys=True).encode(), usedforsecurity=False).hexdigest()
