"""Finds each method's matched ERM control, and works out the difference between two rows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from domainbed_ext.reporting.tables.table import Difference, Row
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.storage.states import State


def needs_control(row: Row) -> bool:
    """Says whether a row is that of a trained method other than ERM, and has figures to compare."""
    return bool(row.trial_averages) and row.algorithm != "ERM" and not row.is_derived


def find_control(method: Row, rows: Sequence[Row]) -> Row | None:
    """Returns the ERM row with a method's targets, search, gradient steps and shared settings, if there is one."""
    candidates = [row for row in rows if row.algorithm == "ERM" and row.trial_averages]
    # An ERM row that has the method's style too is the closer control.
    candidates.sort(key=lambda row: row.runs[0].setting.values.get("style", "none") == "none")
    for candidate in candidates:
        is_comparable = candidate.blank == method.blank and bool(candidate.stopped) == bool(method.stopped)
        if is_comparable and _searches_match(method.runs, candidate.runs):
            return candidate
    return None


def describe_shared_settings(control: Row) -> str:
    """Lists the main settings that a control has in common with its method."""
    setting = control.runs[-1].setting
    values = {name: value for name, value in setting.values.items() if name not in (setting.drawn or ())}
    # Not every run records these two.
    values.setdefault("averaging", "ema" if values.get("ema_rate") else "none")
    values.setdefault("lr_schedule", "constant")
    names = ["optimizer", "lr", "batch_size", "averaging", "lr_schedule"]
    names += [name for name in ("lr_warmup", "fourier_mix", "style") if values.get(name) not in (None, 0, "none")]
    return ", ".join(f"{name} {values[name]}" for name in names if name in values)


def difference(row: Row, other: Row) -> Difference | None:
    """Returns a row's mean difference from another over the trials that both have, or None if they share none."""
    return paired_difference(row.trial_averages, other.trial_averages, other.label)


def paired_difference(
    scores: Mapping[int, float], other_scores: Mapping[int, float], other_label: str, level: float = 0.95
) -> Difference | None:
    """Returns the mean difference between two rows' scores by trial, with Student's t interval if there are several.

    The runs of one trial share their split, which is why the trials pair.
    """
    differences = [scores[trial] - other_scores[trial] for trial in scores if trial in other_scores]
    if not differences:
        return None
    if len(differences) == 1:
        return Difference(differences[0], None, other_label)
    from scipy.special import stdtrit  # SciPy is slow to import

    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    quantile = float(stdtrit(len(differences) - 1, (1 + level) / 2))
    return Difference(statistics.fmean(differences), quantile * standard_error, other_label)


def _searches_match(method_runs: Sequence[Run], control_runs: Sequence[Run]) -> bool:
    """Says whether two rows have the same samples, each of them matched, in every trial that both have."""
    method, control = _by_trial_and_sample(method_runs), _by_trial_and_sample(control_runs)
    shared_trials = method.keys() & control.keys()
    for trial in shared_trials:
        if method[trial].keys() != control[trial].keys():
            return False
        for sample, run in method[trial].items():
            control_run = control[trial][sample]
            if run.gradient_steps != control_run.gradient_steps or not run.setting.is_matched_by(control_run.setting):
                return False
    return bool(shared_trials)


def _by_trial_and_sample(runs: Sequence[Run]) -> dict[int, dict[int, Run]]:
    """Returns one run for each trial and sample. Its settings are those of the runs for the other targets."""
    by_trial: dict[int, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        if run.counts or run.state is State.STOPPED:
            by_trial[run.header.args.trial_seed].setdefault(run.header.args.hparams_seed, run)
    return by_trial
