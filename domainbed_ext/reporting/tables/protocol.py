"""Says how a table's figures were made: in at most four lines, and then in detail.

Each statement comes from the records of the runs in the table's cells.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from domainbed_ext import datasets
from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting.grouping import group_by_data
from domainbed_ext.reporting.labels import backbone_of, join_labels
from domainbed_ext.reporting.tables.controls import describe_shared_settings
from domainbed_ext.reporting.tables.costs import cost_columns
from domainbed_ext.reporting.tables.note import RANK_LEGEND, Note, detail, protocol_line
from domainbed_ext.reporting.tables.table import MAX_SITE_COLUMNS, Row, Table
from domainbed_ext.runs import lineage
from domainbed_ext.runs.formats.foreign import UNKNOWN
from domainbed_ext.runs.identity import as_text
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import TRAINING_DOMAIN

# By protocol, in the order of their tables.
SPLIT_NAMES = {"domainbed": "DomainBed's split", "official": "the dataset's official split"}
# If more rows than this share a value, a sentence calls them "the other rows".
_MAX_ROWS_NAMED = 3


def protocol_notes(table: Table, shared_settings: Sequence[str]) -> list[Note]:
    """Returns the lines of a table's protocol, and its details."""
    rows = table.rows_with_figures
    if not rows:
        return [protocol_line(["No row has a finished run.", _selection(table, rows)])] if table.rows else []

    lines = [
        list(_split_and_selection(table, rows)),
        list(_network_and_length(rows, shared_settings)),
        list(_trials_and_cells(table, rows)),
        list(further_columns(table)),
    ]
    notes = [protocol_line(sentences) for sentences in lines if sentences]
    notes += [detail(text) for text in _details(table, rows)]
    if table.ranked:
        notes.append(RANK_LEGEND)
    return notes


def describe_by_row(rows: Sequence[Row], describe: Callable[[Run], str]) -> str:
    """Describes the rows' runs. If the descriptions differ, each is followed by the rows that it applies to."""
    return _list_by_row({row: join_distinct(map(describe, row.ranked_runs)) for row in rows})


def _list_by_row(values: Mapping[Row, str]) -> str:
    """Returns the one value that all rows have, or else each value with the rows that have it."""
    labels_by_value = defaultdict(list)
    for row, value in values.items():
        labels_by_value[value].append(row.label)
    if len(labels_by_value) == 1:
        return next(iter(labels_by_value))

    parts = {value: f"{value} for {join_labels(labels)}" for value, labels in labels_by_value.items()}
    commonest = max(labels_by_value, key=lambda value: len(labels_by_value[value]))
    if len(labels_by_value[commonest]) <= _MAX_ROWS_NAMED:
        return "; ".join(parts.values())
    del parts[commonest]
    return "; ".join([*parts.values(), f"{commonest} for the other rows"])


def join_distinct(texts: Iterable[str]) -> str:
    """Joins the distinct texts with "and"."""
    return " and ".join(sorted(set(texts)))


def describe_range(numbers: Iterable[int]) -> str:
    """Returns "3" if all numbers are 3, and otherwise their range, such as "1 to 3"."""
    distinct = set(numbers)
    return str(min(distinct)) if len(distinct) == 1 else f"{min(distinct)} to {max(distinct)}"


def describe_data(run: Run) -> str:
    """Describes the size and the fingerprint of a run's data."""
    counts = run.header.info.counts
    if not counts:
        return UNKNOWN
    return f"{sum(counts):,} images in {len(counts)} domains, fingerprint {run.header.identity.data}"


# The first line


def _split_and_selection(table: Table, rows: Sequence[Row]) -> Iterator[str]:
    is_rescored = any(choice.tested for row in rows for target in row.held_out for choice in row.winners(target))

    def describe(run: Run) -> str:
        return _split(run) if is_rescored else f"{_split(run)}, tested on {_tested_part(run)}"

    yield f"Protocol: {describe_by_row(rows, describe)}."
    yield _selection(table, rows)
    unused_counts = [run.header.info.left_out_of_sources for row in rows for run in row.ranked_runs]
    if any(unused_counts):
        counts = describe_range(unused_counts)
        yield f"Source images left out of a run, since their group or a copy is in its target too: {counts}."
    if table.folds:
        yield f"The {len(table.columns) - 1:,} sites were held out in {table.folds} folds."


