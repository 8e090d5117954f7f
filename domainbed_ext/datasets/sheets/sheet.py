"""Reads the paths, labels, domains, splits and groups of a label sheet, and checks them. Every value is text."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.sheets import file_types, frames, listed_paths, parquet_tables, roles, spelling
from domainbed_ext.datasets.sheets.settings import NeedsSetting, SheetSettings
from domainbed_ext.datasets.sheets.table import SheetTable
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.utils import limits
from domainbed_ext.utils.garbage import collector_paused

if TYPE_CHECKING:
    import pandas as pd

# In a sheet that `inspect_site` writes, this column says why an image is listed.
CHOSEN_AS = "chosen_as"


@dataclass
class Sheet:
    """A table, and the values of the roles that it has columns for."""

    table: SheetTable
    # The sheet's file, or its folder of shards. None for a DataFrame.
    file: Path | None
    settings: SheetSettings
    roles: roles.Roles
    # By role. Paths start from `folder`, or are absolute where they lie outside it.
    columns: dict[str, list[str]]
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def folder(self) -> Path:
        return self.table.folder or (self.file.parent if self.file else Path.cwd())

    @property
    def files(self) -> list[Path]:
        return parquet_tables.shards_of(self.file) if self.file else []

    @property
    def domains(self) -> list[str]:
        """Each row's domain. Without such a column there is one domain, which is named after the file."""
        return self.columns.get("domain") or [self.file.stem if self.file else "images"] * len(self.table.numbers)

    @cached_property
    def domain_names(self) -> list[str]:
        return sorted(set(self.domains))

    def rows_with(self, role: str, value: str) -> str:
        """Returns the places of the rows with this value for a message, such as "lines 4, 9"."""
        numbers = [number for number, cell in zip(self.table.numbers, self.columns[role], strict=True) if cell == value]
        unit = self.table.unit
        if len(numbers) > 1:
            unit = "entries" if unit == "entry" else f"{unit}s"
        return f"{unit} {examples(numbers)}"

    def with_classes(self, class_names: Sequence[str]) -> Sheet:
        """Returns the sheet with its labels spelled as these classes are, and raises if others are spelled two ways."""
        labels = spelling.unify(spelling.respell(self.columns["label"], class_names), "label", self.table)
        return replace(self, columns=self.columns | {"label": labels})


@collector_paused()
def read_sheet(
    source: Path | pd.DataFrame,
    settings: SheetSettings,
    required: Collection[str],
    optional: Collection[str] = (),
    *,
    if_plain: SheetSettings | None = None,
    may_lack_labels: bool = False,
) -> Sheet:
    """Returns a file's or a DataFrame's values for the required roles, and for the optional ones that it has.

    A sheet like those of `inspect_site` has the headings of `if_plain`. `Sheet.with_classes` checks the labels.
    """
    for role in required:
        if not name_key(settings.heading(role) or ""):
            raise UserError(f"{role}_column is empty, but that column is needed.")
    if isinstance(source, Path):
        file = existing_sheet(source)
        table = file_types.read_table(file, settings, partial(roles.missing_roles, settings, required))
    else:
        file, table = None, frames.as_table(source)
    if if_plain and _is_plain(table):
        present = [role for role in ("path", "label", "domain", "group") if role in map(name_key, table.header)]
        plain_headings: dict[str, Any] = {f"{role}_column": if_plain.heading(role) for role in present}
        settings = replace(settings, **plain_headings)
    assigned = roles.assign(table, settings, required, optional)
    sheet = Sheet(table, file, settings, assigned, {role: read(table) for role, read in assigned.readers.items()})
    if table.images:
        sheet.columns["path"] = table.images.paths
    if settings.skip_unlabeled:
        _skip_unlabeled_rows(sheet)
    _check_no_cell_is_empty(sheet, may_lack_labels)
    _check_names(sheet)
    if table.images:
        # This takes much memory for a moment, so it comes before training has loaded anything else.
        table.images.unpack()
    else:
        sheet.columns["path"] = listed_paths.locate(sheet.columns["path"], sheet.folder, settings.image_root)
    return sheet


def _is_plain(table: SheetTable) -> bool:
    """Says whether a table has absolute paths, labels, and no other columns than `inspect_site` writes."""
    path, label, *others = [*map(name_key, table.header), "", ""]
    has_headings = (path, label) == ("path", "label") and set(others) <= {"domain", "group", name_key(CHOSEN_AS), ""}
    return has_headings and all(map(os.path.isabs, table.column(0)))


def existing_sheet(path: Path) -> Path:
    """Returns the absolute path of a sheet or of a folder of shards, and raises if there is none."""
    path = path.expanduser()
    if path.is_dir():
        if not parquet_tables.shards_of(path):
            raise UserError(f"A manifest is a file, and {path} is a folder, which --dataset ImageFolder reads.")
        return path.resolve()
    # A link to the file is not followed: its paths start from where the user sees it.
    path = path.parent.resolve() / path.name
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    return path


def _skip_unlabeled_rows(sheet: Sheet) -> None:
    has_label = [bool(label) for label in sheet.columns.get("label", ())]
    if all(has_label):
        return
    if not any(has_label):
        raise UserError(f"No row of {sheet.name} has a label. predict takes a sheet without labels.")
    numbers = list(itertools.compress(sheet.table.numbers, has_label))
    sheet.table = replace(sheet.table, rows=sheet.table.rows.loc[has_label], numbers=numbers)
    sheet.columns = {role: list(itertools.compress(cells, has_label)) for role, cells in sheet.columns.items()}
    sheet.notes.append(f"Skipped {counted(has_label.count(False), 'row')} of {sheet.name} with no label.")


def _check_no_cell_is_empty(sheet: Sheet, may_lack_labels: bool) -> None:
    """Raises if a row lacks a value. The splits are checked later, and only if they are used."""
    for role in ("label", "path", "domain", "group"):
        if "" not in sheet.columns.get(role, ()) or (role == "label" and may_lack_labels):
            continue
        heading = sheet.roles.found.get(role) or sheet.settings.heading(role) or role
        problem = f"{sheet.name} has an empty {role} ({heading!r}) in {sheet.rows_with(role, '')}. Fill in each row's"
        if role == "label":
            raise NeedsSetting(f"{problem}, or skip those rows.", "skip_unlabeled", True)
        if role == "group":
            advice = "Or else ignore the column, so that a group's images may both train and validate."
            raise NeedsSetting(f"{problem}. {advice}", "group_column", "")
        raise UserError(f"{problem}.")


def _check_names(sheet: Sheet) -> None:
    """Unifies the spelling of domains and groups, and raises if there are implausibly many domains or labels."""
    for role in ("domain", "group"):
        if role in sheet.columns:
            sheet.columns[role] = spelling.unify(sheet.columns[role], role, sheet.table)
    for role, limit in (("label", limits.MANIFEST_LABELS), ("domain", limits.MANIFEST_DOMAINS)):
        names = list(dict.fromkeys(sheet.columns.get(role, ())))
        limits.check(f"The number of {role}s in {sheet.name}", len(names), limit, "Is that the right column?")
        look_alikes = spelling.look_alikes(names)
        if look_alikes:
            sheet.notes.append(
                f"{sheet.name} has {role}s that look alike, and are kept apart: {examples(look_alikes)}."
            )
