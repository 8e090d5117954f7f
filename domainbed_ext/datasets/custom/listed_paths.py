"""From the paths that a sheet lists to the files on this machine."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from domainbed_ext.datasets import folders
from domainbed_ext.errors import UserError, examples

# Of a path that does not start from the sheet's folder: a URL's scheme, a drive, or the root.
_ANCHOR = re.compile(r"[A-Za-z][\w+.-]*:/+|/+|")
_ROWS_TRIED, _FOLDERS_TRIED = 20, 200


def located(cells: Sequence[str], home: Path, image_root: str | None) -> list[str]:
    """Paths from `home`, the sheet's folder, or absolute where they lie outside it. Ids get their file's extension."""
    paths, finder = [cell.replace("\\", "/") for cell in cells], _Finder()
    inside = root = os.path.join(home, "")
    if image_root:
        root = os.path.normpath(home / Path(image_root).expanduser())
        if not os.path.isdir(root):
            raise UserError(f"image_root is no folder: {root}. It is absolute, or starts from the sheet's folder.")
        prefixes = {anchor: finder.prefix(some, root)[0] for anchor, some in _by_anchor(paths).items()}
        paths = [path[len(prefixes[_anchor(path)]) :] for path in paths]
    return [
        path if "://" in path else finder.named(os.path.normpath(os.path.join(root, path))).removeprefix(inside)
        for path in paths
    ]


def likely_root(paths: Sequence[str], home: Path) -> Path | None:
    """A folder near the sheet in which most of these files are."""
    finder, some = _Finder(), max(_by_anchor(paths).values(), key=len)
    some = [min(some), max(some), *_sample(some)]  # the first two share no more than all do
    with suppress(OSError, UserError):
        for folder in itertools.islice(_near(home), _FOLDERS_TRIED):
            if finder.prefix(some, str(folder))[1] > 0.5:
                return folder
    return None


def _near(home: Path) -> Iterator[Path]:
    yield from (home, home.parent)
    yield from (inside := folders.subfolders(home))
    for folder in inside:
        yield from folders.subfolders(folder)


def _anchor(path: str) -> str:
    return _ANCHOR.match(path)[0]  # type: ignore[index]


def _by_anchor(paths: Sequence[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[_anchor(path)].append(path)
    return groups


def _sample(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: len(paths) // _ROWS_TRIED + 1]


class _Finder:
    """It lists each folder once."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, list[str]]] = {}

    def prefix(self, paths: Sequence[str], root: str) -> tuple[str, float]:
        """The least of the folders common to all paths that `root` stands for, and the share of files then found.

        One prefix serves all rows, so that a missing file is never replaced by its namesake in another folder.
        """
        shared, anchor, sample = os.path.commonprefix(paths), _anchor(paths[0]), _sample(paths)  # noqa: RUF071
        ends = [len(anchor), *(at + 1 for at in range(len(anchor), len(shared)) if shared[at] == "/")]
        found = [sum(os.path.isfile(self.named(os.path.join(root, path[end:]))) for path in sample) for end in ends]
        return shared[: ends[found.index(max(found))]], max(found) / len(sample)

    def named(self, path: str) -> str:
        """The one image with this stem, if the path is no file itself."""
        if folders.is_image(path) or os.path.isfile(path):
            return path
        folder, stem = os.path.split(path)
        if folder not in self._names:
            self._names[folder] = defaultdict(list)
            with suppress(OSError, ValueError):
                for name in filter(folders.is_image, os.listdir(folder)):
                    self._names[folder][name.rpartition(".")[0]].append(name)
        names = self._names[folder].get(stem, [stem])
        if len(names) > 1:
            raise UserError(
                f"{path} could be any of {examples(sorted(names))}. Write the extension in the sheet, or add it in "
                'path_column, as in "{HEADING}.jpg".'
            )
        return os.path.join(folder, names[0])
