"""What is said under a table. Each statement comes from the records of the runs in its cells."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from domainbed_ext import datasets
from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting import load
from domainbed_ext.reporting.tables import cautions, labels
from domainbed_ext.reporting.tables.controls import Difference
from domainbed_ext.reporting.tables.presentation import COSTS
from domainbed_ext.reporting.tables.rows import group_by_data
from domainbed_ext.reporting.tables.table import SITES_SHOWN, Row, Table
from domainbed_ext.runs import lineage
from domainbed_ext.runs.header import DOMAINBED_STEPS, UNKNOWN
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import TRAINING_DOMAIN
from domainbed_ext.runs.states import State

PROTOCOLS = {"domainbed": "DomainBed's split", "official": "the dataset's official split"}


def describe(table: Table) -> list[str]:
    rows = [row for row in table.rows if row.shown]
    by = "" if table.metric.name == ACCURACY else f", by {table.metric.title}"
    if not rows:
        return [f"No row has a finished run. Selection: {table.rule}{by}.", *presentation_notes(table)]
    shown = [run for row in rows for run in row.shown]
    rankings = [ranking for row in rows for ranking in row.rankings if ranking]
    draws = _span(
        len(choices) + len(row.stopped_in(target, trial))
        for row in [row for row in rows if not row.is_derived] or rows
        for target, ranking in enumerate(row.rankings)
        for trial, choices in ranking.items()
    )
    cell = f"the {table.metric.heading} of one trial"
    if max(map(len, rankings)) > 1:
        cell = f"the mean {table.metric.heading} over trials +/- their population deviation / sqrt(trials)"
    others = {c[0].tested.description for ranking in rankings for c in ranking.values() if c[0].tested}
    protocol = _by_row(rows, _split if others else lambda run: f"{_split(run)}, tested on {_tested_part(run)}")
    notes = [
        f"Protocol: {protocol}. Selection: {table.rule}{by}{_pooling(table, rows)}.",
        f"Data: {_data(shown)}. Test images: {_test_sizes(table, rows)}.",
        f"Backbone: {_by_row(rows, labels.backbone_of)}. Precision: {_by_row(rows, _precision)}.",
        f"Steps: {_by_row(rows, _steps)}.",
        f"Trials: {_span(map(len, rankings))}. Hyperparameter samples per trial: {draws}.",
        f"A cell is {cell}{'' if table.metric.higher_is_better else '; lower is better'}.",
    ]
    if table.folds:
        each = " --csv has every site." * (len(table.columns) - 1 > SITES_SHOWN)
        notes.append(
            f"The {len(table.columns) - 1:,} sites were held out in {table.folds} folds. Avg is the mean over the "
            f"sites, and the worst site is that with the worst mean over trials.{each}"
        )
    if others:
        notes.append(
            f"Each cell's selected model is scored on {_either(others)}, in place of its target's test images."
        )
    if any(run.header.hparams.get("domains_per_batch") for run in shown):
        sampled = _by_row(rows, lambda run: str(run.header.hparams.get("domains_per_batch") or "all"))
        notes.append(f"Source domains in each step: {sampled}.")
    if any(run.header.trained_part for run in shown):
        notes.append(f"Trained: {_by_row(rows, lambda run: run.header.trained_part or 'the whole backbone')}.")
    if left_out := [run.header.info.left_out_of_sources or 0 for run in shown if run.header.info]:
        notes += [f"Source images left out of a run, since their group is in its target too: {_span(left_out)}."] * any(
            left_out
        )
    if any(run.header.info and run.header.info.init_from for run in shown):
        notes.append(f"Started from: {_by_row(rows, _start)}.")
    notes += _style_notes(rows) + _derived_notes(rows) + _halving_notes(table, rows)
    if any(run.header.info and run.header.hparams.get("averaging") == "swad" for run in shown):
        notes.append(
            "SWAD averages the window of the paper's Algorithm 1. Its authors' code also takes in up to three earlier "
            "evaluations, counts one twice and can end sooner, so their figures may differ."
        )
    if chosen := [row.label for row in rows if any(run.header.hparams.get("swad_final") is False for run in row.shown)]:
        notes.append(f"For {labels.listed(chosen)} a checkpoint was selected, where SWAD's authors take the last.")
    if drawn := sorted({name for run in shown for name in run.drawn_with_effect}):
        notes.append(f"The samples differ in {', '.join(drawn)}.")
    if theirs := sum(not run.header.info for run in shown):
        notes.append(f"DomainBed's own train, or a fork's, made {theirs:,} of the {len(shown):,} runs.")
    if ignored := sorted({name for run in shown for name in load.passed_over(run)}):
        notes.append(f"Arguments taken for the names of a run or a machine, and not compared: {', '.join(ignored)}.")
    notes += cautions.about(table, rows) + _control_notes(rows, table.baseline_is_control)
    return notes + presentation_notes(table)


def presentation_notes(table: Table) -> list[str]:
    notes = []
    if baseline := next((row.against_baseline.control for row in table.rows if row.against_baseline), None):
        interval = _how_certain(row.against_baseline for row in table.rows)
        notes.append(
            f'vs. baseline: over the targets shown, the mean difference from "{baseline}", whatever its settings'
            f"{interval}"
        )
    if headings := {heading for row in table.rows for heading in row.costs}:
        devices = _either(r.header.info.device if r.header.info else UNKNOWN for row in table.rows for r in row.shown)
        meanings = " ".join(cost.meaning for cost in COSTS.values() if cost.heading in headings)
        notes.append(f"{meanings} The runs were on: {devices}.")
    if table.left_out_rows:
        notes.append(f"Not shown: {counted(table.left_out_rows, 'further row')}.")
    return notes


def data_of(run: Run) -> str:
    info = run.header.info
    if run.header.is_foreign or info is None:
        return UNKNOWN
    return f"{sum(info.counts):,} images in {len(info.counts)} domains, fingerprint {run.header.identity.data}"


def _data(runs: Sequence[Run]) -> str:
    """Format 1 gave the same data another fingerprint, which must not read as other data."""
    described = [UNKNOWN] * any(not run.header.info for run in runs)
    for same in group_by_data(run for run in runs if run.header.info):
        exact = [run for run in same if run.header.identity.data.content]
        text = _either(map(data_of, exact or same))
        if exact and len(exact) < len(same):
            text += f" ({len(same) - len(exact):,} of {len(same):,} runs recorded only its classes and file sizes)"
        described.append(text)
    return _either(described)


def _split(run: Run) -> str:
    args, info = run.header.args, run.header.info
    if run.header.protocol != "official" or info is None:
        return "a seeded split by group" if info and info.grouped else PROTOCOLS["domainbed"]
    dataset_class = datasets.find_dataset_class(args.dataset)
    split = PROTOCOLS["official"]
    if args.dataset == datasets.Manifest.__name__:
        split = "the manifest's split"
        if info.stand_in_holdout:
            split += f" (a domain with no val rows validates on a seeded {info.stand_in_holdout:.0%} of its train rows)"
    elif info.stand_in_domains:
        split += f" (a source without one validates on a seeded {info.stand_in_holdout:.0%})"
    elif info.stand_in_holdout:
        split = f"a seeded split with {info.stand_in_holdout:.0%} for validation, in place of the official one"
    elif info.stand_in_holdout is None and getattr(dataset_class, "OFFICIAL_FALLBACK_HOLDOUT", True):
        split = f"the official split or a seeded stand-in ({UNKNOWN} which)"
    return split


def _tested_part(run: Run) -> str:
    args, info = run.header.args, run.header.info
    if run.header.protocol != "official" or info is None:
        share = (1 - args.holdout_fraction) * (1 - args.uda_holdout_fraction)
        return f"{'about ' if info and info.grouped else ''}{share:.0%} of the target"
    target = args.test_envs[0]
    tested = _tested(run, target)
    if tested == info.counts[target]:
        return f"all of the target{getattr(datasets.find_dataset_class(args.dataset), 'OFFICIAL_TEST_REMARK', '')}"
    if tested == info.validation_counts[target]:
        return "the target's own test list"
    return f"{f'{tested / info.counts[target]:.0%}' if tested else 'an unknown share'} of the target"


def _tested(run: Run, env: int) -> int | None:
    args, info = run.header.args, run.header.info
    if info and info.inner_counts:
        return info.inner_counts[env]
    if run.header.is_foreign or info is None or args.uda_holdout_fraction:
        return None
    # Format 1 did not count them, but they follow from the counts that it has.
    if run.header.protocol != "official":
        return info.counts[env] - info.validation_counts[env]
    on_validation = getattr(datasets.find_dataset_class(args.dataset), "OFFICIAL_TEST_IS_VAL", None)
    return None if on_validation is None else (info.validation_counts if on_validation else info.counts)[env]


def _test_sizes(table: Table, rows: Sequence[Row]) -> str:
    sizes = {}
    for env, name in enumerate(table.columns[:-1]):
        best = [choices[0] for row in rows for choices in row.rankings[env].values()]
        found = {choice.tested.images if choice.tested else _tested(choice.run, env) for choice in best}
        if found:
            sizes[name] = " or ".join([*(f"{n:,}" for n in sorted(filter(None, found))), *[UNKNOWN] * (None in found)])
    return (
        UNKNOWN
        if set(sizes.values()) == {UNKNOWN}
        else examples([f"{size} of {name}" for name, size in sizes.items()], SITES_SHOWN)
    )


def _pooling(table: Table, rows: Sequence[Row]) -> str:
    pooled = [
        row for row in rows if any(r.header.info and r.header.hparams.get("validation") == "pooled" for r in row.shown)
    ]
    if not pooled or not table.rule.startswith("training"):
        return ""
    how = "pooled over the source domains" if table.metric.name == ACCURACY else "with domains weighted by their images"
    return f", {how}" + ("" if len(pooled) == len(rows) else f" for {labels.listed([row.label for row in pooled])}")


def _style_notes(rows: Sequence[Row]) -> list[str]:
    """Where a style is not what its name leads one to expect."""

    def unusual(run: Run) -> str | None:
        hparams, restyled = run.header.hparams, run.header.info and run.header.info.restyled
        if restyled is None or hparams.get("style", "none") == "none":
            return None
        if not restyled:
            return "off"
        return f"after {', '.join(restyled)}" if run.header.trained_part else None

    found = [row for row in rows if any(map(unusual, row.shown))]
    places = "; ".join(
        f"{_either(filter(None, map(unusual, row.shown)))} for {labels.listed([row.label])}" for row in found
    )
    return [f"The alignment or mixing of styles is {places}."] if found else []


def _derived_notes(rows: Sequence[Row]) -> list[str]:
    notes = []
    for row in rows:
        if not (made := [run.header.lineage for run in row.shown if run.header.lineage]):
            continue
        models, parents = _span(own.models for own in made), _span(len(own.parents) for own in made)
        if row.algorithm == lineage.ENSEMBLE:
            notes.append(f"{row.label} takes {models} models for each prediction, and averages their probabilities.")
        elif row.algorithm == lineage.SOUP:
            chosen = f", chosen from {parents} by source validation" * row.shown[0].header.hparams["greedy"]
            notes.append(
                f"{row.label} is one model, with the mean weights of {models} run{'s' * (models != '1')}{chosen}."
            )
        else:
            how = "all at once, which T3A's authors do not" if row.is_offline else "batch by batch"
            notes.append(
                f"{row.label} adapted its class prototypes to the target's unlabelled test images, {how}. "
                f"Across its cells, the sources chose {_either(own.choice or '' for own in made)} for each class."
            )
    return notes


def _halving_notes(table: Table, rows: Sequence[Row]) -> list[str]:
    if not (halved := [row for row in rows if row.stopped]):
        return []

    def counts(some: Iterable[Row]) -> str:
        return "; ".join(f"{len(r.stopped):,} of {len(r.runs):,} runs of {labels.listed([r.label])}" for r in some)

    notes = []
    if launched := [row for row in halved if any(run.state is State.STOPPED for run in row.stopped)]:
        notes.append(f"The search was halved: source validation stopped {counts(launched)} early.")
    if replayed := [row for row in halved if not any(run.state is State.STOPPED for run in row.stopped)]:
        notes.append(
            "Halving is replayed from the records of the whole search: source validation would have stopped "
            f"{counts(replayed)} early."
        )
    by = {run.header.args.metric for row in halved for run in row.stopped if not run.finished} - {table.metric.name}
    if table.rule != TRAINING_DOMAIN.name or by:
        notes.append(
            f"{cautions.WARNING} this table selects otherwise than halving did, but only among the runs that it kept, "
            "so its figures are not those of the whole search."
        )
    return notes


def _start(run: Run) -> str:
    parent = run.header.info and run.header.info.init_from
    return f"a model that was trained on {examples(parent.sources)}" if parent else "the backbone's weights"


def _precision(run: Run) -> str:
    return run.header.info.precision if run.header.info else UNKNOWN


def _steps(run: Run) -> str:
    if run.header.lineage:
        return "none of its own"
    info, args, steps = run.header.info, run.header.args, run.steps or 0
    default = info.default_steps if info else DOMAINBED_STEPS
    # A control's length is set by its method, and is no departure.
    is_control = "optimizer" in run.setting.chosen and args.algorithm == "ERM"
    remarks = [counted(info.gradient_steps, "gradient step")] if info and info.gradient_steps != steps else []
    if steps != default and not is_control:
        remarks.append(f"the default is {default:,}" if info or args.steps else "up to the last record")
    return f"{steps:,}" + (f" ({'; '.join(remarks)})" if remarks else "")


def _either(values: Iterable[str]) -> str:
    return " and ".join(sorted(set(values)))


def _by_row(rows: Sequence[Row], value_of: Callable[[Run], str]) -> str:
    by_value = defaultdict(list)
    for row in rows:
        by_value[_either(map(value_of, row.shown))].append(row.label)
    if len(by_value) == 1:
        return next(iter(by_value))
    return "; ".join(f"{value} for {labels.listed(names)}" for value, names in by_value.items())


def _span(numbers: Iterable[int]) -> str:
    found = set(numbers)
    return str(min(found)) if len(found) == 1 else f"{min(found)} to {max(found)}"


def _how_certain(differences: Iterable[Difference | None]) -> str:
    """Returns the end of a sentence that explains a column of differences."""
    if any(difference and difference.margin is not None for difference in differences):
        return ", with a 95% t interval over paired trials."
    return ". One trial cannot tell a difference from chance, so there is no interval."


def _control_notes(rows: Sequence[Row], is_baseline: bool) -> list[str]:
    methods = [row for row in rows if row.algorithm != "ERM" and row.trial_averages and not row.is_derived]
    notes = []
    controls = defaultdict(list)
    for row in methods:
        if row.against_control:
            controls[row.against_control.control, row.shared_with_control].append(row.label)
    pairs = "; ".join(f'"{name}" for {labels.listed(own)}: {shared}' for (name, shared), own in controls.items())
    if is_baseline:
        notes.append(f"The baseline is a matched control, with the same gradient steps and shared settings ({pairs}).")
    elif controls:
        notes.append(
            "vs. control: over the targets shown, the mean difference from ERM with the same gradient steps and all "
            f"the settings that the two share ({pairs}){_how_certain(row.against_control for row in methods)}"
        )
    if unmatched := [row.label for row in methods if not row.against_control]:
        notes.append(f"No finished ERM row has the gradient steps and shared settings of {labels.listed(unmatched)}.")
    return notes
