"""The images that a command is given, and the user's own rows about them."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.custom import manifest, sheet
from domainbed_ext.datasets.custom.sheet import Reading, Sheet
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.utils.log import warn


@dataclass
class Given:
    """A row for each image, with the columns of all sheets. An image from a file or a folder has only `path`."""

    header: list[str] = field(default_factory=list)
    rows: list[Sequence[str]] = field(default_factory=list)
    # Of each row. None where a sheet's file is missing.
    paths: list[str | None] = field(default_factory=list)
    # Whether the row is a sheet's, and so comes back even without an answer.
    listed: list[bool] = field(default_factory=list)

    def add(
        self, header: Sequence[str], rows: Sequence[Sequence[str]], paths: Sequence[str | None], listed: bool
    ) -> None:
        known = _numbered(self.header)
        known += [column for column in _numbered(header) if column not in known]
        self.header = [name for name, _ in known]
        places = {column: place for place, column in enumerate(_numbered(header))}
        if known != list(places):
            rows = [[row[places[column]] if column in places else "" for column in known] for row in rows]
        self.rows += rows
        self.paths += paths
        self.listed += [listed] * len(paths)


def _numbered(header: Sequence[str]) -> list[tuple[str, int]]:
    """A heading may occur twice."""
    counts: Counter[str] = Counter()
    numbered = []
    for name in header:
        numbered.append((name, counts[name]))
        counts[name] += 1
    return numbered


def with_headings_of(trained: Hparams, given: Hparams | None) -> Hparams:
    """A new sheet has the headings of the run's, but an encoding and a root of its own."""
    return {name: value for name, value in trained.items() if name.endswith("_column")} | (given or {})


def read_sheet(
    place: Path, settings: Hparams, required: Collection[str], optional: Collection[str] = (), keep_rows: bool = False
) -> Sheet:
    reading = Reading.of(settings, as_flags=True)
    return manifest.read(place, manifest.Columns.of(settings), required, optional, reading, keep_rows)


def find(places: Sequence[Path], settings: Hparams, skip_missing: bool) -> Given:
    given = Given()
    ignored: list[str] = []
    for place in places:
        if sheet.is_sheet(place):
            _add_sheet(given, place, settings, skip_missing)
            continue
        if not place.exists():
            raise UserError(f"There is no file or folder {place}.")
        found = [] if place.is_dir() else [str(place)]
        for _, file in folders.files_below(place) if place.is_dir() else ():
            (found if folders.is_image(file.name) else ignored).append(file.path)
        given.add(["path"], [[path] for path in found], found, listed=False)
    if ignored:
        warn(f"Ignored {counted(len(ignored), 'file')} of no image type: {examples(ignored)}.")
    if not any(given.paths):
        raise UserError(f"There are no images in {examples(places)}.")
    return given


def _add_sheet(given: Given, place: Path, settings: Hparams, skip_missing: bool) -> None:
    listed = read_sheet(place, settings, ["path"], keep_rows=True)
    marks, missing = manifest.file_marks(listed)
    if len(missing) == len(marks):
        raise UserError(manifest.missing_message(listed, missing))
    if missing and not skip_missing:
        raise UserError(f"{manifest.missing_message(listed, missing)} To go on without them: --skip_bad_files")
    if missing:
        warn(f"{manifest.missing_message(listed, missing)} Their rows get no answer.")
    paths = zip(listed.columns["path"], marks, strict=True)
    files = [os.path.join(place.parent, path) if own else None for path, own in paths]
    given.add(listed.header, listed.rows, files, listed=True)
