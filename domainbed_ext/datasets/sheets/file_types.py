"""Opens a label sheet as a table, by the type of its file."""

import codecs
import warnings
from pathlib import Path

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.sheets import json_tables, parquet_tables, table, text_tables
from domainbed_ext.datasets.sheets.settings import NeedsSetting, SheetSettings
from domainbed_ext.datasets.sheets.table import Header, MissingRoles, SheetTable, refusing_damage
from domainbed_ext.errors import UserError, examples
from domainbed_ext.utils import extras, limits
from domainbed_ext.utils.text import read_typed_text

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNSUPPORTED = {
    **dict.fromkeys(
        [".xls", ".ods", ".numbers"], 'a kind of workbook that is not read. Save it as .xlsx or "CSV UTF-8".'
    ),
    ".feather": "a Feather table. Save it as Parquet: pandas.read_feather(FILE).to_parquet('labels.parquet').",
    ".xml": "XML, as CVAT and Pascal VOC write it. Export the labels as COCO's JSON, or as CSV with a row an image.",
    ".mat": "a MATLAB file. Read it with scipy.io.loadmat, and save a CSV file with a row for each image.",
    **dict.fromkeys([".zip", ".gz", ".bz2", ".xz"], "compressed. Unpack it, and give the sheet in it."),
}
_SUFFIXES = {*text_tables.SUFFIXES, *json_tables.SUFFIXES, *_WORKBOOK_SUFFIXES, ".parquet", *_UNSUPPORTED}


def is_sheet(path: Path) -> bool:
    """Says whether a path is named like a sheet, or is a folder that holds Parquet files and no images."""
    if not path.is_dir():
        return path.suffix.lower() in _SUFFIXES
    has_shards = False
    for _, file in folders.files_below(path):
        if folders.is_image(file.name):
            return False
        has_shards |= parquet_tables.is_parquet(file.name)
    return has_shards


def read_table(path: Path, settings: SheetSettings, missing_roles: MissingRoles) -> SheetTable:
    """Returns a file's table. A file with an unknown suffix is read as CSV."""
    if path.is_dir() or parquet_tables.is_parquet(path.name):
        return parquet_tables.read(path, settings.path_column)
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED:
        raise UserError(f"{path} is {_UNSUPPORTED[suffix]}")
    limits.check(f"The size of {path} in bytes", path.stat().st_size, limits.MANIFEST_BYTES)
    if suffix in _WORKBOOK_SUFFIXES:
        return _read_workbook(path, missing_roles)
    text = _read_text(path, settings)
    if suffix in json_tables.SUFFIXES:
        return json_tables.read(path, text)
    return text_tables.read(str(path), text, missing_roles)


def _read_text(path: Path, settings: SheetSettings) -> str:
    try:
        text = read_typed_text(path, settings.encoding, newline="")
    except UserError as error:
        with path.open("rb") as file:
            is_utf_16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        advice = """Or name its encoding: utf-16 for Excel's "Unicode Text", or a Windows code page such as cp1252."""
        raise NeedsSetting(f"{error} {advice}", "encoding", "utf-16" if is_utf_16 else "cp1252") from None
    if text[:100].count("\0") > 10:
        problem = (
            f"{path} is not {settings.encoding.upper()} text: it holds NULs. Save it as UTF-8, or name its encoding."
        )
        raise NeedsSetting(problem, "encoding", "utf-16")
    limits.check(f"The number of lines of {path}", max(text.count("\n"), text.count("\r")), limits.MANIFEST_LINES)
    return text


def _read_workbook(path: Path, missing_roles: MissingRoles) -> SheetTable:
    """Returns the one worksheet that has the required headings, or else the one that comes nearest."""
    import pandas as pd

    extras.require("sheets", "Reading a workbook")
    with refusing_damage(path, "a workbook"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and other things that are not read
        worksheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    tables = {}
    for title, cells in worksheets.items():
        grid = table.text_grid(cells)
        candidates = (Header(number, row.tolist()) for number, row in enumerate(grid, 1))
        header = table.find_header(str(path), candidates, missing_roles)
        if header.cells:
            numbers = range(header.line + 1, len(grid) + 1)
            tables[title] = table.from_grid(str(path), header.cells, grid[header.line :], numbers, unit="row")
    if not tables:
        raise UserError(f"{path} is empty.")
    with_images = [title for title in tables if "path" not in missing_roles(tables[title].header)]
    fewest_missing = min(len(missing_roles(tables[title].header)) for title in with_images or tables)
    best = [title for title in with_images or tables if len(missing_roles(tables[title].header)) == fewest_missing]
    if with_images and len(best) > 1:
        raise UserError(
            f"{path} lists images on several worksheets: {examples(best)}. Put all rows on one, or save the one that "
            "you mean as a file of its own."
        )
    return tables[best[0]]
