"""Lists the images that a model is to score, with the readers and the checks that training uses."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.folders import FileMarks
from domainbed_ext.datasets.images import other_types
from domainbed_ext.datasets.index import Entry, Index, Part, make_domain, name_key
from domainbed_ext.datasets.sheets import file_types, frames, indexing
from domainbed_ext.datasets.sheets.settings import SheetSettings, naming_all_settings
from domainbed_ext.datasets.sheets.sheet import Sheet, read_sheet
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.utils.log import warn
from domainbed_ext.utils.options import option

if TYPE_CHECKING:
    import pandas as pd

Place = Union[str, os.PathLike[str], "pd.DataFrame"]


@dataclass(frozen=True)
class ImageOptions:
    """The options of every command that reads a user's images with a trained model."""

    path_column: str | None = option(None, "The heading of a sheet's paths. By default it is the one in training.")
    label_column: str | None = option(None, "The heading of a sheet's labels. By default it is the one in training.")
    domain_column: str | None = option(None, "The heading of a sheet's domains. By default it is found as in training.")
    group_column: str | None = option(
        None, "The heading of a sheet's groups, such as patients. By default it is found as in training."
    )
    encoding: str = option("utf-8", "The encoding of a sheet, such as utf-16 or cp1252.")
    image_root: str | None = option(None, "The folder of a sheet's images, absolute or from the sheet's folder.")
    skip_unlabeled: bool = option(False, "Skip the rows of a sheet that have no label.")
    skip_bad_files: bool = option(False, "Skip files that are missing or cannot be decoded.")


class _PlaceRows(NamedTuple):
    """The rows that one place stands for."""

    # Each row's file.
    files: list[str]
    # The user's own cells, or None for an image file or a folder.
    cells: pd.DataFrame | None = None


