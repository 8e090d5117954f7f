"""Ends a table that is to choose a method: says whether it can tell its rows apart, and how to train the choice."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting.load import column_names
from domainbed_ext.reporting.tables import controls
from domainbed_ext.reporting.tables.table import Closing, Row
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.selection import FEW_IMAGES

# With fewer test images than this in all held-out domains together, nothing is recommended.
_MIN_TEST_IMAGES = 20


def recommend(rows: Sequence[Row], is_complete: bool, sweep_dir: Path) -> Closing:
    """Returns the recommendation of the row with the best average, and marks that row's figure as optimistic."""
    candidates = [row for row in rows if row.cells[-1] and row.trial_averages]
    if not candidates:
        return Closing("No row has a figure for each held-out domain, so none is recommended.", [])
    shared_trials = set.intersection(*(set(row.trial_averages) for row in candidates))
    if len(candidates) > 1 and len(shared_trials) < 2:
        return Closing("One trial cannot tell the rows apart, so none is recommended. Finish two trials or more.", [])
    test_sizes = _test_sizes(candidates[0])
    if sum(test_sizes.values()) < _MIN_TEST_IMAGES:
        total = counted(sum(test_sizes.values()), "test image")
        return Closing(f"The held-out domains have {total} in all, which is too few to recommend a row.", [])

    sentences = [] if is_complete else ["Runs are missing, so this is provisional."]
    pools, remark = _pool_small_targets(test_sizes, column_names(candidates[0].ranked_runs[0]))
    if remark:
        sentences.append(remark)
    scores = {row: _pooled_trial_averages(row, pools, test_sizes) for row in candidates}
    ranked = sorted(candidates, key=lambda row: -row.metric.merit(statistics.fmean(scores[row].values())))
    best = ranked[0]
    if len(ranked) > 1:
        best.optimistic = True
        # On few images, trials that happen to agree show no noise. So a gap must also exceed one image per target.
        one_image = statistics.fmean(100 * len(pool) / sum(test_sizes[target] for target in pool) for pool in pools)
        sentences += [
            _describe_clear_gaps(ranked, scores, min_gap=one_image + 1e-9 if best.metric.percent else 0),
            f"{best.label} has the best average. That figure is optimistic, since these same domains chose the row.",
        ]
    else:
        sentences.append(f"Only {best.label} has an average, so nothing is compared.")
    sentences.append(f"To train {best.label} on all domains:")
    return Closing(" ".join(sentences), [_final_arguments(best, sweep_dir).command()])


def _test_sizes(row: Row) -> dict[int, int]:
    """Returns the number of test images of each of a row's targets. A target of unknown size counts as large enough."""
    sizes = {}
    for target in row.held_out:
        size = row.winners(target)[0].run.header.info.inner_counts[target]
        sizes[target] = FEW_IMAGES if size is None else size
    return sizes


def _pool_small_targets(test_sizes: Mapping[int, int], names: Sequence[str]) -> tuple[list[list[int]], str | None]:
    """Returns the sets of targets that each count once in the choice, and a sentence about the small targets.

    Small targets form one set if together they are large enough, and are otherwise left out.
    """
    pools = [[target] for target, size in test_sizes.items() if size >= FEW_IMAGES]
    small = [target for target, size in test_sizes.items() if size < FEW_IMAGES]
    if not small:
        return pools, None
    listed = examples([f"{names[target]} ({test_sizes[target]:,})" for target in small], 12)
    if pools and sum(test_sizes[target] for target in small) < FEW_IMAGES:
        return pools, f"The few test images of {listed} are left out of this choice."
    return [*pools, small], f"The few test images of {listed} count together as one domain in this choice."


def _pooled_trial_averages(row: Row, pools: list[list[int]], test_sizes: Mapping[int, int]) -> dict[int, float]:
    """Returns each trial's mean over the pools. Within a pool, each image counts once."""

    def pool_score(pool: list[int], trial: int) -> float:
        scores = [row.metric.in_tables(row.rankings[target][trial][0].test) for target in pool]
        return statistics.fmean(scores, [test_sizes[target] for target in pool])

    return {trial: statistics.fmean(pool_score(pool, trial) for pool in pools) for trial in row.trial_averages}


def _describe_clear_gaps(ranked: Sequence[Row], scores: Mapping[Row, dict[int, float]], min_gap: float) -> str:
    """Says which rows beat which others by more than the noise."""
    pairs = list(itertools.combinations(ranked, 2))
    # Any pair could be the one that stands out by chance, so the level has Bonferroni's correction.
    level = 1 - 0.05 / len(pairs)
    clear_gaps = []
    for better, worse in pairs:
        gap = controls.paired_difference(scores[better], scores[worse], worse.label, level)
        assert gap is not None and gap.margin is not None
        if better.metric.merit(gap.mean) > max(gap.margin, min_gap):
            clear_gaps.append(f"{better.label} beats {worse.label}")

    method = f"paired over trials, at 95% for the {counted(len(pairs), 'pair')} of rows together"
    if not clear_gaps:
        return f"No difference between rows is beyond the noise ({method})."
    text = f"Beyond the noise ({method}): {'; '.join(clear_gaps)}."
    if len(clear_gaps) < len(pairs):
        text += " No other difference is."
    return f"{text} A new domain may still rank them otherwise."


def _final_arguments(row: Row, sweep_dir: Path) -> TrainArgs:
    """Returns the arguments that train a row on all domains, in a folder beside the sweep's."""
    if sweep_dir.name in ("", ".."):
        sweep_dir = sweep_dir.resolve()
    header = row.ranked_runs[0].header
    return replace(
        header.args,
        test_envs=[],
        trial_seed=0,
        seed=0,
        output_dir=f"{sweep_dir}_final",
        metric=header.args.metric if header.metric == row.metric.name else row.metric.name,
        keep_models="best",
        skip_model_save=False,
        task=TrainArgs.task,
        uda_holdout_fraction=0,
    )
