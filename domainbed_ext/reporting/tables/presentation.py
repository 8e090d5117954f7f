"""The options that make a table ready for a paper: which rows it shows, what it calls them, and further columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.reporting.tables.costs import CostName
from domainbed_ext.reporting.tables.table import Row, Table
from domainbed_ext.sweeping.planning.wording import Caption, check_label
from domainbed_ext.utils.options import option


@dataclass
class Presentation:
    """Which tables, rows and columns are shown. All options name a row as it is called before `rename`."""

    baseline: str | None = option(None, "Give each row's paired difference from the row with this label.")
    rows: list[str] = option([], 'Show only these rows, in this order. A quoted row\'s name ends in " (quoted)".')
    rename: dict[str, str] | None = option(None, "Give a row a new label. The flag may be given several times.")
    columns: list[CostName] = option([], "Add each row's training time, peak memory, parameters or steps.")
    replay_halving: bool = option(False, "Add the rows that a launch with `halving` would have given.")
    table: str | None = option(None, "Keep only the tables whose title holds this text, such as summary or PACS.")
    caption: str | None = option(None, "The caption of the main table: the summary of several datasets, or the first.")
    label: str | None = option(None, "The main table's name for LaTeX's \\ref, such as tab:main.")

    def __post_init__(self) -> None:
        if self.label is not None:
            check_label(self.label, "--label")

    def choose_tables(self, tables: Sequence[Table]) -> list[Table]:
        """Returns the tables to show, and gives the main one its caption."""
        chosen = [table for table in tables if (self.table or "").casefold() in table.title.casefold()]
        if self.table and not chosen:
            raise UnknownName("table", self.table, [table.title for table in tables])
        with_rows = [table for table in chosen if table.rows]
        summaries = [table for table in with_rows if table.is_summary and len(table.columns) > 2]
        if with_rows:
            main = (summaries or with_rows)[0]
            main.caption = Caption(self.caption, self.label).over(main.caption)
        return chosen

    def arrange(self, rows: Sequence[Row]) -> tuple[list[Row], Row | None]:
        """Renames the rows in place. Returns those to show, in order, and the baseline, which may be hidden."""
        by_name = {name: row for row in rows for name in _spellings(row.name)}
        shown = list(rows)
        if self.rows:
            shown = list(dict.fromkeys(by_name[name] for name in self.rows if name in by_name))
            # Quoted rows stay below the measured ones.
            shown.sort(key=lambda row: row.quoted)

        for name, label in (self.rename or {}).items():
            if name in by_name:
                row = by_name[name]
                if row.samples_mark in name:
                    row.samples_mark = ""
                row.label, row.spec = label + row.samples_mark, replace(row.spec, latex=None)
        names = [row.name for row in shown]
        for name in names:
            if self.rename and names.count(name) > 1:
                raise UserError(f"--rename gives two rows of one table the same label, {name!r}.")

        baseline = by_name.get(self.baseline or "")
        if baseline and baseline.quoted:
            raise UserError(f"{self.baseline} has no trials to pair with, so it cannot be the baseline.")
        return shown, baseline

    def check_names(self, tables: Sequence[Table]) -> None:
        """Raises if an option names a row that no table has."""
        known = dict.fromkeys(name for table in tables for name in table.row_names)
        for name in [*self.rows, *(self.rename or {}), self.baseline]:
            if name and not any(name in _spellings(other) for other in known):
                raise UnknownName("row", name, known)


def _spellings(name: str) -> tuple[str, str]:
    """Returns a row's name with and without its number of samples, which changes as a search grows."""
    return name, re.sub(r" \[[\d,]+ samples?\]", "", name)
