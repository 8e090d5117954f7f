"""DomainBed's three model-selection rules, as pure functions of records. Both training and tables use them."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from domainbed_ext.errors import examples
from domainbed_ext.runs import parent
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.metrics import ACCURACY, METRICS, Metric, get_metric
from domainbed_ext.runs.parent import FEW_IMAGES
from domainbed_ext.runs.records import IN, OUT, Record, score_key
from domainbed_ext.runs.run import Run

# The runs of one trial and sample, by the domains that they hold out.
Siblings = Mapping[frozenset[int], Run]


def outweighed(counts: Mapping[str, int]) -> list[str]:
    """Returns the domains with so few images that a mean over domains gives each image far too much weight."""
    most = max(counts.values(), default=0)
    return [f"{name} ({count:,})" for name, count in counts.items() if 0 < count < FEW_IMAGES and 4 * count <= most]


def few_validation_images(header: RunHeader) -> str | None:
    """Returns a warning if a handful of images counts as much as a whole domain in model selection."""
    info = header.info
    if not info.validation_counts or _pools_validation(header) or (info.init_from and info.init_from.is_update):
        return None
    small = outweighed({info.domains[env]: info.validation_counts[env] for env in header.sources})
    if not small:
        return None
    return (
        f"In model selection the few validation images of {examples(small)} count as a whole domain. "
        '"validation": "pooled" counts each image once.'
    )


def _pools_validation(header: RunHeader) -> bool:
    return header.own_hparams.get("validation") == "pooled"


def validation_scores(
    header: RunHeader, records: Sequence[Record], metric: str = ACCURACY, online: bool = False
) -> list[float]:
    """Returns each record's mean validation score over the sources. Pooling weights each source by its images."""
    # A source that is too small to have validation images has no score.
    scored = [env for env in header.sources if records[0].get(score_key(env, OUT)) is not None]
    keys = [score_key(env, OUT, metric, online) for env in scored]
    weights = [header.info.validation_counts[env] for env in scored] if _pools_validation(header) else [1] * len(keys)
    total = sum(weights)
    # `map` is used for its speed, which shows in a sweep of 10,000 runs.
    return [sum(map(operator.mul, map(record.__getitem__, keys), weights)) / total for record in records]


def source_merit(header: RunHeader, source_scores: Record) -> float:
    """Returns the merit, by the run's metric, of a record that holds the sources' validation scores alone."""
    metric = get_metric(header.metric)
    return metric.merit(validation_scores(header, [source_scores], metric.name)[0])


def candidates(header: RunHeader, records: Sequence[Record]) -> Sequence[Record]:
    """Returns the records that a rule may choose from. SWAD has made its own choice, and reports its last average."""
    return records[-1:] if header.own_hparams.get("swad_final") else records


def select_record(
    header: RunHeader, records: Sequence[Record], metric: Metric = METRICS[ACCURACY]
) -> tuple[Record, float]:
    """Returns the earliest of the candidates with the best source validation score, and that score."""
    if parent.is_update(records):
        kept = parent.kept_record(records[0], candidates(header, records), metric)
        return kept, validation_scores(header, [kept], metric.name)[0]
    records = candidates(header, records)
    scores = validation_scores(header, records, metric.name)
    best = max(scores) if metric.higher_is_better else min(scores)
    return records[scores.index(best)], best


class Tested(NamedTuple):
    """Describes and counts the images behind a score that does not come from the run's own test split."""

    description: str
    images: int


class Selection(NamedTuple):
    """The checkpoint that a rule selected, with its validation score and its score on the target."""

    validation: float
    test: float
    step: int
    run: Run
    tested: Tested | None = None


class Rule(NamedTuple):
    """A model-selection rule. `choose` returns None if a run that the rule needs is missing."""

    name: str
    choose: Callable[[Siblings, frozenset[int], int, Metric], Selection | None]


def _training_domain(runs: Siblings, held_out: frozenset[int], target: int, metric: Metric) -> Selection | None:
    """Chooses the step with the best validation score on the sources."""
    run = runs.get(held_out)
    if run is None:
        return None
    record, score = select_record(run.header, run.records, metric)
    return Selection(score, record[score_key(target, IN, metric.name)], record["step"], run)


def _leave_one_out(runs: Siblings, held_out: frozenset[int], target: int, metric: Metric) -> Selection | None:
    """Chooses the step at which the runs that also hold out one source do best on that source."""
    run = runs.get(held_out)
    if run is None:
        return None
    others = [env for env in range(run.domain_count) if env != target]
    if any(held_out | {env} not in runs for env in others):
        return None
    curves = []
    for env in others:
        key = score_key(env, IN, metric.name)
        curves.append({record["step"]: record[key] for record in runs[held_out | {env}].records})
    test_key, choices = score_key(target, IN, metric.name), []
    for record in candidates(run.header, run.records):
        step = record["step"]
        scores = [curve[step] for curve in curves if step in curve]
        if len(scores) == len(curves):
            choices.append(Selection(sum(scores) / len(scores), record[test_key], step, run))
    return max(choices, key=lambda choice: metric.merit(choice.validation), default=None)


def _oracle(runs: Siblings, held_out: frozenset[int], target: int, metric: Metric) -> Selection | None:
    """Takes the last step, and judges it by the target's own validation split."""
    run = runs.get(held_out)
    if run is None:
        return None
    last = run.records[-1]
    score = last.get(score_key(target, OUT, metric.name))
    if score is None:
        return None
    return Selection(score, last[score_key(target, IN, metric.name)], last["step"], run)


TRAINING_DOMAIN = Rule("training-domain validation set", _training_domain)
LEAVE_ONE_OUT = Rule("leave-one-domain-out cross-validation", _leave_one_out)
ORACLE = Rule("test-domain validation set (oracle)", _oracle)
RULES = (TRAINING_DOMAIN, LEAVE_ONE_OUT, ORACLE)


def rank(
    runs: Iterable[Run], rule: Rule, target: int, metric: Metric, held_out: frozenset[int] | None = None
) -> dict[int, list[Selection]]:
    """Returns each trial's samples from best to worst, for the finished runs of one row. The later wins a tie."""
    siblings: dict[tuple[int, int], dict[frozenset[int], Run]] = defaultdict(dict)
    for run in runs:
        args = run.header.args
        if target in args.test_envs:
            siblings[args.trial_seed, run.sample][frozenset(args.test_envs)] = run
    trials = defaultdict(list)
    for (trial, _), group in sorted(siblings.items()):
        choice = rule.choose(group, held_out or frozenset([target]), target, metric)
        if choice:
            trials[trial].append(choice)
    for choices in trials.values():
        choices.sort(key=lambda choice: metric.merit(choice.validation))
        choices.reverse()
    return dict(trials)
