"""Finds the files on this machine that a sheet's paths stand for."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from domainbed_ext.datasets import folders
from domainbed_ext.errors import UserError, examples

# How a path starts if it does not start from the sheet's folder: with a URL's scheme, a drive, or the root.
_ANCHOR = re.compile(r"[A-Za-z][\w+.-]*:/+|/+")
_ROWS_TRIED = 20
_FOLDERS_TRIED = 200


def locate(cells: Sequence[str], sheet_folder: Path, image_root: str | None) -> list[str]:
    """Returns paths from the sheet's folder, or absolute ones where they lie outside it. An id gets its extension."""
    paths = [cell.replace("\\", "/") for cell in cells]
    finder = _FileFinder()
    root = str(sheet_folder)
    if image_root:
        root = os.path.normpath(sheet_folder / Path(image_root).expanduser())
        if not os.path.isdir(root):
            raise UserError(f"image_root is no folder: {root}. It is absolute, or starts from the sheet's folder.")
        prefixes = {anchor: finder.prefix_for(similar, root)[0] for anchor, similar in _by_anchor(paths).items()}
        paths = [path.removeprefix(prefixes[_anchor(path)]) for path in paths]
    inside_sheet_folder = os.path.join(sheet_folder, "")

    def locate_one(path: str) -> str:
        if "://" in path:
            return path
        return finder.with_extension(os.path.normpath(os.path.join(root, path))).removeprefix(inside_sheet_folder)

    return list(map(locate_one, paths))


def likely_root(paths: Sequence[str], sheet_folder: Path) -> Path | None:
    """Returns a folder near the sheet that holds most of these files, if there is one."""
    finder = _FileFinder()
    commonest = max(_by_anchor(paths).values(), key=len)
    # With the first and the last in sorted order, the sample has the same common prefix as all paths.
    sample = [min(commonest), max(commonest), *_sample(commonest)]
    with suppress(OSError, UserError):
        for folder in itertools.islice(_folders_near(sheet_folder), _FOLDERS_TRIED):
            _, share_found = finder.prefix_for(sample, str(folder))
            if share_found > 0.5:
                return folder
    return None


def _folders_near(folder: Path) -> Iterator[Path]:
    yield folder
    yield folder.parent
    children = folders.subfolders(folder)
    yield from children
    for child in children:
        yield from folders.subfolders(child)


def _anchor(path: str) -> str:
    match = _ANCHOR.match(path)
    return match[0] if match else ""


def _by_anchor(paths: Sequence[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[_anchor(path)].append(path)
    return groups


def _sample(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: len(paths) // _ROWS_TRIED + 1]


class _FileFinder:
    """Looks for files, and lists each folder only once."""

    def __init__(self) -> None:
        self._images_by_stem: dict[str, dict[str, list[str]]] = {}

    def prefix_for(self, paths: Sequence[str], root: str) -> tuple[str, float]:
        """Returns the paths' shortest common prefix that `root` stands for, and the share of files then found.

        One prefix serves all rows, so that a missing file is never replaced by its namesake in another folder.
        """
        common = os.path.commonprefix(paths)  # noqa: RUF071
        anchor_length = len(_anchor(paths[0]))
        lengths = [anchor_length, *(end + 1 for end in range(anchor_length, len(common)) if common[end] == "/")]
        sample = _sample(paths)

        def count_found(prefix_length: int) -> int:
            files = (self.with_extension(os.path.join(root, path[prefix_length:])) for path in sample)
            return sum(map(os.path.isfile, files))

        best = max(lengths, key=count_found)
        return common[:best], count_found(best) / len(sample)

    def with_extension(self, path: str) -> str:
        """Returns the path of the one image with this stem, unless the path names a file already."""
        if folders.is_image(path) or os.path.isfile(path):
            return path
        folder, stem = os.path.split(path)
        if folder not in self._images_by_stem:
            self._images_by_stem[folder] = defaultdict(list)
            with suppress(OSError, ValueError):
                for name in filter(folders.is_image, os.listdir(folder)):
                    self._images_by_stem[folder][name.rpartition(".")[0]].append(name)
        names = self._images_by_stem[folder].get(stem, [stem])
        if len(names) > 1:
            raise UserError(
                f"{path} could be any of {examples(sorted(names))}. Write the extension in the sheet, or add it in "
                'path_column, as in "{HEADING}.jpg".'
            )
        return os.path.join(folder, names[0])
