"""Named columns of a label sheet, in whichever form it is saved. Every cell stays text."""

import itertools
import json
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from domainbed_ext.datasets.custom import columns, csv_sheets, json_sheets
from domainbed_ext.datasets.custom.columns import Getter, Headings
from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparam, Hparams, Space
from domainbed_ext.utils import limits
from domainbed_ext.utils.text import read_typed_text

SPACE: Space = {
    "encoding": Hparam("utf-8"),
    "image_root": Hparam(None, kind=str),
    "split_values": Hparam(None, kind=dict),
    "skip_unlabeled": Hparam(False),
}
_BY_PANDAS = "Save it as CSV: pandas.{}(FILE).to_csv('labels.csv', index=False)."
_NOT_READ = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods", ".numbers"], 'a workbook. Save its sheet as "CSV UTF-8".'),
    ".parquet": f"a Parquet table. {_BY_PANDAS.format('read_parquet')} The images must be files of their own.",
    ".feather": f"a Feather table. {_BY_PANDAS.format('read_feather')}",
    ".xml": "XML, as CVAT and Pascal VOC write it. Export the labels as COCO's JSON, or as CSV with a row an image.",
    ".mat": "a MATLAB file. Read it with scipy.io.loadmat, and save a CSV file with a row for each image.",
    **dict.fromkeys([".zip", ".gz", ".bz2", ".xz"], "compressed. Unpack it, and give the sheet in it."),
}
_ROWS_SAMPLED = 200


class Reading(NamedTuple):
    """The settings for reading one sheet. With `as_flags`, messages name them as predict and evaluate take them."""

    encoding: str = "utf-8"
    image_root: str | None = None
    split_values: tuple[tuple[str, str], ...] = ()
    skip_unlabeled: bool = False
    as_flags: bool = False

    @classmethod
    def of(cls, hparams: Hparams, as_flags: bool = False) -> "Reading":
        values = {name: hparams.get(name, definition.default) for name, definition in SPACE.items()}
        for name, value in values.items():
            SPACE[name].check(name, value)
        pairs = tuple((str(value), str(split)) for value, split in (values.pop("split_values") or {}).items())
        return cls(**values, split_values=pairs, as_flags=as_flags)

    def setting(self, name: str, value: object) -> str:
        """As the user would type it."""
        if self.as_flags:
            return f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}"
        return f"--hparams {shlex.quote(json.dumps({name: value}, ensure_ascii=False))}"


class Sheet(NamedTuple):
    path: Path
    # Of each row, its line in the file.
    lines: list[int]
    # By role. An optional column that the file lacks is absent.
    columns: dict[str, list[str]]
    reading: Reading = Reading()
    notes: Sequence[str] = ()
    header: Sequence[str] = ()
    # All cells, where they were asked for.
    rows: Sequence[Sequence[str]] = ()


def is_sheet(path: Path) -> bool:
    return path.suffix.lower() in (*csv_sheets.SUFFIXES, *json_sheets.SUFFIXES, *_NOT_READ) and not path.is_dir()


def read(
    path: Path,
    names: Mapping[str, str],
    required: Collection[str],
    reading: Reading | None = None,
    keep_rows: bool = False,
) -> Sheet:
    """`names` says where each role's value is, as `columns` describes."""
    reading = reading or Reading()
    header, rows, getters, notes = _open(path, names, required, reading)
    lines, kept = [], []
    by_role: dict[str, list[str]] = {role: [] for role in names if role in getters}
    targets = [(by_role[role].append, getters[role]) for role in by_role]
    for line, cells in rows:
        lines.append(line)
        if keep_rows:
            kept.append(cells)
        try:
            for append, getter in targets:
                append(getter(cells))
        except KeyError as error:
            raise UserError(f"{path}, line {line} has {error} in a one-hot column, which takes 0 and 1.") from None
    if not lines:
        raise UserError(f"{path} has no rows below its header.")
    return Sheet(path, lines, by_role, reading, notes, header, kept)


