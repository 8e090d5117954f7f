"""The settings for reading one label sheet."""

import json
import shlex
from dataclasses import dataclass

from domainbed_ext.hparam import Hparam, Hparams, Space

# What a column can mean. A role's default heading is its name.
ROLES = ("path", "label", "domain", "split", "group")

SPACE: Space = {f"{role}_column": Hparam(role) for role in ROLES} | {
    "encoding": Hparam("utf-8"),
    "image_root": Hparam(None, kind=str),
    "split_values": Hparam(None, kind=dict),
    "skip_unlabeled": Hparam(False),
}


@dataclass(frozen=True)
class SheetSettings:
    """Says where each role's values are, and how to read the file. An empty heading means that there is no column."""

    path_column: str = "path"
    label_column: str = "label"
    domain_column: str = "domain"
    split_column: str = "split"
    group_column: str = "group"
    encoding: str = "utf-8"
    image_root: str | None = None
    split_values: tuple[tuple[str, str], ...] = ()
    skip_unlabeled: bool = False
    # Training takes these settings in --hparams. The commands that use a model take them as flags.
    as_flags: bool = False

    @classmethod
    def from_hparams(cls, hparams: Hparams, as_flags: bool = False) -> "SheetSettings":
        """Returns the settings among the hyperparameters, after checking their types."""
        values = {name: hparams.get(name, definition.default) for name, definition in SPACE.items()}
        for name, value in values.items():
            SPACE[name].check(name, value)
        split_values = values.pop("split_values") or {}
        pairs = tuple((str(value), str(split)) for value, split in split_values.items())
        return cls(**values, split_values=pairs, as_flags=as_flags)

    def heading(self, role: str) -> str:
        return getattr(self, f"{role}_column")

    def as_typed(self, name: str, value: object) -> str:
        """Returns a setting as the user would type it, for a message's advice."""
        if not self.as_flags:
            return f"--hparams {shlex.quote(json.dumps({name: value}, ensure_ascii=False))}"
        if value is True:
            return f"--{name}"
        return f"--{name} {shlex.quote(str(value))}"
