"""Keeps the digests of a model's groups, such as patients, in a private file beside the model's own.

A short name can be found from any digest by trying all names, and a salt that travels with the digest changes nothing.
So a model's file, which people share, holds none.
"""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
import torch

from domainbed_ext.datasets.seen_images import GROUPS
from domainbed_ext.errors import Damaged
from domainbed_ext.runs.formats import versions
from domainbed_ext.runs.storage.outputs import GROUPS_SUFFIX
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.utils import files

_LISTS = ("seen_images", "inherited_images")


class _Groups(msgspec.Struct):
    # Another model may have been copied over the one that these belong to.
    images_digest: str
    lists: dict[str, dict[str, list[int]]]


def save_model(path: Path, content: dict[str, Any]) -> None:
    """Writes a model's file without its groups, and these beside it."""
    lists = {name: {key: rows.tolist() for key, rows in content[name].items() if key in GROUPS} for name in _LISTS}
    if any(lists.values()):
        groups = _Groups(_images_digest(content), lists)
        files.write_text(path.with_suffix(GROUPS_SUFFIX), msgspec.json.encode(groups).decode())
    shared = {name: {key: rows for key, rows in content[name].items() if key not in GROUPS} for name in _LISTS}
    torch_files.save(path, content | shared, versions.MODEL)


def load_model(path: Path) -> dict[str, Any]:
    """Returns the content of a model's file, with its groups if they lie beside it."""
    content, groups_path = torch_files.load_model(path), path.with_suffix(GROUPS_SUFFIX)
    if not groups_path.exists():
        return content
    try:
        groups = msgspec.json.decode(groups_path.read_bytes(), type=_Groups)
    except msgspec.DecodeError:
        raise Damaged(f"{groups_path} is cut off or damaged. Copy it again, or delete it.") from None
    if groups.images_digest == _images_digest(content):
        for name in _LISTS:
            digests = groups.lists.get(name, {})
            content[name] |= {key: torch.tensor(values, dtype=torch.int64) for key, values in digests.items()}
    return content


def _images_digest(content: dict[str, Any]) -> str:
    trained = content["seen_images"].get("trained", torch.zeros(0))
    return hashlib.sha256(trained.numpy().tobytes()).hexdigest()
