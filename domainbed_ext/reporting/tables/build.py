"""Builds a table from its description. Every table of runs is made here, whether or not a recipe launched them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from domainbed_ext.errors import counted
from domainbed_ext.reporting.tables import cautions, controls, protocol, rows, summary, verdict
from domainbed_ext.reporting.tables.costs import COSTS
from domainbed_ext.reporting.tables.note import caveat
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.reporting.tables.spec import TableSpec
from domainbed_ext.reporting.tables.table import AVERAGE, Row, Table
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.runs.selection import TRAINING_DOMAIN, Selection


class Rescoring(NamedTuple):
    """Scores the selected models on other images than their targets'."""

    # What the tables' titles call the images.
    name: str
    # Given a metric's name, returns the function from a choice and its target to the choice with its new score.
    scorer: Callable[[str], Callable[[Selection, int], Selection]]


def build_tables(
    specs: Sequence[TableSpec], presentation: Presentation, rescoring: Rescoring | None, sweep_dir: Path
) -> list[Table]:
    """Returns the table of each description, with the summaries that the descriptions ask for."""
    if rescoring:
        # A run keeps only the model that training-domain validation selects.
        specs = [spec for spec in specs if spec.rule is TRAINING_DOMAIN]
    tables = [_build_table(spec, presentation, rescoring, sweep_dir) for spec in specs]
    presentation.check_names(tables)
    return presentation.choose_tables(summary.insert_summaries(specs, tables))


def _build_table(spec: TableSpec, presentation: Presentation, rescoring: Rescoring | None, sweep_dir: Path) -> Table:
    """Works out a table's rows, arranges and compares them, and then writes what stands under them."""
    metric = spec.metric
    table = Table(spec.title, [*spec.domains, AVERAGE], [], spec.protocol, spec.rule.name, metric, folds=spec.folds)
    table.caption = spec.caption
    if not spec.rows:
        table.notes = spec.notes
        return table

    measured = _measured_rows(spec, presentation.replay_halving)
    if rescoring:
        table.title += f"; tested on {rescoring.name}"
        score = rescoring.scorer(metric.name)
        measured = [rows.rescore(row, score) for row in measured]
    measured = rows.with_source_averages(measured)
    quoted, notes = [], list(spec.notes)
    if metric.name == ACCURACY and not (rescoring or spec.folds or any(row.together for row in spec.rows)):
        quoted = [rows.quoted_row(row, metric) for row in spec.quoted]
    elif spec.quoted:
        notes.append(caveat("The quoted figures are left out: they are accuracies on each domain, held out alone."))

    table.row_names = [row.name for row in measured + quoted]
    table.rows, baseline = presentation.arrange(measured + quoted)
    shown = [row for row in table.rows if not row.quoted]
    table.ranked = spec.ranked and len(shown) > 1
    for row in measured:
        _add_comparisons(row, measured, quoted, baseline)
        if row.ranked_runs and row in shown:
            row.costs = {COSTS[name].heading: COSTS[name].of_row(row) for name in presentation.columns}

    notes = cautions.caution_notes(table, measured, spec.quoted_source) + notes
    notes += protocol.protocol_notes(table, spec.shared_settings)
    table.notes = sorted(notes, key=lambda note: note.kind)
    incomplete = [row for row in measured if not row.is_complete(spec.trials)]
    commands = (command for row in incomplete if row in shown for command in row.spec.fill_commands)
    table.commands = list(dict.fromkeys(commands))
    if spec.recommend and not rescoring:
        # Hidden rows take part, or hiding one would narrow the choice without a word.
        table.verdict = verdict.recommend(measured, not incomplete, sweep_dir)
    return table


def _measured_rows(spec: TableSpec, replay_halving: bool) -> list[Row]:
    """Returns the rows that have runs behind them, each followed by its halved search if that is to be replayed."""
    described = [rows.measured_row(row_spec, spec) for row_spec in spec.rows]
    # The best of more samples tends to be better, whatever the method, so unequal searches are labelled.
    trained = [row for row in described if row.is_trained]
    if len({row.sample_count for row in trained}) > 1:
        for row in trained:
            row.samples_mark = f" [{counted(row.sample_count, 'sample')}]"
            row.label += row.samples_mark
    if not replay_halving or spec.rule is not TRAINING_DOMAIN:
        return described

    measured = []
    for row in described:
        halved = rows.replay_halving(row, spec)
        measured += [row, halved] if halved else [row]
    return measured


def _add_comparisons(row: Row, measured: Sequence[Row], quoted: Sequence[Row], baseline: Row | None) -> None:
    """Gives a row its differences from its control, from the baseline and from the paper, where it has them."""
    if row.parts:
        part_controls = {part.control for part in row.parts}
        row.control = next((other for other in measured if set(other.parts) == part_controls), None)
    elif controls.needs_control(row):
        row.control = controls.find_control(row, measured)
    if baseline and row is not baseline and row.blank == baseline.blank:
        row.baseline = baseline
    controls.add_differences(row)

    average = row.cells[-1]
    paper_average = next((other.cells[-1] for other in quoted if other.spec.label == row.spec.quoted_as), None)
    if average and paper_average and not row.blank:
        row.against_paper = average.mean - paper_average.mean
