"""Decides which of a sheet's columns has which role: the path, the label, the domain, the split or the group."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.index import Part, name_key
from domainbed_ext.datasets.sheets import columns
from domainbed_ext.datasets.sheets.columns import ColumnReader, Headings
from domainbed_ext.datasets.sheets.settings import ANY_LABEL, OPTIONAL_ROLES, NeedsSetting, SheetSettings
from domainbed_ext.datasets.sheets.table import SheetTable
from domainbed_ext.errors import UserError, examples

# These patterns match a heading in lower case, without its separators and punctuation.
_ID = "(ids?|uid|instanceuid|identifier|no|nr|num|number|code|name|idx|index|key)"
_PLAIN_HEADINGS = {
    "domain": f"(domain|site|hospital|cent(er|re)|clinic|institution|facility){_ID}?",
    "split": f"(data|dataset|official)?(split|partition)({_ID}|type)?|train(val|valid)?(or)?(val|test)(split)?",
    "group": (
        f"(id|anon|anonymi[sz]ed)?(patient|subject|participant|donor|individual|case|lesion|slide|specimen|video){_ID}?"
        f"|(group|pat|subj|person|animal|mouse|study|exam|series|scan|wsi|seq|sequence|clip){_ID}|pid|ptid|mrn"
    ),
}
# These name the split if one of their values does. `dataset` holds the split in RxRx1, and the source in HAM10000.
_MAY_NAME_THE_SPLIT = ".*split.*|(data|image|sub)?set(name|type)?|usage|fold"
# A column of true and false under one of these headings is a split too. The names are those of false and true.
_SPLIT_FLAGS = {
    **dict.fromkeys(["istrain", "istraining", "istrainingimg", "istrainingimage"], ("test", "train")),
    **dict.fromkeys(["isval", "isvalid", "isvalidation"], ("train", "val")),
    "istest": ("train", "test"),
}
# These might mean something else, so they are only suggested.
_LIKELY_HEADINGS = {
    "path": ["id", "id_code", "img", "name"],
    "label": ["y", "target", "category", "category_id", "diagnosis", "dx", "species", "breed"],
    "domain": ["location", "camera", "source", "region", "place", "style"],
}
# One-hot columns and paths are recognised by this many rows.
_ROWS_SAMPLED = 200


@dataclass
class Roles:
    """The columns of a table that have a role."""

    readers: dict[str, ColumnReader]
    # By role, what was taken for it without a setting and under another heading than the role's name.
    found: dict[str, str]
    # The positions of the columns that the readers read.
    used: set[int]
    # If the sheet has no domain column: a heading that may be meant for one, and how to name the domains.
    likely_domain_heading: str | None = None
    missing_domain: NeedsSetting | None = None


def missing_roles(settings: SheetSettings, required: Collection[str], header: Sequence[str]) -> set[str]:
    """Returns the required roles that have no column under this header."""
    return set(required) - Headings(header).readers(_names(settings, required)).keys()


def _names(settings: SheetSettings, roles: Collection[str]) -> dict[str, str]:
    headings = {role: settings.heading(role) for role in roles}
    return {role: role if heading is None else heading for role, heading in headings.items() if heading != ""}


def assign(table: SheetTable, settings: SheetSettings, required: Collection[str], optional: Collection[str]) -> Roles:
    """Returns a reader for each required role, and for each optional one that the table has."""
    names = _names(settings, [*required, *optional])
    if table.images:
        names["path"] = table.images.heading
    headings = Headings(table.header)
    roles = Roles(headings.readers(names), {}, headings.used)
    _check_headings_are_unique(table, headings)
    sample = replace(table, rows=table.rows.iloc[:_ROWS_SAMPLED], numbers=table.numbers[:_ROWS_SAMPLED])
    if names.get("label") == ANY_LABEL:
        roles.readers["label"] = lambda table: ["any"] * len(table.numbers)
    elif names.get("label") == "label" and "label" not in roles.readers and "path" in roles.readers:
        _find_one_hot_labels(sample, headings, roles)
    for role in OPTIONAL_ROLES:
        # The role's own name as a setting means that column alone. Any other heading here comes from training.
        if role in names and role not in required and settings.heading(role) != role:
            _find_by_heading(role, table, headings, roles, is_named=settings.heading(role) is not None)

    read_paths = roles.readers.get("path")
    needs = [
        _explain_missing(role, names, sample, headings, read_paths) for role in required if role not in roles.readers
    ]
    if needs:
        # Nothing more can be checked without the paths, so they come last unless their column can be guessed.
        raise min(needs, key=lambda need: need.name == "path_column" and need.value is None)
    if not table.numbers:
        raise UserError(f"{table.name} has no rows below its header.")
    if "domain" in names and "domain" not in roles.readers:
        roles.likely_domain_heading = _likely_heading("domain", headings)
        roles.missing_domain = _explain_missing("domain", names, sample, headings, read_paths)
    return roles


def _check_headings_are_unique(table: SheetTable, headings: Headings) -> None:
    keys = list(map(name_key, headings.header))
    for position in sorted(headings.used):
        if keys.count(keys[position]) > 1:
            raise UserError(f"{table.name}: two columns are named {headings.header[position]!r}. Rename one.")


def _binary_columns(sample: SheetTable, headings: Headings) -> list[int]:
    """Returns the positions of the unused columns that hold only zeros and ones, and are no split."""
    unused = [position for position in headings.unused() if _key(headings.header[position]) not in _SPLIT_FLAGS]
    return [position for position in unused if sample.numbers and columns.is_binary(sample.column(position))]


def _find_one_hot_labels(sample: SheetTable, headings: Headings, roles: Roles) -> None:
    """Reads the columns of zeros and ones as labels, if each of the other columns has a role."""
    one_hot = _binary_columns(sample, headings)
    others = [position for position in headings.unused() if position not in one_hot]
    if len(one_hot) > 1 and all(any(_is_plain(role, sample, other) for role in OPTIONAL_ROLES) for other in others):
        roles.readers["label"] = partial(columns.read_one_hot, one_hot)
        roles.found["label"] = "|".join(headings.header[position] for position in one_hot)
        headings.used.update(one_hot)


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _is_plain(role: str, table: SheetTable, position: int) -> bool:
    """Says whether a column plainly holds this role. One that is empty holds nothing."""
    key = _key(table.header[position])
    if re.fullmatch(_PLAIN_HEADINGS[role], key):
        return any(table.column(position))
    if role != "split":
        return False
    if key in _SPLIT_FLAGS:
        return columns.is_binary(table.column(position))
    if re.fullmatch(_MAY_NAME_THE_SPLIT, key):
        values = set(table.column(position))
        return len(values) > 1 and any(map(folders.split_named, values))
    # Under any other heading, all values must be names of splits. The first one saves reading most columns.
    if not table.numbers or name_key(str(table.rows.iloc[0, position])) not in folders.SPLIT_FOLDERS:
        return False
    parts = {folders.SPLIT_FOLDERS.get(name_key(value)) for value in set(table.column(position))}
    return Part.TRAIN in parts and None not in parts and len(parts) > 1


def _find_by_heading(role: str, table: SheetTable, headings: Headings, roles: Roles, is_named: bool) -> None:
    """Gives a role the one column that plainly holds it, and raises if there are several."""
    has_column = role in roles.readers
    if has_column and (is_named or role != "group"):
        return
    free = sorted({*headings.unused(), *headings.in_paths})
    candidates = [position for position in free if _is_plain(role, table, position)]
    if has_column:
        # `group` may also be a trial's arm or a slide. It serves as long as it keeps each patient whole.
        groups = roles.readers[role](table)
        candidates = [position for position in candidates if _is_divided(table.column(position), groups)]
    if not candidates:
        return
    if has_column or len(candidates) > 1:
        values = {table.header[position]: set(table.column(position)) for position in candidates}
        rivals = " and ".join(map(repr, [role] * has_column + list(values)))
        # The largest groups are the safest, and an empty cell would be refused.
        best = min(values, key=lambda heading: ("" in values[heading], len(values[heading]) if role == "group" else 0))
        raise NeedsSetting(f"The {role}s of {table.name} could be in {rivals}. Choose one.", f"{role}_column", best)
    (position,) = candidates
    headings.used.add(position)
    roles.found[role] = table.header[position]
    roles.readers[role] = partial(_read_split if role == "split" else SheetTable.column, position=position)


def _is_divided(units: Sequence[str], groups: Sequence[str]) -> bool:
    """Says whether the rows of some unit lie in several groups."""
    pairs = {(unit, group) for unit, group in zip(units, groups, strict=True) if unit}
    return len(pairs) > len(dict(pairs))


def _read_split(table: SheetTable, position: int) -> list[str]:
    cells, meanings = table.column(position), _SPLIT_FLAGS.get(_key(table.header[position]))
    return [cell and meanings[columns.IS_HOT[cell.lower()]] for cell in cells] if meanings else cells


def _likely_heading(role: str, headings: Headings) -> str | None:
    """Returns an unused heading that may be meant for this role."""
    unused = {name_key(headings.header[position]): headings.header[position] for position in headings.unused()}
    keys = map(name_key, [role, *columns.OTHER_HEADINGS.get(role, []), *_LIKELY_HEADINGS.get(role, [])])
    return next((unused[key] for key in keys if key in unused), None)


def _explain_missing(
    role: str, names: dict[str, str], sample: SheetTable, headings: Headings, read_paths: ColumnReader | None
) -> NeedsSetting:
    """Returns an error that names a missing column and those that are there, with a guess at what is meant."""
    present = examples([repr(heading[:40]) for heading in headings.header if heading], 20)
    problem = f"{sample.name} has no column named {names[role]!r}. {sample.headings_are} {present or 'nothing'}."
    if role == "path":
        guess, reason = _guess_paths(sample, headings)
    else:
        guess, reason = _guess(role, sample, headings, read_paths(sample)[0] if read_paths and sample.numbers else "")
    return NeedsSetting(f"{problem} {reason}".strip(), f"{role}_column", guess)


def _guess_paths(sample: SheetTable, headings: Headings) -> tuple[str | None, str]:
    """Returns the likeliest heading of the paths, or None, and a sentence about it."""
    with_images = [position for position in headings.unused() if any(map(folders.is_image, sample.column(position)))]
    heading = headings.header[with_images[0]] if with_images else _likely_heading("path", headings)
    if heading:
        return heading, f"The paths may be in {heading!r}."
    return None, (
        'A path can also be built from several columns, as in "{patient}/{id}.png". If there is no header, add a '
        "first line such as path,label,domain."
    )


def _guess(role: str, sample: SheetTable, headings: Headings, first_path: str) -> tuple[str | None, str]:
    """Returns the likeliest setting for a role, or None, and a sentence about it."""
    unused = headings.unused()
    plain = [position for position in unused if role in OPTIONAL_ROLES and _is_plain(role, sample, position)]
    heading = headings.header[plain[0]] if plain else _likely_heading(role, headings)
    one_hot = _binary_columns(sample, headings) if role == "label" else []
    if len(one_hot) > 1 and not heading:
        return "|".join(headings.header[position] for position in one_hot), "The labels may be one-hot columns."
    if role == "label" and first_path and len(unused) == 1 and not _likely_heading("domain", headings):
        heading = heading or headings.header[unused[0]]
    if heading:
        return heading, f"The {role}s may be in {heading!r}."
    steps = columns.folders_of(first_path)
    if steps and role in ("label", "domain"):
        number = len(steps) if role == "label" else max(1, len(steps) - 1)
        return f"folder:{number}", f"The {role}s may be in the paths, as {steps[number - 1]!r} is in {first_path}."
    return None, ""
