"""What is said under a table, so that its figures cannot be misread."""

import json
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from domainbed_ext import datasets
from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting import validation
from domainbed_ext.reporting.runs import Run
from domainbed_ext.reporting.table import Row, Table
from domainbed_ext.training.arguments import TrainArgs, flag

PROTOCOLS = {"domainbed": "DomainBed's split", "official": "the dataset's official split"}
WARNING = "Warning:"
FORMULA = "A cell is the mean accuracy (%) over trials +/- their population deviation / sqrt(trials)."
# Of the best source validation accuracy on the same domains. Above a half, to catch chance on two classes.
_FAILED_TO_TRAIN = 0.6


def describe(table: Table) -> list[str]:
    rows = [row for row in table.rows if row.runs]
    finished = [run for row in rows for run in row.runs if run.problem is None]
    notes = [f"Protocol: {_protocol(table.protocol, finished)}. Selection: {table.rule}{_pooling(table, finished)}."]
    if not rows:
        return notes
    notes.append(f"Backbone: {_by_row(rows, lambda row: row.runs[0].row_key.backbone)}.")
    notes.append(f"Steps: {_by_row(rows, _steps)}.")
    rankings = [ranking for row in rows for ranking in row.rankings if ranking]
    if rankings:
        draws = _span(len(choices) for ranking in rankings for choices in ranking.values())
        notes.append(f"Trials: {_span(map(len, rankings))}. Hyperparameter draws per trial: {draws}.")
        notes.append(FORMULA if max(map(len, rankings)) > 1 else "A cell is the accuracy (%) of one trial.")
    if len({row.runs[0].row_key.backbone for row in rows}) > 1:
        notes.append(f"{WARNING} the rows have different backbones, so they do not compare the methods alone.")
    if theirs := sum(not run.header.info for run in finished):
        notes.append(f"DomainBed's own train made {theirs:,} of the {len(finished):,} runs.")
    return notes + _data_warnings(finished) + _training_warnings(rows) + _control_notes(rows)


def has_warning(table: Table) -> bool:
    return any(note.startswith(WARNING) for note in table.notes)


def _protocol(protocol: str, runs: Sequence[Run]) -> str:
    if protocol == "official":
        return PROTOCOLS[protocol]
    fractions = {run.header.args.holdout_fraction for run in runs}
    return PROTOCOLS[protocol] + (f", tested on {1 - min(fractions):.0%} of the target" if len(fractions) == 1 else "")


def _pooling(table: Table, runs: Sequence[Run]) -> str:
    pooled = runs and all(run.header.hparams.get("validation") == "pooled" and run.header.info for run in runs)
    return ", pooled over the source domains" if pooled and table.rule.startswith("training") else ""


def _steps(row: Row) -> str:
    header = row.runs[0].header
    dataset_class = datasets.find_dataset_class(header.args.dataset)
    default = header.info.get("default_steps") or (dataset_class.N_STEPS if dataset_class else header.steps)
    # A control's length is set by its method, and is no departure.
    is_control = "optimizer" in header.args.overrides and header.args.algorithm == "ERM"
    return f"{header.steps:,}" + ("" if header.steps == default or is_control else f" (the default is {default:,})")


def _by_row(rows: Sequence[Row], value_of: Callable[[Row], str]) -> str:
    labels = defaultdict(list)
    for row in rows:
        labels[value_of(row)].append(row.label)
    if len(labels) == 1:
        return next(iter(labels))
    return "; ".join(f"{value} for {', '.join(names)}" for value, names in labels.items())


def _span(numbers: Iterable[int]) -> str:
    found = set(numbers)
    return str(min(found)) if len(found) == 1 else f"{min(found)} to {max(found)}"


def _data_warnings(runs: Sequence[Run]) -> list[str]:
    copies = defaultdict(list)
    for run in runs:
        if run.header.info:
            copies[run.header.info["fingerprint"], tuple(run.header.info["counts"])].append(run.folder.name)
    warnings = []
    if len(copies) > 1:
        seen = [
            f"{sum(counts):,} images (fingerprint {fingerprint}) in {examples(folders, 2)}"
            for (fingerprint, counts), folders in copies.items()
        ]
        warnings.append(f"{WARNING} the runs saw different data: {'; '.join(seen)}.")
    dataset_class = datasets.find_dataset_class(runs[0].header.args.dataset) if runs else None
    if dataset_class and issubclass(dataset_class, datasets.Benchmark):
        for counts in sorted({counts for _, counts in copies}):
            if differences := dataset_class.count_notes(list(counts)):
                warnings.append(f"{WARNING} this is not the published data. {' '.join(differences)}")
    return warnings