@dataclass
class ImageList:
    """The images at some places, and the user's own rows about them. `name` is what messages call the places."""

    name: str
    index: Index
    _places: list[_PlaceRows]

    @cached_property
    def paths(self) -> list[str]:
        """Every image's file, domain after domain."""
        return [file for domain in self.index.domains for file in domain.files()]

    def with_answers(self, positions: Sequence[int], answers: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
        """Returns the user's own rows in their order, with a column added for each answer.

        A sheet's row is kept even without an answer. A folder's files become rows of a column `path`, and those
        without an answer are dropped. An answer whose heading is taken gets the prefix `predicted_`.

        Args:
            positions: The places in `paths` of the images that were answered.
            answers: For each new heading, a value for each of the positions.
        """
        import pandas as pd

        answer_number = {self.paths[position]: number for number, position in enumerate(positions)}
        tables, row_files = [], []
        for files, cells in self._places:
            if cells is None:
                files = [file for file in files if file in answer_number]
                cells = pd.DataFrame({"path": files}, dtype=object)
            tables.append(cells)
            row_files += files
        rows = _concatenate(tables)
        # The number -1 is in no answer's index, so it gives a missing value.
        numbers = [answer_number.get(file, -1) for file in row_files]
        for heading, values in answers.items():
            column = pd.Series(values, dtype=object if _is_text(values) else None).reindex(numbers)
            rows.insert(len(rows.columns), _free_heading(heading, rows.columns), column.set_axis(rows.index))
        return rows


def list_images(
    places: Place | Sequence[Place],
    options: ImageOptions | None = None,
    *,
    class_names: Sequence[str] | None = None,
    trained: Hparams | None = None,
) -> ImageList:
    """Returns the images at these places, and warns of what it ignores.

    Args:
        places: Image files, folders, label sheets or DataFrames. Labelled images come from one folder or sheet.
        options: How to read them.
        class_names: The model's classes, if the images are to have labels. They tell a folder of classes from a folder
            of domains. Without them, the index has no classes and one domain, with the files in the order given.
        trained: The model's hyperparameters, whose headings are the defaults.
    """
    options = options or ImageOptions()
    sources = [_as_source(place) for place in (places if isinstance(places, list | tuple) else [places])]
    name = examples([source if isinstance(source, Path) else "the DataFrame" for source in sources])
    if not sources:
        raise UserError("No images were given.")
    if class_names is not None and len(sources) > 1:
        raise UserError(f"Labelled images come from one folder or sheet, and these are several: {name}.")

    def list_with(changes: Hparams) -> ImageList:
        changed = replace(options, **changes)
        if class_names is None:
            return _list_unlabelled(name, sources, changed, trained or {})
        if isinstance(sources[0], Path) and not file_types.is_sheet(sources[0]):
            return _list_class_folders(name, sources[0], class_names)
        return _list_labelled_sheet(name, sources[0], changed, class_names, trained or {})

    def check(changes: Hparams) -> None:
        list_with(changes)

    with naming_all_settings(check, {}, as_flags=True):
        images = list_with({})
    if not options.skip_bad_files:
        other_types.refuse(images.index.unread, "--skip_bad_files")
    for note in images.index.notes:
        warn(note)
    return images


def list_groups(places: Sequence[Place], options: ImageOptions, trained: Hparams) -> dict[str, str]:
    """Returns the group of each file that has one. In a folder only `group_column` gives them, as "folder:-1" does."""
    import pandas as pd

    group_of: dict[str, str] = {}
    required = ["path", "group"] if options.group_column else ["path"]
    for source in map(_as_source, places):
        with naming_all_settings(lambda _: None, {}, as_flags=True):
            if not isinstance(source, Path) or file_types.is_sheet(source):
                sheet = _read(source, options, trained, required, optional=["group"])
                files = _rows_of(sheet).files
            else:
                files, _ = _files_at(source)
                paths = pd.DataFrame({"path": [os.path.relpath(file, source) for file in files]}, dtype=object)
                sheet = _read(paths, ImageOptions(group_column=options.group_column), {}, required)
        group_of.update(zip(files, sheet.columns.get("group", ()), strict=False))
    return group_of


def read_partly_labelled(place: Place, options: ImageOptions, class_names: Sequence[str], trained: Hparams) -> Sheet:
    """Returns the paths and the labels of a sheet in which labels may be empty, and whose files need not be there."""
    with naming_all_settings(lambda _: None, {}, as_flags=True):
        sheet = _read(_as_source(place), options, trained, ["path", "label"], may_lack_labels=True)
    return sheet.with_classes(class_names)


def _as_source(place: Any) -> Path | pd.DataFrame:
    if isinstance(place, str | os.PathLike):
        return Path(place).expanduser()
    if not frames.is_frame(place):
        raise UserError(f"Images are given as paths or as a DataFrame, and not as {type(place).__name__}.")
    return frames.save(place) if frames.holds_images(place) else place


def _sheet_settings(options: ImageOptions, trained: Hparams) -> SheetSettings:
    """Returns the settings for a new sheet. It has the headings of the run's, but its own encoding and root."""
    # A run's "group_column": "group" does not keep a new sheet's patient_id from being found.
    headings = {
        name: value for name, value in trained.items() if name.endswith("_column") and name != f"{value}_column"
    }
    given = {name: value for name, value in asdict(options).items() if value is not None}
    return SheetSettings.from_hparams(headings | given, as_flags=True)


def _read(
    source: Path | pd.DataFrame, options: ImageOptions, trained: Hparams, required: Sequence[str], **keywords: Any
) -> Sheet:
    """Reads a new sheet. One that `inspect_site` wrote has its own headings, and not those of the run's sheet."""
    settings, plain = _sheet_settings(options, trained), _sheet_settings(options, {})
    return read_sheet(source, settings, required, if_plain=plain, **keywords)


def _rows_of(sheet: Sheet) -> _PlaceRows:
    folder = str(sheet.folder)
    return _PlaceRows([os.path.join(folder, path) for path in sheet.columns["path"]], sheet.table.rows)


def _list_labelled_sheet(
    name: str, source: Path | pd.DataFrame, options: ImageOptions, class_names: Sequence[str], trained: Hparams
) -> ImageList:
    # A heading that the user has named must be there. One from training need not.
    named = {"domain": options.domain_column, "group": options.group_column}
    required = ["path", "label", *(role for role, heading in named.items() if heading)]
    sheet = _read(source, options, trained, required, optional=named).with_classes(class_names)
    index = indexing.index_sheet(sheet, options.skip_bad_files, trained.get("groups_within_domains", False))
    if sheet.roles.likely_domain_heading:
        by_site = sheet.settings.as_typed("domain_column", sheet.roles.likely_domain_heading)
        index.notes.append(f"{sheet.name} has no domain column, so its rows are one domain. To part them: {by_site}")
    return ImageList(name, index, [_rows_of(sheet)])


def _list_class_folders(name: str, root: Path, class_names: Sequence[str]) -> ImageList:
    """Lists a folder of <class>/<image> or of <domain>/<class>/<image>."""
    if not root.is_dir():
        raise UserError(f"--images {root} is not a folder or a manifest.")
    children = folders.subfolders(root)
    classes_and_splits = {*map(name_key, class_names), *folders.SPLIT_FOLDERS}
    holds_classes = any(name_key(child.name) in classes_and_splits for child in children)
    is_one_domain = holds_classes or not any(map(folders.subfolders, children))
    domain_folders = [root] if is_one_domain else children
    index = folders.index_folders([(folder.resolve().name, folder) for folder in domain_folders])
    return ImageList(name, index, [_PlaceRows(domain.files()) for domain in index.domains])


def _list_unlabelled(
    name: str, sources: Sequence[Path | pd.DataFrame], options: ImageOptions, trained: Hparams
) -> ImageList:
    index = Index(classes=[], domains=[])
    places: list[_PlaceRows] = []
    marks_by_file: dict[str, FileMarks] = {}
    ignored: list[str] = []
    for source in sources:
        if isinstance(source, Path) and not file_types.is_sheet(source):
            images, others = _files_at(source)
            index.unread += other_types.unread(others, images)
            places.append(_PlaceRows(images))
            ignored += others
            marks = [file or folders.BROKEN_LINK for file in folders.marks_of_files(images)]
            marks_by_file.update(zip(images, marks, strict=True))
            continue
        sheet = _read(source, options, trained, ["path"])
        row_marks, missing = indexing.find_files(sheet, options.skip_bad_files)
        places.append(_rows_of(sheet))
        marks_by_file.update((path, file) for path, file in zip(places[-1].files, row_marks, strict=True) if file)
        index.lists += sheet.files
        if missing:
            index.absent += missing
            index.notes.append(f"{indexing.explain_missing(sheet, missing)} Their rows get no answer.")
    if ignored:
        index.notes.append(f"Ignored {counted(len(ignored), 'file')} of no image type: {examples(ignored)}.")
    if not marks_by_file:
        other_types.refuse(index.unread)
        raise UserError(" ".join([f"There are no images in {name}.", *index.notes]))
    entries = [Entry("", "", "", path, Part.NONE, *marks) for path, marks in marks_by_file.items()]
    index.domains.append(make_domain(name, Path(), entries, np.full(len(entries), -1)))
    return ImageList(name, index, places)


def _files_at(place: Path) -> tuple[list[str], list[str]]:
    """Returns the images below a folder, and its other files. A single file counts as an image whatever its name."""
    if not place.exists():
        raise UserError(f"There is no file or folder {place}.")
    if not place.is_dir():
        return [str(place)], []
    files = [file.path for _, file in folders.files_below(place)]
    return [file for file in files if folders.is_image(file)], [file for file in files if not folders.is_image(file)]


def _concatenate(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Returns the tables' rows under all of their headings. A heading may occur twice in a frame."""
    import pandas as pd

    if len(tables) == 1:
        return tables[0].copy()
    column_numbers: dict[tuple[Any, int], int] = {}
    numbered_frames = []
    for frame in tables:
        occurrences: Counter[Any] = Counter()
        numbers = []
        for heading in frame.columns:
            occurrences[heading] += 1
            numbers.append(column_numbers.setdefault((heading, occurrences[heading]), len(column_numbers)))
        numbered_frames.append(frame.set_axis(numbers, axis=1))
    rows = pd.concat(numbered_frames, ignore_index=True, sort=True)
    return rows.set_axis([heading for heading, _ in column_numbers], axis=1)


def _is_text(values: Sequence[Any]) -> bool:
    # pandas' own type for text cannot hold the names of files and folders that are not UTF-8.
    return len(values) > 0 and isinstance(values[0], str)


def _free_heading(heading: str, taken: Iterable[object]) -> str:
    lowercase = {str(other).lower() for other in taken}
    while heading in lowercase:
        heading = f"predicted_{heading}"
    return heading
