"""A run as its folder shows it: ours, DomainBed's or a fork's."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from domainbed_ext.errors import Damaged
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import lineage, states
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import Setting
from domainbed_ext.runs.records import IN, OUT, Record, environment_count, score_key
from domainbed_ext.runs.settings import SMALL_NETWORK_SIDES
from domainbed_ext.runs.states import State


@dataclass(eq=False)
class Run:
    folder: Path
    header: RunHeader
    records: list[Record]
    state: State = State.DONE
    # Why it is not done.
    detail: str = ""
    # What of its plugin has been edited between the run and the sweep's latest launch.
    edits: Sequence[str] = ()
    # Whether it was launched as the one source of a source-by-target matrix.
    single_source: bool = False
    # The numbers of folds of the cross-validations that it was launched in.
    folds: frozenset[int] = frozenset()
    # By the digest of each random search that it was launched in: when that last was.
    searches: dict[str, float] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.state is State.DONE

    @cached_property
    def counts(self) -> bool:
        """Whether it may enter a table's cells."""
        return self.finished

    @cached_property
    def domain_count(self) -> int:
        if self.header.info:
            return len(self.header.info.domains)
        return environment_count(self.records[0]) if self.records else 0

    @property
    def steps(self) -> int | None:
        """DomainBed's default length has changed, so where none was asked for, only a finished run shows it."""
        if self.header.info or self.header.args.steps:
            return self.header.steps
        return self.records[-1]["step"] + 1 if self.finished else None

    @cached_property
    def setting(self) -> Setting:
        setting = self.header.identity.setting
        if self.steps == setting.values["steps"]:
            return setting
        values = {name: value for name, value in setting.values.items() if name != "steps"}
        return msgspec.structs.replace(setting, values=values | ({"steps": self.steps} if self.steps else {}))

    @property
    def drawn_with_effect(self) -> frozenset[str]:
        """What a random search drew, less dropout in a network that has none, and `tau` if no stage is restyled."""
        header = self.header
        idle = ["resnet_dropout"] if header.backbone in SMALL_NETWORK_SIDES else []
        if header.info and header.info.restyled == [] and header.hparams.get("style", "none") != "none":
            idle.append("tau")
        return (self.setting.drawn or frozenset()).difference(idle)

    @cached_property
    def digest(self) -> str:
        """What a run that is derived from this one knows it by."""
        sources = [env for env in range(self.domain_count) if env not in self.header.args.test_envs]
        return lineage.digest(self.records, sources)

    def has(self, metric: str) -> bool:
        """Whether every score that selection reads is recorded for this metric."""
        wanted = [(env, OUT) for env in range(self.domain_count)] + [(env, IN) for env in self.header.args.test_envs]
        pairs = [(score_key(*place), score_key(*place, metric)) for place in wanted]
        return all(
            record.get(key) is not None or record[usual] is None for record in self.records for usual, key in pairs
        )


def load(folder: Path, metric: str | None = None) -> tuple[Run | None, State, str]:
    """The run, unless not even its header can be read; its state; and why that is not done."""
    state, run = states.state_of(folder), None
    try:
        run = Run(folder, *run_folder.read_records(folder, metric))
        if state is State.DONE:
            state, detail = _check_finished(run)
        else:
            detail = states.reason(folder) or f"at step {run.records[-1]['step']:,}"
    except FileNotFoundError:
        if state is State.DONE:
            return None, State.DAMAGED, f"it has no {run_folder.RECORDS}"
        detail = states.reason(folder) or "no checkpoint yet"
    except Damaged as error:
        state, detail = State.DAMAGED if state is State.DONE else state, str(error).replace(f"{folder}{os.sep}", "")
        with suppress(Damaged):  # enough to show its row, and the command that fills it
            header = run_folder.read_header(folder)
            run = Run(folder, header, []) if header else None
    if run:
        run.state, run.detail = state, detail
    return run, state, detail


def _check_finished(run: Run) -> tuple[State, str]:
    header, records, domains = run.header, run.records, run.domain_count
    last = records[-1]["step"]
    # Before 2021 DomainBed wrote no record of its last step, so one interval may be missing from its runs.
    interval = header.args.checkpoint_freq or (last - records[-2]["step"] if len(records) > 1 else 0)
    slack = 0 if header.info or "freeze_bn" in header.hparams else interval - 1
    if run.steps and not last < run.steps <= last + 1 + max(slack, 0):
        return State.DAMAGED, f"{run_folder.RECORDS} ends at step {last:,} of {run.steps:,}"
    sources = [env for env in range(domains) if env not in header.args.test_envs]
    if not sources or any(env < 0 for env in header.args.test_envs):
        return State.DAMAGED, f"{run_folder.RECORDS} has no {score_key(0, OUT)}, or no score of a source domain"
    needed = [score_key(env, OUT) for env in range(domains)]
    tested = [score_key(env, IN) for env in header.args.test_envs]
    # A domain can be too small to have validation images, but then it has none at any step.
    empty = {key for key in needed if records[0].get(key, 0) is None}
    if all(score_key(env, OUT) in empty for env in sources):
        return State.DAMAGED, f"{run_folder.RECORDS} has no score of a source domain"
    scored = [key for key in needed + tested if key not in empty]
    for record in records:
        try:
            # DomainBed marks a run whose loss is NaN as done.
            total = sum(map(record.__getitem__, scored)) + sum(filter(float.__instancecheck__, record.values()))
        except (KeyError, TypeError):
            key = next(key for key in scored if not isinstance(record.get(key), int | float))
            return State.DAMAGED, f"{run_folder.RECORDS} lacks {key} at step {record['step']:,}"
        if not math.isfinite(total):
            return State.DIVERGED, f"its records are not finite by step {record['step']:,}"
    return State.DONE, ""
