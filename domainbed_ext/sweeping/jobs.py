"""A sweep's jobs, with DomainBed's seeds and folder names."""

import hashlib
import itertools
import json
import math
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from domainbed_ext import hparam, plugins
from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.identity import as_text
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.utils import files, limits, log
from domainbed_ext.utils.seeding import seed_hash

# The arguments that DomainBed hashes for the name of a job's folder.
_ALWAYS_HASHED = (
    "dataset", "algorithm", "test_envs", "holdout_fraction", "hparams_seed", "data_dir", "task", "trial_seed", "seed",
)  # fmt: skip
_HASHED_IF_GIVEN = ("steps", "hparams", "checkpoint_freq", "uda_holdout_fraction")


class Job(msgspec.Struct, omit_defaults=True):
    """One run of a sweep. The jobs that a launcher gets can be pickled, and have their folder in `args.output_dir`."""

    args: TrainArgs
    # The name of its folder within the sweep's.
    folder: str
    # The name of its data in tables.
    title: str
    steps: int
    # The digest of its identity, by which it is known until it has written a record.
    digest: str | None = None
    # The user's definitions that it needs, from `plugins.pack`.
    definitions: bytes = b""
    # The digest of the ranges that its hyperparameters were sampled from, if they were.
    search: str | None = None
    # The values that the plan gave it as one sample of a search: a point of a grid, or what a control has copied.
    point: hparam.Hparams | None = None
    # The positions of a derived job's parents in the plan's jobs.
    parents: list[int] = []
    # The Slurm jobs that must end before this one starts.
    after: list[str] = []
    # The names of its domains, which decide how its command spells the targets. A plan does not store them.
    domains: list[str] = []

    @property
    def description(self) -> str:
        args = self.args
        targets = " ".join(map(str, args.test_envs)) or "none"
        sample = f"sample {args.hparams_seed}"
        if self.point and not args.hparams_seed:
            sample = ", ".join(f"{name}={as_text(value)}" for name, value in self.point.items())
        return f"{args.algorithm} on {self.title}, target {targets}, trial {args.trial_seed}, {sample}"

    @property
    def kind_hparams(self) -> str | None:
        """The text of its hyperparameters, without those in which jobs of one network and one cost per image differ."""
        if not self.point:
            return self.args.hparams
        left_out = {name for name, value in self.point.items() if isinstance(value, float) or name == "batch_size"}
        overrides = {name: value for name, value in self.args.overrides.items() if name not in left_out}
        return hparam.format_overrides(overrides)

    def with_args(self, **changes: Any) -> "Job":
        """Returns a copy of the job with some of its arguments changed."""
        return msgspec.structs.replace(self, args=replace(self.args, **changes))

    def command(self) -> str:
        """Returns the shell command that does what `run` does."""
        unimportable = plugins.unimportable(self.args.algorithm, self.args.dataset)
        if unimportable:
            raise UserError(
                f"{', '.join(unimportable)} is defined in the running script, where a command cannot import it. Move "
                "it, with its registration, into a module, or use the local, multi_gpu or slurm launcher."
            )
        return self.args.command(sys.executable, self.domains)

    def run(self) -> int:
        """Trains or resumes the job in this process, and returns the exit code that `train` would give."""

        def train() -> None:
            from domainbed_ext.training import session  # imports torch

            if self.definitions:
                plugins.unpack(self.definitions)
            try:
                session.train(self.args)
            except UserError as error:  # it may come before the run has opened its folder
                self.note_failure(str(error))
                raise

        return log.exit_code(train)

    def note_failure(self, reason: str) -> None:
        """Marks the job as failed, unless it has said itself how it ended."""
        folder = Path(self.args.output_dir)
        if not any((folder / name).exists() for name in (run_folder.DONE, run_folder.FAILED, run_folder.DIVERGED)):
            with suppress(OSError):  # the disk may be full
                files.write_text(folder / run_folder.FAILED, f"{reason}\n")


def domains_and_pairs(domains: int, with_pairs: bool) -> list[list[int]]:
    """Returns each domain alone and, if asked, each pair, which leave-one-domain-out selection needs."""
    choices = [[env] for env in range(domains)]
    if with_pairs:
        limits.check("The number of pairs of domains", math.comb(domains, 2), limits.JOBS, "Add --single_test_envs.")
        choices += [list(pair) for pair in itertools.combinations(range(domains), 2)]
    return sorted(choices)


def fold_choices(domains: int, folds: int) -> list[list[int]]:
    """Returns the domains of each fold. They are dealt out in order, so every trial and row has the same folds."""
    if not 2 <= folds <= domains:
        raise UserError(f"--folds must be from 2 to the number of domains, {domains}, not {folds}.")
    return [list(range(first, domains, folds)) for first in range(folds)]


def make_job(
    template: TrainArgs, title: str, steps: int, trial: int, test_envs: list[int], shared_seeds: bool = False
) -> Job:
    """Returns a hyperparameter sample's job for one trial and choice of held-out domains."""
    args = replace(template, test_envs=test_envs, trial_seed=trial)
    args.seed = seed_of(args, shared_seeds)
    return Job(args, folder_name(args), title, steps)


def seed_of(args: TrainArgs, shared: bool) -> int:
    """Returns the seed that DomainBed gives the job. A shared seed is the one that it gives ERM."""
    algorithm = "ERM" if shared else args.algorithm
    return seed_hash(args.dataset, algorithm, args.test_envs, args.hparams_seed, args.trial_seed)


def folder_name(args: TrainArgs) -> str:
    """Returns the name that DomainBed gives the job's folder."""
    hashed = {name: getattr(args, name) for name in _ALWAYS_HASHED}
    hashed |= {name: getattr(args, name) for name in _HASHED_IF_GIVEN if getattr(args, name) not in (None, 0)}
    return hashlib.md5(json.dumps(hashed, sort_keys=True).encode(), usedforsecurity=False).hexdigest()


def in_launch_order(jobs: Iterable[Job]) -> list[Job]:
    """Sorts jobs by trial and then by target, so that a sweep that is cut short has whole tables or columns."""
    return sorted(jobs, key=lambda job: (job.args.trial_seed, job.args.dataset, job.args.test_envs, bool(job.parents)))