def _split(run: Run) -> str:
    """Describes how a run's data was split."""
    info, dataset = run.header.info, run.header.args.dataset
    if run.header.protocol != "official":
        return "a seeded split by group" if info.grouped else SPLIT_NAMES["domainbed"]

    holdout = info.stand_in_holdout
    if dataset == datasets.Manifest.__name__:
        stand_in = (
            f" (a domain with no val rows validates on a seeded {holdout:.0%} of its train rows)" if holdout else ""
        )
        return f"the manifest's split{stand_in}"
    name = "the data's own split" if dataset == datasets.ImageFolder.__name__ else SPLIT_NAMES["official"]
    if info.stand_in_domains:
        return f"{name} (a source without one validates on a seeded {holdout:.0%})"
    if holdout:
        return f"a seeded split with {holdout:.0%} for validation, in place of the official one"
    if holdout is None:
        return f"the official split or a seeded stand-in ({UNKNOWN} which)"
    return name


def _tested_part(run: Run) -> str:
    """Describes the part of the target that a run was tested on."""
    args, info = run.header.args, run.header.info
    if run.header.protocol != "official":
        share = (1 - args.holdout_fraction) * (1 - args.uda_holdout_fraction)
        return f"about {share:.0%} of the target" if info.grouped else f"{share:.0%} of the target"

    target = args.test_envs[0]
    tested = info.inner_counts[target]
    if tested == info.counts[target]:
        remark = getattr(datasets.find_dataset_class(args.dataset), "OFFICIAL_TEST_REMARK", "")
        return f"all of the target{remark}"
    if tested == info.validation_counts[target]:
        return "the target's own test list"
    if tested:
        return f"{tested / info.counts[target]:.0%} of the target"
    return "an unknown share of the target"


def _selection(table: Table, rows: Sequence[Row]) -> str:
    """Names the selection rule, its metric, and the rows whose validation pools the source domains."""
    is_accuracy = table.metric.name == ACCURACY
    text = f"Selection: {table.rule}" if is_accuracy else f"Selection: {table.rule}, by {table.metric.title}"
    pooled = [
        row for row in rows if any(run.header.own_hparams.get("validation") == "pooled" for run in row.ranked_runs)
    ]
    if pooled and table.rule == TRAINING_DOMAIN.name:
        text += ", pooled over the source domains" if is_accuracy else ", with domains weighted by their images"
        if len(pooled) < len(rows):
            text += f" for {join_labels([row.label for row in pooled])}"
    return f"{text}."


# The second line


def _network_and_length(rows: Sequence[Row], shared_settings: Sequence[str]) -> Iterator[str]:
    headers = [run.header for row in rows for run in row.ranked_runs]
    yield f"Backbone: {describe_by_row(rows, backbone_of)}."
    fitted = [row for row in rows if not row.is_untrained]
    if any(run.header.trained_part for row in fitted for run in row.ranked_runs):
        yield f"Trained: {describe_by_row(fitted, lambda run: run.header.trained_part or 'the whole backbone')}."
    if any(header.info.init_from for header in headers):
        yield f"Started from: {describe_by_row(rows, _starting_point)}."
    trained_rows = [row for row in rows if row.is_trained]
    if trained_rows:
        yield f"Steps: {describe_by_row(trained_rows, _length)}."
    if len(fitted) < len(rows):
        labels = join_labels([row.label for row in rows if row.is_untrained])
        yield f"Nothing is trained for {labels}, so trials differ at most in their split, and no +/- is given."
    if shared_settings:
        yield f"All rows: {', '.join(shared_settings)}."


def _starting_point(run: Run) -> str:
    model = run.header.info.init_from
    return f"a model that was trained on {examples(model.sources)}" if model else "the backbone's weights"