def _training_warnings(rows: Sequence[Row]) -> list[str]:
    """A network can collapse with a finite loss. Its run counts, and would make the other rows look good."""
    best: dict[frozenset[int], float] = defaultdict(float)
    shown = []
    for row in rows:
        winners = {choices[0].run.folder: choices[0].run for ranking in row.rankings for choices in ranking.values()}
        for run in winners.values():
            accuracy = validation.select_record(run.header, run.records)[1]
            held_out = frozenset(run.header.args.test_envs)
            best[held_out] = max(best[held_out], accuracy)
            shown.append((row, run, held_out, accuracy))
    failed = [
        f"{row.label} (target {' and '.join(run.environments[env] for env in sorted(held_out))}, "
        f"trial {run.header.args.trial_seed}: {accuracy:.1%} against {best[held_out]:.1%})"
        for row, run, held_out, accuracy in shown
        if accuracy < _FAILED_TO_TRAIN * best[held_out]
    ]
    if not failed:
        return []
    return [
        f"{WARNING} the cells include {counted(len(failed), 'run')} that may have failed to train, with a source "
        f"validation accuracy far below the best on the same domains: {examples(failed)}."
    ]


def _control_notes(rows: Sequence[Row]) -> list[str]:
    methods = [row for row in rows if row.runs[0].header.args.algorithm != "ERM" and row.cells[-1]]
    notes = []
    controls = defaultdict(list)
    for row in methods:
        if row.against_control:
            controls[row.against_control.control].append(row.label)
    if controls:
        pairs = "; ".join(f'"{control}" for {", ".join(labels)}' for control, labels in controls.items())
        notes.append(
            "vs. control: the average's difference from ERM with the same optimiser, batch, gradient steps and "
            f"averaging ({pairs}), with a 95% t interval over paired trials."
        )
    if unmatched := [row.label for row in methods if not row.against_control]:
        notes.append(f"No finished ERM row has the optimiser, batch, steps and averaging of {', '.join(unmatched)}.")
    return notes


def launch_command(flags: Sequence[str], sweep_dir: Path, package: str = "domainbed_ext") -> str:
    return shlex.join(["python", "-m", f"{package}.scripts.sweep", "launch", *flags, *flag("output_dir", sweep_dir)])


def fill_command(runs: Sequence[Run], trials: int, sweep_dir: Path, pairs: bool) -> str:
    """The launch that runs what a row lacks. Finished jobs are recognised, and not run again."""
    args = runs[0].header.args
    draws = [run.header.args.hparams_seed for run in runs]
    values = {"datasets": args.dataset, "algorithms": args.algorithm, "n_trials": trials, "n_hparams": max(draws) + 1}
    if min(draws):
        values["n_hparams_from"] = min(draws)
    if not pairs:
        values["single_test_envs"] = True
    defaults = TrainArgs()
    for name in (
        "data_dir",
        "steps",
        "hparams",
        "checkpoint_freq",
        "holdout_fraction",
        "task",
        "uda_holdout_fraction",
        "plugins",
    ):
        if getattr(args, name) != getattr(defaults, name):
            values[name] = getattr(args, name)
    flags = [word for name, value in values.items() for word in flag(name, value)]
    if runs[0].header.info or datasets.find_dataset_class(args.dataset):
        return launch_command(flags, sweep_dir)
    return launch_command([*flags, "--command_launcher", "local"], sweep_dir, "domainbed")


def distinguishing_labels(groups: Sequence[Sequence[Run]]) -> tuple[list[str], list[str]]:
    """A label for each row's runs, with just the settings in which rows differ; and the settings that all share."""
    attributes = [_attributes(runs[0]) for runs in groups]
    shared = [item for item in attributes[0] if all(item in others for others in attributes)]
    labels = []
    for runs, own in zip(groups, attributes, strict=True):
        key = runs[0].row_key
        details = [item for item in own if item not in shared]
        # Each algorithm has its own usual length, which the notes give.
        namesakes = [
            other[0].row_key.setting for other in groups if other[0].header.args.algorithm == key.setting.algorithm
        ]
        if any(setting.steps != key.setting.steps for setting in namesakes):
            details.append(counted(key.setting.steps, "step"))
        if any(other[0].row_key.backbone != key.backbone for other in groups):
            details.append(key.backbone)
        labels.append(key.setting.algorithm + (f" ({', '.join(details)})" if details else ""))
    return labels, shared


def _attributes(run: Run) -> list[str]:
    setting, defaults = run.row_key.setting, TrainArgs()
    values = {name: value for name, value in json.loads(setting.overrides).items() if name != "split"}
    if "weights" in values:  # a path of one machine; the backbone's description names the file
        values["weights"] = Path(str(values["weights"])).name
    for name in ("checkpoint_freq", "holdout_fraction", "task", "uda_holdout_fraction"):
        if getattr(setting, name) != getattr(defaults, name):
            values[name] = getattr(setting, name)
    return [f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values.items()]
