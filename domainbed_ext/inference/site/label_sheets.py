"""Writes the sheets of images that a user is to label, and reads them when they are filled in."""

import csv
import difflib
import filecmp
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from domainbed_ext.datasets import listing
from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.listing import ImageList, ImageOptions, Place
from domainbed_ext.datasets.sheets.sheet import CHOSEN_AS, Sheet
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.inference.relative_paths import common_folder
from domainbed_ext.reporting.render.escape import csv_line, spreadsheet
from domainbed_ext.utils import files

# Each row of the list for training has this under the heading CHOSEN_AS, where a spreadsheet keeps it.
LEAST_FAMILIAR = "least familiar"


class Labels(NamedTuple):
    """A filled-in sheet, and by the position of each of its images at the site the label, which may be empty."""

    sheet: Sheet
    by_position: dict[int, str]


def check_writable(path: Path) -> None:
    """Raises unless the path is that of a new CSV file, or of a sheet to label in which nothing is filled in."""
    if path.suffix.lower() != ".csv":
        raise UserError(f"A sheet to label is written as CSV, so {path} needs to end in .csv.")
    if not path.is_file():
        return
    header, *rows = list(csv.reader(path.read_text("utf-8-sig", "replace").splitlines())) or [["path", "label"]]
    is_ours = header[:2] == ["path", "label"] and set(header[2:]) <= {"domain", "group", CHOSEN_AS}
    if not is_ours or any(len(row) != len(header) or row[1] for row in rows):
        raise UserError(f"{path} has been filled in or edited, and that work would be lost. Choose another name.")


def write(path: Path, images: Sequence[str], columns: Mapping[str, Sequence[str]]) -> None:
    """Writes a sheet. Its paths are absolute, so that it can be moved, and so that none begins like a formula."""
    rows = zip(map(os.path.abspath, images), *columns.values(), strict=True)
    text = "".join(csv_line(map(spreadsheet, row)) for row in [("path", *columns), *rows])
    check_writable(path)
    # Excel reads UTF-8 only after a byte order mark.
    files.write_text(path, text if text.isascii() else f"\ufeff{text}")


def is_training_list(images: ImageList | Sheet) -> bool:
    """Says whether a sheet has rows from a list of the least familiar images."""
    rows = images.table.rows if isinstance(images, Sheet) else images.with_answers([], {})
    marks = rows.loc[:, [name_key(str(heading)) == name_key(CHOSEN_AS) for heading in rows.columns]]
    return any(name_key(str(cell)) == name_key(LEAST_FAMILIAR) for cell in marks.to_numpy().ravel())


def read(
    place: Place, site_files: Sequence[str], options: ImageOptions, class_names: Sequence[str], trained: Hparams
) -> Labels:
    """Returns the labels that a sheet gives some of a site's images."""
    sheet = listing.read_partly_labelled(place, options, class_names, trained)
    if is_training_list(sheet):
        raise UserError(
            f"{sheet.name} lists the least familiar images, which are for training, and are no measure of the site. "
            "--labels takes a random sample, which --to_label writes."
        )
    if not any(sheet.columns["label"]):
        raise UserError(
            f"{sheet.name} has no labels yet. Write each image's class into its column of labels, and save it."
        )
    listed = [os.path.join(sheet.folder, path) for path in sheet.columns["path"]]
    positions = _find_at_site(listed, site_files)
    absent = [f"{listed[row]} ({sheet.table.where(row)})" for row, position in enumerate(positions) if position is None]
    if absent:
        raise UserError(
            f"{sheet.name} lists {counted(len(absent), 'image')} that --images lacks: {examples(absent, 3)}. Give the "
            "images that the sample was drawn from."
        )
    by_position: dict[int, str] = {}
    for file, position, label in zip(listed, positions, sheet.columns["label"], strict=True):
        assert position is not None
        earlier = by_position.get(position)
        if earlier and label and earlier != label:
            raise UserError(f"{sheet.name} labels {file} both {earlier!r} and {label!r}. Keep one row for each image.")
        by_position[position] = earlier or label
    return Labels(sheet, by_position)


def _find_at_site(listed: Sequence[str], site_files: Sequence[str]) -> list[int | None]:
    """Returns the position of each listed file at the site, or None. The site's folder may have moved since."""
    above_site = common_folder(site_files).parent
    by_path = {os.path.realpath(file): position for position, file in enumerate(site_files)}
    by_path |= {os.path.abspath(file): position for position, file in enumerate(site_files)}
    by_ending = {_steps(os.path.relpath(file, above_site)): position for position, file in enumerate(site_files)}

    def find(file: str) -> int | None:
        for path in (os.path.abspath(file), os.path.realpath(file)):
            if path in by_path:
                return by_path[path]
        steps = _steps(file)
        position = next((by_ending[steps[start:]] for start in range(len(steps)) if steps[start:] in by_ending), None)
        if position is not None and os.path.exists(file) and not filecmp.cmp(file, site_files[position], False):
            return None
        return position

    return list(map(find, listed))


def _steps(path: str) -> tuple[str, ...]:
    """Returns the folders and the name of a path, as they come back from a sheet."""
    return PurePosixPath(files.encoded(path).decode().replace("\\", "/")).parts


def resembled_class(label: str, class_names: Iterable[str]) -> str | None:
    """Returns the class that a label may be a misspelling of. Names that differ in their digits are apart."""

    def digits(name: str) -> list[str]:
        return [character for character in name if character.isdigit()]

    candidates = {name_key(name): name for name in class_names if digits(name) == digits(label)}
    nearest = difflib.get_close_matches(name_key(label), candidates, n=1, cutoff=0.65)
    return candidates[nearest[0]] if nearest else None
