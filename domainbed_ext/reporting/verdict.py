"""The end of a table that is to choose a method: whether it can tell its rows apart, and how to train the choice."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from domainbed_ext.errors import counted
from domainbed_ext.reporting import controls
from domainbed_ext.reporting.table import Closing, Row
from domainbed_ext.runs.arguments import TrainArgs


def recommend(rows: Sequence[Row], complete: bool, sweep_dir: Path) -> Closing:
    """Marks the row with the best average as optimistic."""
    scored = {place: cell.mean for place, row in enumerate(rows) if (cell := row.cells[-1]) and row.trial_averages}
    if not scored:
        return Closing("No row has a figure for each held-out domain, so none is recommended.", [])
    ranked = [rows[place] for place in sorted(scored, key=lambda place: -rows[place].metric.merit(scored[place]))]
    best = ranked[0]
    best.optimistic = len(ranked) > 1
    sentences = ["Runs are missing, so this is provisional."] * (not complete)
    if best.optimistic:
        sentences += [
            _noise(ranked),
            f"{best.label} has the best average. That figure is optimistic, since these same domains chose the row.",
        ]
    else:
        sentences.append(f"Only {best.label} has an average, so nothing is compared.")
    sentences.append(f"To train {best.label} on all domains:")
    return Closing(" ".join(sentences), [_final_arguments(best, sweep_dir).command()])


def _noise(ranked: Sequence[Row]) -> str:
    pairs, clear, tested = list(itertools.combinations(ranked, 2)), [], 0
    for better, worse in pairs:
        # Bonferroni: any pair may be the one that stands out by chance.
        gap = controls.paired_difference(better.trial_averages, worse.trial_averages, "", 1 - 0.05 / len(pairs))
        if gap and gap.margin is not None:
            tested += 1
            if better.metric.merit(gap.mean) > max(gap.margin, _one_image(better)):
                clear.append(f"{better.label} beats {worse.label}")
    if not tested:
        return "With one trial, no difference can be told from noise."
    method = f"paired over trials, at 95% for the {counted(len(pairs), 'pair')} of rows together"
    if not clear:
        return f"No difference between rows is beyond the noise ({method})."
    others = " No other difference is." * (len(clear) < len(pairs))
    return f"Beyond the noise ({method}): {'; '.join(clear)}.{others} A new domain may still rank them otherwise."


def _one_image(row: Row) -> float:
    """What one image of each target is worth. On few images, trials that happen to agree would show no noise."""
    runs = [next(iter(ranking.values()))[0].run for ranking in row.rankings if ranking]
    counts = [
        info.inner_counts[run.header.args.test_envs[0]]
        for run in runs
        if (info := run.header.info) and info.inner_counts
    ]
    return statistics.fmean(100 / n for n in counts) + 1e-9 if counts and row.metric.percent else 0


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
