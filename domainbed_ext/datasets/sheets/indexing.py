"""Makes an index from a label sheet, and checks that its rows agree with one another and with the disk."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.folders import FileMarks
from domainbed_ext.datasets.index import Entry, Index, Part, make_index, name_key
from domainbed_ext.datasets.sheets import listed_paths
from domainbed_ext.datasets.sheets.settings import NeedsSetting
from domainbed_ext.datasets.sheets.sheet import Sheet
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.utils.garbage import collector_paused


@collector_paused()
def index_sheet(sheet: Sheet, skip_missing: bool, groups_within_domains: bool = False) -> Index:
    """Returns the index of a sheet with labels. Its domains are in the order of their names."""
    paths, parts = sheet.columns["path"], _parts(sheet)
    notes = [*sheet.notes, *_describe_found_columns(sheet)]
    repeats = len(paths) - len(set(paths))
    if repeats:
        notes.append(f"Ignored {counted(repeats, 'repeated row')} of {sheet.name}.")
    marks, missing = find_files(sheet, skip_missing)
    _check_rows_agree(sheet, parts)
    if missing:
        notes.append(f"{explain_missing(sheet, missing)} They are left out.")

    entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    for path, label, domain_name, part, file in zip(
        paths, sheet.columns["label"], sheet.domains, parts, marks, strict=True
    ):
        if file is not None:
            entries[domain_name][path] = Entry(label, "", "", path, part, *file)
    empty_domains = sorted(set(sheet.domains) - entries.keys())
    if empty_domains:
        raise UserError(f"All files of {examples(empty_domains)} are missing. {explain_missing(sheet, missing)}")

    domains = [(name, sheet.folder, list(entries[name].values())) for name in sorted(entries)]
    index = make_index(domains, notes, exact_classes=True)
    index.absent = missing
    index.lists = sheet.files
    for domain in index.domains:
        domain.listed_in = str(sheet.file or "")
    if "group" in sheet.columns:
        _number_groups(sheet, index)
        if not groups_within_domains:
            _number_shared_groups(index)
    return index


def _describe_found_columns(sheet: Sheet) -> list[str]:
    """Returns a sentence for each column that was given a role without being named."""
    return [
        f"The {role}s of {sheet.name} are taken from {heading!r}. The setting {role}_column names another column"
        + ("." if role == "label" else ', or with "" none.')
        for role, heading in sheet.roles.found.items()
        if role in sheet.columns
    ]


def find_files(sheet: Sheet, skip_missing: bool) -> tuple[list[FileMarks | None], list[str]]:
    """Returns each row's file marks, which are None if its file is missing, and the missing files with their rows.

    Raises if all files are missing, or if some are and `skip_missing` is false.
    """
    if sheet.table.images:
        sheet.table.images.unpack()  # the cache may have been cleared since the sheet was read
    paths, folder = sheet.columns["path"], str(sheet.folder)
    marks = folders.marks_of_files([os.path.join(folder, path) for path in paths])
    missing = [f"{paths[row]} ({sheet.table.where(row)})" for row, file in enumerate(marks) if file is None]
    if not missing or (skip_missing and len(missing) < len(paths)):
        return marks, missing
    problem = explain_missing(sheet, missing)
    if len(missing) > len(paths) / 2 and not sheet.table.images:
        likely_root = listed_paths.likely_root(paths, sheet.folder)
        if likely_root:
            raise NeedsSetting(f"{problem} The files seem to be in {likely_root}.", "image_root", str(likely_root))
    if len(missing) == len(paths):
        raise NeedsSetting(f"{problem} Nothing is downloaded. If they are elsewhere, say where.", "image_root", None)
    setting = "skip_bad_files" if sheet.settings.as_flags else "allow_missing_files"
    raise NeedsSetting(f"{problem} Supply them, or go on without them.", setting, True)


def explain_missing(sheet: Sheet, missing: Sequence[str]) -> str:
    """Returns a message that names the missing files and where they were looked for."""
    message = f"{sheet.name} names {counted(len(missing), 'missing file')}: {examples(missing)}."
    if sheet.settings.image_root:
        root = sheet.folder / Path(sheet.settings.image_root).expanduser()
        return f"{message} They were looked for in the image_root, {root}."
    return f"{message} Paths are absolute, or start from {sheet.folder}."


def _parts(sheet: Sheet) -> list[Part]:
    """Returns each row's part of the official split."""
    cells = sheet.columns.get("split")
    if cells is None:
        return [Part.NONE] * len(sheet.columns["path"])
    meanings = dict(sheet.settings.split_values)
    part_of = {
        cell: folders.SPLIT_FOLDERS.get(name_key(meanings.get(cell, cell)), Part.NONE) for cell in dict.fromkeys(cells)
    }
    unknown = [cell for cell, part in part_of.items() if part is Part.NONE]
    if unknown:
        example = meanings | {cell: _guess_split(cell) for cell in sorted(unknown)[:10]}
        problem = (
            f"{sheet.name} has the split {unknown[0]!r} in {sheet.rows_with('split', unknown[0])}. Say which of train, "
            "val and test each value means, and check the guess below against the data's description. Or ignore the "
            "column with --split domainbed."
        )
        raise NeedsSetting(problem, "split_values", example)
    return [part_of[cell] for cell in cells]