def _open(
    path: Path, names: Mapping[str, str], required: Collection[str], reading: Reading
) -> tuple[list[str], Iterator[tuple[int, list[str]]], dict[str, Getter], list[str]]:
    def lacking(header: list[str]) -> int:
        return len(set(required) - Headings(header).getters(names).keys())

    text, form = _text(path, reading), "What seems to be its header has"
    if is_json := path.suffix.lower() in json_sheets.SUFFIXES:
        (header, rows), form = json_sheets.table(path, text), "Its objects have"
    elif listed := csv_sheets.headerless(path, text):
        (header, rows), form = listed, "It is a list with no header, whose columns are taken to be"
    else:
        header, rows = csv_sheets.table(path, text, lacking)
    headings, notes = Headings(header), []
    getters, keys = headings.getters(names), list(map(name_key, header))
    for place in sorted(headings.used):
        if keys.count(keys[place]) > 1:
            raise UserError(f"{path}: two columns are named {header[place]!r}. Rename one.")
    if absent := [role for role in required if role not in getters]:
        if not is_json and "path" in absent:
            csv_sheets.check_header_is_not_further_down(path, text, lacking, len(absent))
        first = list(itertools.islice(rows, _ROWS_SAMPLED)) if "path" in getters else []
        rows, sample = itertools.chain(first, rows), [cells for _, cells in first]
        hot = headings.of_zeros_and_ones(sample) if sample else []
        if "label" in absent and names["label"] == "label" and len(hot) > 1 and hot == headings.unused():
            getters["label"] = headings.one_hot(hot)
            notes.append(f"{path} has no label column, so {examples([header[at] for at in hot])} are read as one-hot.")
            absent.remove("label")
        if absent:
            path_cell = getters["path"](sample[0]) if sample else ""
            shown = examples([repr(cell[:40]) for cell in header if cell], 20)
            raise UserError(
                f"{path} has no column named {' or '.join(repr(names[role]) for role in absent)}. "
                + (f"{form} {shown}. " if shown else "It is empty. ")
                + " ".join(_advice(role, headings, hot, path_cell, reading) for role in absent)
            )
    return header, rows, getters, notes


def _text(path: Path, reading: Reading) -> str:
    if other_form := _NOT_READ.get(path.suffix.lower()):
        raise UserError(f"{path} is {other_form}")
    limits.check(f"The size of {path} in bytes", path.stat().st_size, limits.MANIFEST_BYTES)
    advice = (
        f"""Or name its encoding: {reading.setting("encoding", "utf-16")} for Excel's "Unicode Text", or a Windows """
        "code page such as cp1252."
    )
    text = read_typed_text(path, reading.encoding, advice, newline="")
    if text[:100].count("\0") > 10:
        raise UserError(f"{path} is not {reading.encoding.upper()} text: it holds NULs. Save it as UTF-8. {advice}")
    limits.check(f"The number of lines of {path}", max(text.count("\n"), text.count("\r")), limits.MANIFEST_LINES)
    return text


def _advice(role: str, headings: Headings, hot: Sequence[int], path_cell: str, reading: Reading) -> str:
    def setting(value: str) -> str:
        return reading.setting(f"{role}_column", value)

    likely = headings.likely(role)
    ways = [f"Name the {role}'s column, as in {setting(likely or 'HEADING')}"]
    if role == "path":
        ways.append('build it from several, as in "{patient}/{id}.png"')
        ways.append("if there is no header, add a first line such as path,label,domain")
    elif role == "label" and len(hot) > 1:
        ways.append(f"name one-hot columns with {setting('|'.join(headings.header[at] for at in hot))}")
    elif (steps := columns.folders_of(path_cell)) and not likely:
        number = len(steps) if role == "label" else max(1, len(steps) - 1)
        ways.append(f"take it from the paths: {setting(f'folder:{number}')} gives {steps[number - 1]!r} of {path_cell}")
    elif role == "domain" and not likely:
        ways.append("add a column that says which site, camera or source each image is from")
    return "; or ".join(ways) + "."
