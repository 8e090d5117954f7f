"""The end of a table that is to choose a method: whether it can tell its rows apart, and how to train the choice."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting.load import environments
from domainbed_ext.reporting.tables import controls
from domainbed_ext.reporting.tables.table import Closing, Row
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import FEW_IMAGES

# Below this, over all held-out domains, nothing is recommended.
_LEAST_IMAGES = 20


def recommend(rows: Sequence[Row], complete: bool, sweep_dir: Path) -> Closing:
    """Marks the row with the best average as optimistic. Small domains are pooled, or else left out of the choice."""
    scored = [row for row in rows if row.cells[-1] and row.trial_averages]
    if not scored:
        return Closing("No row has a figure for each held-out domain, so none is recommended.", [])
    if len(scored) > 1 and len(set.intersection(*(set(row.trial_averages) for row in scored))) < 2:
        return Closing("One trial cannot tell the rows apart, so none is recommended. Finish two trials or more.", [])
    images = _test_images(scored[0])
    if sum(images.values()) < _LEAST_IMAGES:
        total = counted(sum(images.values()), "test image")
        return Closing(f"The held-out domains have {total} in all, which is too few to recommend a row.", [])
    pools, remark = _pools(images, scored[0].shown[0])
    averages = {row.label: _trial_averages(row, pools, images) for row in scored}
    ranked = sorted(scored, key=lambda row: -row.metric.merit(statistics.fmean(averages[row.label].values())))
    best = ranked[0]
    best.optimistic = len(ranked) > 1
    sentences = ["Runs are missing, so this is provisional."] * (not complete) + remark
    if best.optimistic:
        # On few images, trials that happen to agree would show no noise.
        one_image = statistics.fmean(100 * len(pool) / sum(images[env] for env in pool) for pool in pools)
        sentences += [
            _noise(ranked, averages, one_image + 1e-9 if best.metric.percent else 0),
            f"{best.label} has the best average. That figure is optimistic, since these same domains chose the row.",
        ]
    else:
        sentences.append(f"Only {best.label} has an average, so nothing is compared.")
    sentences.append(f"To train {best.label} on all domains:")
    return Closing(" ".join(sentences), [_final_arguments(best, sweep_dir).command()])


def _test_images(row: Row) -> dict[int, int]:
    """By target."""
    infos = {
        env: next(iter(ranking.values()))[0].run.header.info for env, ranking in enumerate(row.rankings) if ranking
    }
    return {env: (info.inner_counts or info.counts)[env] if info else FEW_IMAGES for env, info in infos.items()}


def _pools(images: Mapping[int, int], run: Run) -> tuple[list[list[int]], list[str]]:
    """The sets of targets that each count once in the choice, and a sentence on the small ones."""
    large, small = [[env] for env in images if images[env] >= FEW_IMAGES], [e for e in images if images[e] < FEW_IMAGES]
    if not small:
        return large, []
    named = examples([f"{environments(run)[env]} ({images[env]:,})" for env in small], 12)
    is_pooled = not large or sum(images[env] for env in small) >= FEW_IMAGES
    fate = "count together as one domain in" if is_pooled else "are left out of"
    return large + [small] * is_pooled, [f"The few test images of {named} {fate} this choice."]


def _trial_averages(row: Row, pools: list[list[int]], images: Mapping[int, int]) -> dict[int, float]:
    def pooled(pool: list[int], trial: int) -> float:
        scores = [row.metric.in_tables(row.rankings[env][trial][0].test) for env in pool]
        return statistics.fmean(scores, [images[env] for env in pool])

    return {trial: statistics.fmean(pooled(pool, trial) for pool in pools) for trial in row.trial_averages}


def _noise(ranked: Sequence[Row], averages: Mapping[str, dict[int, float]], least_gap: float) -> str:
    pairs, clear = list(itertools.combinations(ranked, 2)), []
    for better, worse in pairs:
        # Bonferroni: any pair may be the one that stands out by chance.
        gap = controls.paired_difference(averages[better.label], averages[worse.label], "", 1 - 0.05 / len(pairs))
        assert gap is not None and gap.margin is not None
        if better.metric.merit(gap.mean) > max(gap.margin, least_gap):
            clear.append(f"{better.label} beats {worse.label}")
    method = f"paired over trials, at 95% for the {counted(len(pairs), 'pair')} of rows together"
    if not clear:
        return f"No difference between rows is beyond the noise ({method})."
    others = " No other difference is." * (len(clear) < len(pairs))
    return f"Beyond the noise ({method}): {'; '.join(clear)}.{others} A new domain may still rank them otherwise."


def _final_arguments(row: Row, sweep_dir: Path) -> TrainArgs:
    named = sweep_dir if sweep_dir.name not in ("", "..") else sweep_dir.resolve()
    return replace(
        row.shown[0].header.args,
        test_envs=[],
        trial_seed=0,
        seed=0,
        output_dir=f"{named}_final",
        metric=row.metric.name,
        keep_models="best",
        skip_model_save=False,
        task=TrainArgs.task,
        uda_holdout_fraction=0,
    )