def _length(run: Run) -> str:
    """Gives a run's steps, and says if they differ from its gradient steps or from the default."""
    args, default_steps = run.header.args, run.header.info.default_steps
    remarks = []
    if run.gradient_steps != run.steps:
        remarks.append(counted(run.gradient_steps or 0, "gradient step"))
    # A control takes its length from its method, so the default does not apply to it.
    is_control = args.algorithm == "ERM" and "optimizer" in run.setting.chosen
    if run.steps != default_steps and not is_control:
        # DomainBed's default length has changed over the years, and its runs do not record it.
        is_inferred = run.header.is_foreign and not args.steps
        remarks.append("up to the last record" if is_inferred else f"the default is {default_steps:,}")
    return f"{run.steps:,} ({'; '.join(remarks)})" if remarks else f"{run.steps:,}"


# The third line


def _trials_and_cells(table: Table, rows: Sequence[Row]) -> Iterator[str]:
    trial_counts = [len(ranking) for row in rows for ranking in row.rankings if ranking]
    # A derived row has one run for each cell, however many samples it was made from.
    searched_rows = [row for row in rows if row.is_trained] or rows
    sample_counts = [
        row.samples_tried(target, trial)
        for row in searched_rows
        for target in row.held_out
        for trial in row.rankings[target]
    ]
    yield f"Trials: {describe_range(trial_counts)}."
    yield f"Hyperparameter samples per trial: {describe_range(sample_counts)}."
    labels_by_grid = defaultdict(list)
    for row in rows:
        if row.spec.grid:
            axes = (f"{name} ({', '.join(map(as_text, values))})" for name, values in row.spec.grid.items())
            labels_by_grid[" x ".join(axes)].append(row.method_label)
    for grid, labels in labels_by_grid.items():
        methods = join_labels(list(dict.fromkeys(labels)))
        yield f"Grid: {grid}." if len(labels) == len(rows) else f"Grid of {methods}: {grid}."

    if max(trial_counts) == 1:
        cell = f"the {table.metric.heading} of one trial"
    else:
        cell = f"the mean {table.metric.heading} over trials +/- their population deviation / sqrt(trials)"
    yield f"A cell is {cell}." if table.metric.higher_is_better else f"A cell is {cell}; lower is better."
    if any(row.parts for row in table.rows):
        yield "An average over sources is a target's mean over all other domains, in the trials that have them all."
    if table.folds:
        yield "Avg is the mean over the sites, and the worst site is that with the worst mean over trials."
    if table.folds and table.has_many_sites:
        yield "--csv has every site."


# The fourth line


def further_columns(table: Table) -> Iterator[str]:
    """Explains the columns of differences and of costs."""
    rows = table.rows
    from_control = [row.against_control for row in rows if row.against_control]
    from_baseline = [row.against_baseline for row in rows if row.against_baseline]
    if from_control and not table.baseline_is_control:
        control_labels = _list_by_row({row: f'"{row.against_control.control}"' for row in rows if row.against_control})
        yield (
            "vs. control: the mean difference from ERM with the same gradient steps and shared settings "
            f"({control_labels})."
        )
    if from_baseline:
        relation = "which is a matched control" if table.baseline_is_control else "whatever its settings"
        if table.baseline_is_control and len(from_control) < len(from_baseline):
            relation += f" for {join_labels([row.label for row in rows if row.against_control])}"
        yield f'vs. baseline: the mean difference from "{from_baseline[0].control}", {relation}.'

    margins = [difference.margin for difference in from_control + from_baseline]
    if any(margin is not None for margin in margins):
        yield "In brackets is a 95% t interval over paired trials."
    elif margins:
        yield "One trial cannot tell a difference from chance, so there is no interval."

    compared_with_paper = [row for row in rows if row.against_paper is not None]
    if compared_with_paper:
        yield "vs. paper: our average minus the quoted one."
    for row in compared_with_paper:
        if row.spec.quoted_as != row.unmarked_label:
            yield f"{row.label} is compared with {row.spec.quoted_as}."

    columns = cost_columns(rows)
    if columns:
        yield from (column.meaning for column in columns)
        yield f"The runs were on: {join_distinct(run.header.info.device for row in rows for run in row.ranked_runs)}."


