"""Makes the table of averages that follows the tables of several datasets."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from domainbed_ext.reporting.labels import join_labels
from domainbed_ext.reporting.tables import controls, protocol
from domainbed_ext.reporting.tables.note import RANK_LEGEND, Note, NoteKind, caveat, protocol_line, warning
from domainbed_ext.reporting.tables.spec import SummarySpec, TableSpec
from domainbed_ext.reporting.tables.table import AVERAGE, Cell, Row, Table
from domainbed_ext.sweeping.planning.quoted import mean_as_printed


class _Column(NamedTuple):
    """The table whose averages make one column."""

    spec: TableSpec
    table: Table


def insert_summaries(specs: Sequence[TableSpec], tables: Sequence[Table]) -> list[Table]:
    """Returns the tables, with each summary that their descriptions ask for after the last table that names it."""
    columns: dict[SummarySpec, dict[str, _Column]] = defaultdict(dict)
    last_specs = {spec.summary: spec for spec in specs}
    with_summaries = []
    for spec, table in zip(specs, tables, strict=True):
        with_summaries.append(table)
        if spec.summary and spec.summary_column and table.rows:
            columns[spec.summary][spec.summary_column] = _Column(spec, table)
        if spec.summary and spec is last_specs[spec.summary] and columns[spec.summary]:
            with_summaries.append(_summarize(spec.summary, columns[spec.summary]))
    return with_summaries


def _summarize(spec: SummarySpec, columns: Mapping[str, _Column]) -> Table:
    """Returns a table with a row for each method. The columns are given by their headings."""
    first = next(iter(columns.values())).table
    headings = list(spec.recipe_columns or columns)
    protocols = protocol.join_distinct(column.table.protocol for column in columns.values())
    summary = Table(spec.title, [*headings, AVERAGE], [], protocols, first.rule, first.metric, is_summary=True)
    summary.caption = spec.caption
    if any(column.table.metric.name != first.metric.name for column in columns.values()):
        summary.notes = [caveat("The datasets' tables have different metrics. Give --metric to summarise them in one.")]
        return summary

    methods = _rows_by_method(columns)
    name_counts = Counter(name for name, _ in methods)
    for (name, _), parts in methods.items():
        row = Row.mean_of(list(parts.values()), max((part.label for part in parts.values()), key=len))
        if name_counts[name] > 1:
            row.label += f" (as set for {', '.join(parts)})"
        row.cells = [_average_of(parts[heading]) if heading in parts else None for heading in headings]
        # DomainBed's table of averages takes whatever trials and samples there are.
        is_complete = all(part.is_complete(columns[heading].spec.trials) for heading, part in parts.items())
        _add_mean(row, has_mean=(is_complete or not spec.recipe_columns) and not spec.repeats_a_dataset)
        if row.quoted:
            row.blank = frozenset(place for place, cell in enumerate(row.cells) if cell is None)
        elif spec.repeats_a_dataset:
            row.blank = frozenset([len(headings)])
        elif spec.recipe_columns and row.cells[-1]:
            _add_comparisons(row)
        summary.rows.append(row)

    summary.rows.sort(key=lambda row: row.quoted)
    summary.ranked = sum(not row.quoted for row in summary.rows) > 1
    summary.notes = list(_notes(summary, spec, columns, has_split_rows=len(name_counts) < len(methods)))
    return summary


def _rows_by_method(columns: Mapping[str, _Column]) -> dict[tuple[object, str], dict[str, Row]]:
    """Returns each method's row in each column. A method is a name, and the settings that were asked of it."""
    methods: dict[tuple[object, str], dict[str, Row]] = defaultdict(dict)
    for heading, column in columns.items():
        for row in column.table.rows:
            # A row that trained on a single source enters through its method's average.
            if row.parts or not row.spec.single_source_method:
                asked = "" if row.quoted else row.spec.asked or _requested_settings(row)
                methods[(row.unmarked_label, row.quoted), asked][heading] = row
    return methods


def _requested_settings(row: Row) -> str:
    """Spells out what the user asked of a row outside a recipe. Each dataset has its own usual length and backbone."""
    setting, args = row.runs[-1].setting, row.runs[-1].header.args
    chosen = sorted((name, setting.values[name]) for name in setting.chosen)
    return repr([chosen, args.steps, args.holdout_fraction, row.sample_count])


def _average_of(row: Row) -> Cell | None:
    """Returns a row's average over all of its dataset's domains, if it has one."""
    if row.quoted:
        return row.cells[-1]
    return None if row.blank else Cell.over_trials(row.trial_averages.values(), row.is_untrained)


def _add_mean(row: Row, has_mean: bool) -> None:
    """Adds the last cell, which is empty unless all others are filled."""
    means = [cell.mean for cell in row.cells if cell]
    if has_mean and len(means) == len(row.cells):
        row.cells.append(Cell(mean_as_printed(means) if row.quoted else statistics.fmean(means)))
    else:
        row.cells.append(None)


def _add_comparisons(row: Row) -> None:
    """Gives a row each difference that it has on all datasets."""

    def mean_of(others: Sequence[Row | None]) -> Row | None:
        present = [other for other in others if other]
        if len(present) < len(others):
            return None
        return Row.mean_of(present, protocol.join_distinct(other.label for other in present))

    row.control = mean_of([part.control for part in row.parts])
    row.baseline = mean_of([part.baseline for part in row.parts])
    controls.add_differences(row)
    from_paper = [part.against_paper for part in row.parts if part.against_paper is not None]
    if len(from_paper) == len(row.parts):
        row.against_paper = statistics.fmean(from_paper)


def _notes(summary: Table, spec: SummarySpec, columns: Mapping[str, _Column], has_split_rows: bool) -> Iterator[Note]:
    """Says what the datasets' own notes mean for the summary, why a mean is missing, and how a cell was made."""
    warned = [name for name, (_, table) in columns.items() if any(n.kind is NoteKind.WARNING for n in table.notes)]
    if warned:
        yield warning(f"the warnings under the table of {' and of '.join(warned)} hold here too.")
    headings_by_note = defaultdict(list)
    for heading, column in columns.items():
        # A recipe's summary is a paper's main table, and may be printed without the others.
        caveats = [note for note in column.table.notes if note.kind is NoteKind.CAVEAT]
        for note in caveats if spec.recipe_columns else column.spec.notes:
            headings_by_note[note].append(heading)
    for note, headings in headings_by_note.items():
        yield note if len(headings) == len(columns) else caveat(f"{', '.join(headings)}: {note.text}", note.items)

    without_mean = [row.label for row in summary.rows if not (row.quoted or row.cells[-1])]
    if spec.repeats_a_dataset:
        yield caveat("There is no mean, since it would count a dataset more than once.")
    elif spec.recipe_columns and without_mean:
        yield caveat(f"A mean needs all runs on all datasets, and so there is none for {join_labels(without_mean)}.")
    if spec.recipe_columns and has_split_rows:
        yield caveat("A row was launched with other settings on some datasets. Launch it on all of them at once.")

    meaning = f"Each cell is the mean {summary.metric.heading} over the trials that have every domain."
    yield protocol_line([meaning, "Splits, backbones, steps and trials are as under each dataset's table."])
    further = list(protocol.further_columns(summary))
    if further:
        yield protocol_line(further)
    if summary.ranked:
        yield RANK_LEGEND
