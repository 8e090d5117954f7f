"""A run as its folder shows it, whether we, DomainBed or a fork made it."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from domainbed_ext.errors import Damaged
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import lineage
from domainbed_ext.runs.formats import foreign, migrate
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import Setting
from domainbed_ext.runs.records import IN, OUT, Record, score_key
from domainbed_ext.runs.settings import SMALL_NETWORK_SIDES
from domainbed_ext.runs.storage import run_folder, states
from domainbed_ext.runs.storage.states import State


@dataclass(eq=False)
class Run:
    """A run's header, records and state. The fields after `detail` come from the plans of its sweep."""

    folder: Path
    header: RunHeader
    records: list[Record]
    state: State = State.DONE
    # The reason why it is not done.
    detail: str = ""
    # The parts of its plugin that were edited between the run and the sweep's latest launch.
    edits: Sequence[str] = ()
    # Whether it was launched as the one source of a source-by-target matrix.
    single_source: bool = False
    # The numbers of folds of the cross-validations that it was launched in.
    folds: frozenset[int] = frozenset()
    # The time of the latest launch of each random search that it is part of, by the search's digest.
    searches: dict[str, float] = field(default_factory=dict)
    # Its job's `point`, in the copy of the run that a recipe's row holds as one of its samples.
    point: Hparams | None = None

    @property
    def finished(self) -> bool:
        return self.state is State.DONE

    @cached_property
    def counts(self) -> bool:
        """Whether the run may enter a table's cells."""
        return self.finished

    @cached_property
    def sample(self) -> int:
        """The number of its hyperparameter sample in its row. A recipe's row sets it for a point of its grid."""
        return self.header.args.hparams_seed

    @property
    def domain_count(self) -> int:
        return len(self.header.info.domains)

    @property
    def steps(self) -> int | None:
        """The run's length. DomainBed's default has changed over time, so only a finished run shows which it had."""
        if self.header.args.steps or not self.header.is_foreign:
            return self.header.steps
        return self.records[-1]["step"] + 1 if self.finished else None

    @property
    def gradient_steps(self) -> int | None:
        """The number of steps that moved the features."""
        return self.steps if self.header.is_foreign else self.header.info.gradient_steps

    @cached_property
    def setting(self) -> Setting:
        """The setting that tables compare. It has the run's real length, and none of the ignored arguments."""
        setting, ignored = self.header.identity.setting, self.header.ignored_args
        if self.steps == setting.values["steps"] and not ignored:
            return setting
        values = {name: value for name, value in setting.values.items() if name not in ("steps", *ignored)}
        if self.steps:
            values["steps"] = self.steps
        return msgspec.structs.replace(setting, values=values, chosen=setting.chosen.difference(ignored))

    @property
    def drawn_with_effect(self) -> frozenset[str]:
        """The hyperparameters that a random search drew, without those that could not change this run."""
        header, without_effect = self.header, []
        if header.backbone in SMALL_NETWORK_SIDES:
            without_effect.append("resnet_dropout")
        if header.own_hparams.get("style", "none") != "none" and not header.info.restyled:
            without_effect.append("tau")
        return (self.setting.drawn or frozenset()).difference(without_effect)

    @cached_property
    def digest(self) -> str:
        """The digest by which a derived run recognises this run as its parent."""
        return lineage.digest(self.records, self.header.sources)

    def has(self, metric: str) -> bool:
        """Returns whether the records hold every score of this metric that model selection reads."""
        splits = [(env, OUT) for env in range(self.domain_count)] + [(env, IN) for env in self.header.args.test_envs]
        for env, split in splits:
            key, accuracy_key = score_key(env, split, metric), score_key(env, split)
            # A split without images has no accuracy either.
            if any(record.get(key) is None and record[accuracy_key] is not None for record in self.records):
                return False
        return True


def load(folder: Path, metric: str | None = None) -> tuple[Run | None, State, str]:
    """Returns a folder's run, its state, and the reason why it is not done. Without a readable header there is no run.

    With `metric`, the records may lack the scores of all metrics but that one and accuracy.
    """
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
        if state is State.DONE:
            state = State.DAMAGED
        detail = str(error).replace(f"{folder}{os.sep}", "")
        # The header is enough to show the run's row, and the command that fills it.
        with suppress(Damaged):
            header = run_folder.read_header(folder)
            run = Run(folder, header, []) if header else None
    if run:
        run.state, run.detail = state, detail
    return run, state, detail


def _check_finished(run: Run) -> tuple[State, str]:
    """Returns the state that the records show for a run which is marked as done, and the reason for it."""
    header, records, file = run.header, run.records, run_folder.RECORDS
    last_step = records[-1]["step"]
    unrecorded = foreign.steps_without_a_record(header.args, header.hparams, records) if header.is_foreign else 0
    if run.steps and not last_step < run.steps <= last_step + 1 + unrecorded:
        return State.DAMAGED, f"{file} ends at step {last_step:,} of {run.steps:,}"
    if not header.sources or any(env < 0 for env in header.args.test_envs):
        return State.DAMAGED, f"{file} has no {score_key(0, OUT)}, or no score of a source domain"
    validation_keys = [score_key(env, OUT) for env in range(run.domain_count)]
    test_keys = [score_key(env, IN) for env in header.args.test_envs]
    # A domain can be too small to have validation images, but then it has none at any step.
    unscored = {key for key in validation_keys if records[0].get(key, 0) is None}
    if all(score_key(env, OUT) in unscored for env in header.sources):
        return State.DAMAGED, f"{file} has no score of a source domain"
    required = [key for key in validation_keys + test_keys if key not in unscored]
    for record in records:
        try:
            # One sum finds a missing score, and a NaN loss, after which DomainBed still marks a run as done.
            total = sum(map(record.__getitem__, required)) + sum(filter(float.__instancecheck__, record.values()))
        except (KeyError, TypeError):
            key = next(key for key in required if not isinstance(record.get(key), int | float))
            return State.DAMAGED, f"{file} lacks {key} at step {record['step']:,}"
        if not math.isfinite(total):
            return State.DIVERGED, f"its records are not finite by step {record['step']:,}"
    return State.DONE, ""


def infer_drawn(runs: Iterable[Run]) -> None:
    """Completes the settings of runs that did not record what their search drew, from the runs of the same command."""
    searches = defaultdict(list)
    for run in runs:
        header = run.header
        if header.info.drawn is None:
            overrides = repr(sorted(header.args.overrides.items()))
            searches[header.args.dataset, header.args.algorithm, overrides, header.is_foreign].append(run)
    for search in searches.values():
        varying = migrate.varying_names((_sample_key(run), run.header.hparams) for run in search)
        headers = [run.header for run in search if run.header.is_foreign]
        unseeded = foreign.unseeded_names((header.args, header.extra_args, header.hparams) for header in headers)
        for run in search:
            if run.setting.drawn is None or unseeded:
                names = varying | unseeded if run.header.args.hparams_seed else unseeded
                drawn = names - run.setting.chosen - {"backbone"}
                run.setting = msgspec.structs.replace(run.setting, drawn=frozenset(drawn))


def _sample_key(run: Run) -> tuple[int, int]:
    """Returns a key that runs with the same sample share. Sample 0 is the defaults, in every trial."""
    args = run.header.args
    return (args.hparams_seed, args.trial_seed) if args.hparams_seed else (0, 0)
