"""Reads the paths, labels, domains, splits and groups of a label sheet, and checks them. Every value is text."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.sheets import columns, file_types, listed_paths, spelling
from domainbed_ext.datasets.sheets.columns import ColumnReader, Headings
from domainbed_ext.datasets.sheets.settings import SheetSettings
from domainbed_ext.datasets.sheets.table import Table
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.utils import limits
from domainbed_ext.utils.garbage import collector_paused

if TYPE_CHECKING:
    import pandas as pd

# One-hot columns are recognised by this many rows.
_ROWS_SAMPLED = 200


@dataclass
class Sheet:
    """A table, and the values of the roles that it has columns for."""

    table: Table
    # None for a DataFrame.
    file: Path | None
    settings: SheetSettings
    # By role. Paths start from `folder`, or are absolute where they lie outside it.
    columns: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # A heading that may be meant for the domain, if the sheet has no domain column, and how to name such a column.
    likely_domain_heading: str | None = None
    how_to_name_domains: str = ""

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def folder(self) -> Path:
        return self.file.parent if self.file else Path.cwd()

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


@collector_paused()
def read_sheet(
    source: Path | pd.DataFrame, settings: SheetSettings, required: Collection[str], optional: Collection[str] = ()
) -> Sheet:
    """Returns a file's or a DataFrame's values for the required roles, and for the optional ones that it has."""
    for role in required:
        if not name_key(settings.heading(role)):
            raise UserError(f"{role}_column is empty, but that column is needed.")
    names = {role: settings.heading(role) for role in (*required, *optional) if settings.heading(role)}

    def missing_roles(header: Sequence[str]) -> set[str]:
        return set(required) - Headings(header).readers(names).keys()

    if isinstance(source, Path):
        file = existing_file(source)
        sheet = Sheet(file_types.read_table(file, settings, missing_roles), file, settings)
    else:
        sheet = Sheet(file_types.frame_table(source), None, settings)
    _read_columns(sheet, names, required)
    if settings.skip_unlabeled:
        _skip_unlabeled_rows(sheet)
    _check_no_cell_is_empty(sheet)
    _check_names(sheet)
    sheet.columns["path"] = listed_paths.locate(sheet.columns["path"], sheet.folder, settings.image_root)
    return sheet


def existing_file(path: Path) -> Path:
    """Returns a sheet's absolute path, and raises if there is no such file."""
    # A link to the file is not followed: its paths start from where the user sees it.
    path = path.expanduser().parent.resolve() / path.name
    if path.is_dir():
        raise UserError(f"A manifest is a file, and {path} is a folder, which --dataset ImageFolder reads.")
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    return path


def _read_columns(sheet: Sheet, names: Mapping[str, str], required: Collection[str]) -> None:
    table = sheet.table
    headings = Headings(table.header)
    readers = headings.readers(names)
    _check_headings_are_unique(table, headings)
    sample = replace(table, rows=table.rows.iloc[:_ROWS_SAMPLED], numbers=table.numbers[:_ROWS_SAMPLED])
    if names.get("label") == "label" and "label" not in readers and "path" in readers:
        one_hot = _binary_columns(sample, headings)
        if len(one_hot) > 1 and one_hot == headings.unused():
            readers["label"] = partial(columns.read_one_hot, one_hot)
            classes = examples([headings.header[position] for position in one_hot])
            sheet.notes.append(f"{table.name} has no label column, so {classes} are read as one-hot.")
    missing = [role for role in required if role not in readers]
    if missing:
        raise UserError(_explain_missing(missing, sample, headings, readers.get("path"), sheet.settings))
    if not table.numbers:
        raise UserError(f"{table.name} has no rows below its header.")
    if "domain" in names and "domain" not in readers:
        sheet.likely_domain_heading = headings.likely_heading("domain")
        sheet.how_to_name_domains = _explain_missing(["domain"], sample, headings, readers["path"], sheet.settings)
    sheet.columns = {role: readers[role](table) for role in names if role in readers}


def _check_headings_are_unique(table: Table, headings: Headings) -> None:
    keys = list(map(name_key, headings.header))
    for position in sorted(headings.used):
        if keys.count(keys[position]) > 1:
            raise UserError(f"{table.name}: two columns are named {headings.header[position]!r}. Rename one.")


def _binary_columns(sample: Table, headings: Headings) -> list[int]:
    """Returns the positions of the unused columns that hold only zeros and ones."""
    if not sample.numbers:
        return []
    return [position for position in headings.unused() if columns.is_binary(sample.column(position))]


def _explain_missing(
    roles: Sequence[str], sample: Table, headings: Headings, read_paths: ColumnReader | None, settings: SheetSettings
) -> str:
    """Returns a message that names the missing columns and those that are there, with advice for each role."""
    wanted = " or ".join(repr(settings.heading(role)) for role in roles)
    present = examples([repr(heading[:40]) for heading in headings.header if heading], 20)
    sentences = [f"{sample.name} has no column named {wanted}."]
    sentences.append(f"{sample.headings_are} {present}." if present else "It is empty.")
    first_path = read_paths(sample)[0] if read_paths and sample.numbers else ""
    for role in roles:
        one_hot = _binary_columns(sample, headings) if role == "label" and first_path else []
        sentences.append(_advice(role, headings, one_hot, first_path, settings))
    return " ".join(sentences)


def _advice(role: str, headings: Headings, one_hot: Sequence[int], first_path: str, settings: SheetSettings) -> str:
    as_typed = partial(settings.as_typed, f"{role}_column")
    likely, folders = headings.likely_heading(role), columns.folders_of(first_path)
    ways = [f"Name the {role}'s column, as in {as_typed(likely or 'HEADING')}"]
    if role == "path":
        ways.append('build it from several, as in "{patient}/{id}.png"')
        ways.append("if there is no header, add a first line such as path,label,domain")
    elif len(one_hot) > 1:
        classes = "|".join(headings.header[position] for position in one_hot)
        ways.append(f"name one-hot columns with {as_typed(classes)}")
    elif folders and not likely:
        number = len(folders) if role == "label" else max(1, len(folders) - 1)
        ways.append(
            f"take it from the paths: {as_typed(f'folder:{number}')} gives {folders[number - 1]!r} of {first_path}"
        )
    elif role == "domain" and not likely:
        ways.append("add a column that says which site, camera or source each image is from")
    return "; or ".join(ways) + "."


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


def _check_no_cell_is_empty(sheet: Sheet) -> None:
    """Raises if a row lacks a value. The splits are checked later, and only if they are used."""
    for role in ("label", "path", "domain", "group"):
        if "" not in sheet.columns.get(role, ()):
            continue
        advice = "Fill in each row's"
        if role == "label":
            advice += f", or skip those rows with {sheet.settings.as_typed('skip_unlabeled', True)}"
        elif role == "group":
            advice += f", or ignore the column with {sheet.settings.as_typed('group_column', '')}"
        heading = sheet.settings.heading(role)
        raise UserError(f"{sheet.name} has an empty {role} ({heading!r}) in {sheet.rows_with(role, '')}. {advice}.")


def _check_names(sheet: Sheet) -> None:
    """Unifies the spelling of labels, domains and groups, and raises if there are implausibly many."""
    for role in ("label", "domain", "group"):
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
