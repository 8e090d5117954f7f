"""Finds each method's matched ERM control, and works out the difference between two rows."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from domainbed_ext.errors import counted
from domainbed_ext.reporting.tables.table import Difference, Row
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.storage.states import State

_OTHER_SAMPLES = "a trial has other random samples"


def needs_control(row: Row) -> bool:
    """Says whether a row is that of a trained method other than ERM, and has figures to compare."""
    return bool(row.trial_averages) and row.algorithm != "ERM" and row.is_trained


def find_control(method: Row, rows: Sequence[Row]) -> Row | None:
    """Returns the ERM row with a method's targets, search, gradient steps and shared settings, if there is one."""
    return next((row for row in _candidates(method, rows) if not _mismatches(method, row)), None)


def describe_nearest(method: Row, rows: Sequence[Row]) -> str | None:
    """Says how the ERM row that comes nearest to being a method's control differs, or None if there is no ERM row."""
    mismatches = {row: _mismatches(method, row) for row in _candidates(method, rows)}
    if not mismatches:
        return None
    nearest = min(mismatches, key=lambda row: len(mismatches[row]))
    return f'the nearest is "{nearest.label}", where {"; ".join(mismatches[nearest])}'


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


def add_differences(row: Row) -> None:
    """Gives a row its mean differences from its control and its baseline, over the trials that it shares with each."""
    row.against_control, row.against_baseline = (
        paired_difference(row.trial_averages, other.trial_averages, other.label) if other else None
        for other in (row.control, row.baseline)
    )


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


def _candidates(method: Row, rows: Sequence[Row]) -> list[Row]:
    """Returns the ERM rows that have a method's targets and at least one figure.

    A row that has a style too is the closer match, so it comes first.
    """
    candidates = [row for row in rows if row.algorithm == "ERM" and row.ranked_runs and row.blank == method.blank]
    return sorted(candidates, key=lambda row: row.runs[0].setting.values.get("style", "none") == "none")


def _mismatches(method: Row, control: Row) -> list[str]:
    """Returns a phrase for each thing that keeps an ERM row from being a method's control."""
    method_runs, control_runs = _by_trial_and_sample(method.runs), _by_trial_and_sample(control.runs)
    phrases = []
    if not method.trial_averages.keys() & control.trial_averages.keys():
        phrases.append("none of the method's trials is finished")
    if bool(control.stopped) != bool(method.stopped) and control.sample_count > 1:
        phrases.append("the search was halved" if control.stopped else "the search was not halved")
    by_trial = (
        _search_mismatches(runs, control_runs[trial]) for trial, runs in method_runs.items() if trial in control_runs
    )
    return phrases + next(filter(None, by_trial), [])


def _search_mismatches(method: Mapping[int, Run], control: Mapping[int, Run]) -> list[str]:
    """Compares two rows' runs of one trial, by sample. Each run needs a match in the other row.

    A control may have fewer points in its grid, since it searches only the settings that it shares with the method.
    """

    def nearest(pairs: Iterable[tuple[Run, Run]]) -> list[str]:
        found = []
        for run, other in pairs:
            if run.header.args.hparams_seed == other.header.args.hparams_seed:
                found.append(_run_mismatches(run, other))
                if not found[-1]:
                    break
        return min(found, key=len, default=[_OTHER_SAMPLES])

    of_method = (nearest((run, other) for other in control.values()) for run in method.values())
    of_control = (nearest((run, other) for run in method.values()) for other in control.values())
    phrases = next(filter(None, itertools.chain(of_method, of_control)), [])
    if phrases and len(method) != len(control):
        phrases = [phrase for phrase in phrases if phrase != _OTHER_SAMPLES]
        phrases.insert(0, f"a trial has {counted(len(control), 'sample')}, not {len(method):,}")
    return phrases


def _run_mismatches(method: Run, control: Run) -> list[str]:
    """Describes the shared settings in which two runs differ. Not every step of a method moves the features."""
    values = control.setting.values
    names = [name for name in method.setting.differences(control.setting) if name in values and name != "steps"]
    # A style is part of what a method adds to ERM.
    if values.get("style") == "none" and "style" in names:
        names.remove("style")
    phrases = control.setting.describe_differences(method.setting, names)
    if method.gradient_steps != control.gradient_steps:
        phrases.append(f"the gradient steps are {control.gradient_steps or 0:,}, not {method.gradient_steps or 0:,}")
    return phrases


def _by_trial_and_sample(runs: Sequence[Run]) -> dict[int, dict[int, Run]]:
    """Returns one run for each trial and sample. Its settings are those of the runs for the other targets."""
    by_trial: dict[int, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        if run.counts or run.state is State.STOPPED:
            by_trial[run.header.args.trial_seed].setdefault(run.sample, run)
    return by_trial
