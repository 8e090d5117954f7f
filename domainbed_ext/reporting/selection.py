"""DomainBed's three model-selection rules, as pure functions of finished runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from domainbed_ext.reporting import validation
from domainbed_ext.reporting.runs import Run

# The runs of one trial and draw, by the domains that they hold out.
Siblings = Mapping[frozenset[int], Run]


class Choice(NamedTuple):
    validation: float
    test: float
    step: int
    run: Run


class Rule(NamedTuple):
    name: str
    choose: Callable[[Siblings, frozenset[int], int], Choice | None]


def _training_domain(runs: Siblings, held_out: frozenset[int], target: int) -> Choice | None:
    if (run := runs.get(held_out)) is None:
        return None
    record, accuracy = validation.select_record(run.header, run.records)
    return Choice(accuracy, record[f"env{target}_in_acc"], record["step"], run)


def _leave_one_out(runs: Siblings, held_out: frozenset[int], target: int) -> Choice | None:
    if (run := runs.get(held_out)) is None:
        return None
    others = [env for env in range(len(run.environments)) if env != target]
    if any(held_out | {env} not in runs for env in others):
        return None
    by_step = [{r["step"]: r[f"env{env}_in_acc"] for r in runs[held_out | {env}].records} for env in others]
    choices = [
        Choice(sum(scores[r["step"]] for scores in by_step) / len(others), r[f"env{target}_in_acc"], r["step"], run)
        for r in run.records
        if all(r["step"] in scores for scores in by_step)
    ]
    return max(choices, key=lambda choice: choice.validation, default=None)


def _oracle(runs: Siblings, held_out: frozenset[int], target: int) -> Choice | None:
    if (run := runs.get(held_out)) is None or (last := run.records[-1])[f"env{target}_out_acc"] is None:
        return None
    return Choice(last[f"env{target}_out_acc"], last[f"env{target}_in_acc"], last["step"], run)


TRAINING_DOMAIN = Rule("training-domain validation set", _training_domain)
LEAVE_ONE_OUT = Rule("leave-one-domain-out cross-validation", _leave_one_out)
ORACLE = Rule("test-domain validation set (oracle)", _oracle)
RULES = (TRAINING_DOMAIN, LEAVE_ONE_OUT, ORACLE)


def rank(
    runs: Iterable[Run], rule: Rule, target: int, held_out: frozenset[int] | None = None
) -> dict[int, list[Choice]]:
    """For each trial of one row, its draws from best to worst. Of equal draws the later wins, as in DomainBed."""
    siblings: dict[tuple[int, int], dict[frozenset[int], Run]] = defaultdict(dict)
    for run in runs:
        args = run.header.args
        if run.problem is None and target in args.test_envs:
            siblings[args.trial_seed, args.hparams_seed][frozenset(args.test_envs)] = run
    trials = defaultdict(list)
    for (trial, _), group in sorted(siblings.items()):
        if choice := rule.choose(group, held_out or frozenset([target]), target):
            trials[trial].append(choice)
    return {trial: sorted(choices, key=lambda choice: choice.validation)[::-1] for trial, choices in trials.items()}
