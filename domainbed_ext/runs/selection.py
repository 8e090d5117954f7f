"""DomainBed's three model-selection rules, as pure functions of records. Training and tables both choose here."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from domainbed_ext.errors import examples
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.metrics import ACCURACY, METRICS, Metric, get_metric
from domainbed_ext.runs.records import IN, OUT, Record, environment_count, score_key
from domainbed_ext.runs.run import Run

# The runs of one trial and draw, by the domains that they hold out.
Siblings = Mapping[frozenset[int], Run]
# With fewer images, one of them moves a domain's accuracy by more than three points.
FEW_IMAGES = 30


def outweighed(counts: Mapping[str, int]) -> list[str]:
    """The domains whose handful of images would count as much, in a mean over domains, as many times more."""
    most = max(counts.values(), default=0)
    return [f"{name} ({count:,})" for name, count in counts.items() if 0 < count < FEW_IMAGES and 4 * count <= most]


def few_validation_images(header: RunHeader) -> str | None:
    """A warning, where a handful of images has a whole domain's say in model selection."""
    info = header.info
    if info is None or header.hparams.get("validation") == "pooled":
        return None
    sources = [env for env in range(len(info.domains)) if env not in header.args.test_envs]
    small = outweighed({info.domains[env]: info.validation_counts[env] for env in sources})
    text = f'In model selection the few validation images of {examples(small)} count as a whole domain. "validation": '
    return text + '"pooled" counts each image once.' if small else None


def validation_scores(
    header: RunHeader, records: Sequence[Record], metric: str = ACCURACY, online: bool = False
) -> list[float]:
    """The mean over the source domains for each record: equal, or by their images when pooled."""
    counts = header.info.validation_counts if header.info and header.hparams.get("validation") == "pooled" else None
    weights = {
        score_key(env, OUT, metric, online): counts[env] if counts else 1
        for env in range(environment_count(records[0]))
        if env not in header.args.test_envs and records[0][score_key(env, OUT)] is not None
    }
    total = sum(weights.values())
    keys, factors = list(weights), list(weights.values())
    return [sum(map(operator.mul, map(record.__getitem__, keys), factors)) / total for record in records]


def source_merit(header: RunHeader, source_scores: Record) -> float:
    """Returns the merit, by the run's metric, of a record that holds the sources' validation scores alone."""
    assert header.info is not None
    metric = get_metric(header.args.metric)
    record = {score_key(env, OUT): None for env in range(len(header.info.domains))} | source_scores
    return metric.merit(validation_scores(header, [record], metric.name)[0])


def candidates(header: RunHeader, records: Sequence[Record]) -> Sequence[Record]:
    """Returns the records that a rule may choose from. SWAD has made its own choice, and reports its last average."""
    return records[-1:] if header.info and header.hparams.get("swad_final") else records


def select_record(
    header: RunHeader, records: Sequence[Record], metric: Metric = METRICS[ACCURACY]
) -> tuple[Record, float]:
    """Returns the earliest of the candidates with the best source validation score, and that score."""
    records = candidates(header, records)
    scores = validation_scores(header, records, metric.name)
    best = max(scores) if metric.higher_is_better else min(scores)
    return records[scores.index(best)], best


class Tested(NamedTuple):
    """The images behind a score that is not the run's own: what they are, and their number."""

    description: str
    images: int


class Choice(NamedTuple):
    validation: float
    test: float
    step: int
    run: Run
    tested: Tested | None = None


class Rule(NamedTuple):
    name: str
    choose: Callable[[Siblings, frozenset[int], int, Metric], Choice | None]


def _training_domain(runs: Siblings, held_out: frozenset[int], target: int, metric: Metric) -> Choice | None:
    if (run := runs.get(held_out)) is None:
        return None
    record, score = select_record(run.header, run.records, metric)
    return Choice(score, record[score_key(target, IN, metric.name)], record["step"], run)


def _leave_one_out(runs: Siblings, held_out: frozenset[int], target: int, metric: Metric) -> Choice | None:
    if (run := runs.get(held_out)) is None:
        return None
    others = {env: score_key(env, IN, metric.name) for env in range(run.domain_count) if env != target}
    if any(held_out | {env} not in runs for env in others):
        return None
    by_step = [{r["step"]: r[key] for r in runs[held_out | {env}].records} for env, key in others.items()]
    test = score_key(target, IN, metric.name)
    choices = [
        Choice(sum(scores[r["step"]] for scores in by_step) / len(others), r[test], r["step"], run)
        for r in candidates(run.header, run.records)
        if all(r["step"] in scores for scores in by_step)
    ]
    return max(choices, key=lambda choice: metric.merit(choice.validation), default=None)


def _oracle(runs: Siblings, held_out: frozenset[int], target: int, metric: Metric) -> Choice | None:
    if (run := runs.get(held_out)) is None:
        return None
    last = run.records[-1]
    score = last.get(score_key(target, OUT, metric.name))
    return None if score is None else Choice(score, last[score_key(target, IN, metric.name)], last["step"], run)


TRAINING_DOMAIN = Rule("training-domain validation set", _training_domain)
LEAVE_ONE_OUT = Rule("leave-one-domain-out cross-validation", _leave_one_out)
ORACLE = Rule("test-domain validation set (oracle)", _oracle)
RULES = (TRAINING_DOMAIN, LEAVE_ONE_OUT, ORACLE)


def rank(
    runs: Iterable[Run], rule: Rule, target: int, metric: Metric, held_out: frozenset[int] | None = None
) -> dict[int, list[Choice]]:
    """For each trial of one row's finished runs, its draws from best to worst. Of equal draws the later wins."""
    siblings: dict[tuple[int, int], dict[frozenset[int], Run]] = defaultdict(dict)
    for run in runs:
        args = run.header.args
        if target in args.test_envs:
            siblings[args.trial_seed, args.hparams_seed][frozenset(args.test_envs)] = run
    trials = defaultdict(list)
    for (trial, _), group in sorted(siblings.items()):
        if choice := rule.choose(group, held_out or frozenset([target]), target, metric):
            trials[trial].append(choice)
    return {trial: sorted(found, key=lambda c: metric.merit(c.validation))[::-1] for trial, found in trials.items()}