def _guess_split(cell: str) -> str:
    """Returns a guess that is only shown as an example, because datasets number their splits in different orders."""
    by_number = {"0": Part.TRAIN, "1": Part.VAL}
    return (folders.split_named(cell) or by_number.get(cell, Part.TEST)).name.lower()


def _check_rows_agree(sheet: Sheet, parts: Sequence[Part]) -> None:
    """Raises if a group is in two splits of one domain, or if the rows of one image differ."""
    values = dict(sheet.columns)
    if "split" in values:
        values["split"] = [part.name.lower() for part in parts]
    if "split" in values and "group" in values:
        groups = list(zip(sheet.domains, values["group"], strict=True))
        conflicts = _conflicts(sheet, groups, values["group"], values["split"])
        if conflicts:
            raise UserError(
                f"{sheet.name} gives {counted(len(conflicts), 'group')} two splits: {examples(conflicts)}. Give all "
                "of a group's rows one split, or leave the splitting to --split domainbed."
            )
    paths = values.pop("path")
    if len(set(paths)) == len(paths):
        return
    for role, cells in values.items():
        conflicts = _conflicts(sheet, paths, paths, cells)
        if conflicts:
            raise UserError(
                f"{sheet.name} gives {counted(len(conflicts), 'image')} two {role}s: {examples(conflicts)}. Keep one "
                "row for each image."
            )


def _conflicts(sheet: Sheet, keys: Sequence[object], names: Sequence[str], values: Sequence[str]) -> list[str]:
    """Describes each key whose rows have different values. `names` has what a message calls each row's key."""
    first_row: dict[object, int] = {}
    conflicts: dict[object, str] = {}
    for row, key in enumerate(keys):
        earlier = first_row.setdefault(key, row)
        if values[earlier] != values[row] and key not in conflicts:
            both = ", ".join(f"{values[each]!r} in {sheet.table.where(each)}" for each in (earlier, row))
            conflicts[key] = f"{names[row]} ({both})"
    return list(conflicts.values())


def _number_groups(sheet: Sheet, index: Index) -> None:
    """Numbers each domain's groups in the index's order, so that neither their names nor the rows' order matters."""
    group_of = dict(zip(sheet.columns["path"], sheet.columns["group"], strict=True))
    for domain in index.domains:
        numbers: dict[str, int] = {}
        domain.groups = np.array([numbers.setdefault(group_of[path], len(numbers)) for path in domain.paths])
        domain.group_names = list(numbers)


def _number_shared_groups(index: Index) -> None:
    """Numbers the groups that several domains have, also in the index's order."""
    domain_counts = Counter(name for domain in index.domains for name in domain.group_names)
    shared = [name for name, count in domain_counts.items() if count > 1]
    if not shared:
        return
    numbers = {name: number for number, name in enumerate(shared)}
    for domain in index.domains:
        domain.shared_groups = np.array([numbers.get(name, -1) for name in domain.group_names])[domain.groups]