# The details


def _details(table: Table, rows: Sequence[Row]) -> Iterator[str]:
    runs = [run for row in rows for run in row.ranked_runs]
    yield f"Data: {_all_data(runs)}. Test images: {_test_sizes(table, rows)}."
    yield f"Precision: {describe_by_row(rows, lambda run: run.header.info.precision)}."

    if any(run.header.own_hparams.get("domains_per_batch") for run in runs):
        counts = describe_by_row(rows, lambda run: str(run.header.own_hparams.get("domains_per_batch") or "all"))
        yield f"Source domains in each step: {counts}."
    searched = sorted({name for run in runs for name in run.drawn_with_effect})
    if searched:
        yield f"The samples differ in {', '.join(searched)}."

    for row in rows:
        yield from _row_details(row)
    methods_by_control = defaultdict(list)
    for row in rows:
        if row.control and row.against_control:
            methods_by_control[row.control].append(row.label)
    for control, methods in methods_by_control.items():
        yield f'The control is "{control.label}" for {join_labels(methods)}: {describe_shared_settings(control)}.'


def _all_data(runs: Sequence[Run]) -> str:
    """Describes each version of the data once, even if some runs have only a partial fingerprint of it."""
    descriptions = [UNKNOWN for run in runs if run.header.is_foreign]
    for same_data in group_by_data(run for run in runs if not run.header.is_foreign):
        with_content = [run for run in same_data if run.header.identity.data.content]
        text = join_distinct(map(describe_data, with_content or same_data))
        if 0 < len(with_content) < len(same_data):
            partial_count = len(same_data) - len(with_content)
            text += f" ({partial_count:,} of {len(same_data):,} runs recorded only its classes and file sizes)"
        descriptions.append(text)
    return join_distinct(descriptions)


def _test_sizes(table: Table, rows: Sequence[Row]) -> str:
    """Lists the number of test images of each target."""
    texts, is_any_known = [], False
    for target, name in enumerate(table.columns[:-1]):
        sizes = set()
        for row in rows:
            for choice in row.winners(target):
                sizes.add(choice.tested.images if choice.tested else choice.run.header.info.inner_counts[target])
        alternatives = [f"{size:,}" for size in sorted(filter(None, sizes))]
        is_any_known |= bool(alternatives)
        if None in sizes:
            alternatives.append(UNKNOWN)
        if alternatives:
            texts.append(f"{' or '.join(alternatives)} of {name}")
    return examples(texts, MAX_SITE_COLUMNS) if is_any_known else UNKNOWN


def _row_details(row: Row) -> Iterator[str]:
    """Says where a style acts on a partly frozen backbone, and how a soup or an adapted model was made."""
    headers = [run.header for run in row.ranked_runs]
    stages = join_distinct(
        f"after {', '.join(header.info.restyled)}" for header in headers if header.info.restyled and header.trained_part
    )
    if stages:
        yield f"The alignment or mixing of styles is {stages} for {join_labels([row.label])}."

    lineages = [header.lineage for header in headers if header.lineage]
    if row.algorithm == lineage.SOUP:
        models = describe_range(origin.models for origin in lineages)
        text = f"{row.label} is one model, with the mean weights of {models} {'run' if models == '1' else 'runs'}"
        if headers[0].hparams["greedy"]:
            text += f", chosen from {describe_range(len(origin.parents) for origin in lineages)} by source validation"
        yield f"{text}."
    elif row.saw_target:
        manner = "all at once, which T3A's authors do not" if row.is_offline else "batch by batch"
        supports = join_distinct(origin.choice or "" for origin in lineages)
        yield (
            f"{row.label} adapted its class prototypes to the target's unlabelled test images, {manner}. "
            f"Across its cells, the sources chose {supports} for each class."
        )
