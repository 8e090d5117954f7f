"""The official split lists: lines of `relative/path label`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from domainbed_ext.datasets.index import Index, Part, name_key
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.utils import limits
from domainbed_ext.utils.text import read_typed_text

MAX_LIST_BYTES = limits.LIST_BYTES


class Listed(NamedTuple):
    """An image by its last two path steps, which are the same whatever prefix a copy of the list has."""

    class_name: str
    file_name: str


def read_list(path: Path) -> list[Listed]:
    """The class is the image's folder. Labels only have to agree with it, so their base and order are free."""
    if path.stat().st_size > MAX_LIST_BYTES:
        raise UserError(f"{path} is over {MAX_LIST_BYTES // 2**20} MB, the limit for a split list.")
    images = []
    label_of: dict[str, int] = {}
    class_of: dict[int, str] = {}
    for number, line in enumerate(read_typed_text(path).splitlines(), 1):
        if not line.strip():
            continue
        fields = line.strip().rsplit(None, 1)
        steps = [step for step in fields[0].strip('"').replace("\\", "/").split("/") if step]
        if len(fields) != 2 or not fields[1].isdecimal() or len(steps) < 2:
            raise UserError(f"{path}, line {number}: expected `domain/class/image label`, found {line[:200]!r}.")
        image, label = Listed(*steps[-2:]), int(fields[1])
        if label_of.setdefault(image.class_name, label) != label or class_of.setdefault(label, steps[-2]) != steps[-2]:
            raise UserError(
                f"{path}, line {number}: label {label} for the class folder {image.class_name!r} contradicts "
                "earlier lines. Each class must have one label of its own."
            )
        images.append(image)
    if not images:
        raise UserError(f"{path} lists no images.")
    return images


def read_parts(lists: dict[Part, Path]) -> dict[Listed, Part]:
    """Each image of one domain's lists with its part."""
    parts: dict[Listed, Part] = {}
    for part, path in lists.items():
        for image in read_list(path):
            if parts.setdefault(image, part) != part:
                raise UserError(f"{'/'.join(image)} is in both {lists[parts[image]]} and {path}.")
    return parts


def find_lists(
    folders: Sequence[Path], domain: str, endings: Sequence[tuple[str, str]], advice: str
) -> dict[Part, Path]:
    """A domain's training and validation lists, from the first folder that holds both."""
    for folder in folders:
        files = {name_key(file.name): file for file in folder.iterdir()} if folder.is_dir() else {}
        for pair in endings:
            keys = [name_key(domain + ending) for ending in pair]
            if all(key in files for key in keys):
                return {Part.TRAIN: files[keys[0]], Part.VAL: files[keys[1]]}
    wanted = " or ".join(f"{domain}{train} and {domain}{val}" for train, val in endings[::2])
    raise UserError(
        f"The split lists {wanted} are not in {' or '.join(map(str, folders))}. {advice} "
        """Lists that are elsewhere can be named with --hparams '{"split_dir": "PATH"}'."""
    )


def report_missing(missing: list[str], allowed: bool, index: Index, cause: str = "") -> None:
    if not missing:
        return
    message = f"The split lists name {counted(len(missing), 'absent file')}: {examples(missing)}. {cause}".strip()
    if not allowed:
        raise UserError(f"""{message} To go on without them, pass --hparams '{{"allow_missing_files": true}}'.""")
    index.notes.append(message)
    index.absent = missing
