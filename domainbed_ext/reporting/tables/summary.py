"""Makes the table of averages that follows the tables of several datasets."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from domainbed_ext.reporting.tables.note import RANK_LEGEND, NoteKind, protocol_line, warning
from domainbed_ext.reporting.tables.spec import RowSpec, TableSpec
from domainbed_ext.reporting.tables.table import AVERAGE, Cell, Row, Table


def insert_summaries(specs: Sequence[TableSpec], tables: Sequence[Table]) -> list[Table]:
    """Returns the tables, with each summary that their descriptions ask for after the last table of its kind."""
    parts: dict[tuple[str, str, str | None], dict[str, Table]] = defaultdict(dict)
    last_places = {}
    for place, (spec, table) in enumerate(zip(specs, tables, strict=True)):
        key = spec.protocol, spec.metric.name, spec.summary_title
        last_places[key] = place
        if spec.summary_column and table.rows:
            parts[key][spec.summary_column] = table

    with_summaries = []
    for place, (spec, table) in enumerate(zip(specs, tables, strict=True)):
        with_summaries.append(table)
        key = spec.protocol, spec.metric.name, spec.summary_title
        if spec.summary_title and place == last_places[key] and parts[key]:
            with_summaries.append(_summarize(spec.summary_title, parts[key]))
    return with_summaries


def _summarize(title: str, parts: Mapping[str, Table]) -> Table:
    """Returns a table with a column for the average of each of the parts, which are given by their headings."""
    first = next(iter(parts.values()))
    cells_by_row: dict[tuple[str, str], list[Cell | None]] = defaultdict(lambda: [None] * len(parts))
    for column, table in enumerate(parts.values()):
        for row in table.rows:
            cells_by_row[row.label, _requested_settings(row)][column] = Cell.over_trials(row.trial_averages.values())

    label_counts = Counter(label for label, _ in cells_by_row)
    rows = []
    for (label, _), cells in cells_by_row.items():
        filled = {heading: cell.mean for heading, cell in zip(parts, cells, strict=True) if cell}
        if label_counts[label] > 1:
            label += f" (as set for {', '.join(filled)})"
        average = Cell(statistics.fmean(filled.values())) if len(filled) == len(parts) else None
        rows.append(Row(RowSpec(label), label, first.metric, [*cells, average]))

    summary = Table(title, [*parts, AVERAGE], rows, first.protocol, first.rule, first.metric, ranked=len(rows) > 1)
    warned = [heading for heading, table in parts.items() if any(note.kind is NoteKind.WARNING for note in table.notes)]
    if warned:
        summary.notes.append(warning(f"the warnings under the table of {' and of '.join(warned)} hold here too."))
    meaning = f"Each cell is the mean {first.metric.heading} over the trials that have every domain."
    summary.notes.append(
        protocol_line([meaning, "Splits, backbones, steps and trials are as under each dataset's table."])
    )
    if summary.ranked:
        summary.notes.append(RANK_LEGEND)
    return summary


def _requested_settings(row: Row) -> str:
    """Spells out what the user asked of a row. Rows of two datasets are averaged only if that is the same.

    The rest may differ, because each dataset has its own usual length and backbone.
    """
    setting, args = row.runs[-1].setting, row.runs[-1].header.args
    chosen = sorted((name, setting.values[name]) for name in setting.chosen)
    return repr([chosen, args.steps, args.holdout_fraction, row.sample_count])
