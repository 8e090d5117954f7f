"""The settings for reading one label sheet, and one message that names all those which a sheet lacks."""

import json
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from domainbed_ext.errors import UserError, counted
from domainbed_ext.hparam import Hparam, Hparams, Space

# A sheet need not have these columns. Where their setting is None, they are found by their headings.
OPTIONAL_ROLES = ("domain", "split", "group")

SPACE: Space = {
    "path_column": Hparam("path"),
    "label_column": Hparam("label"),
    **{f"{role}_column": Hparam(None, kind=str) for role in OPTIONAL_ROLES},
    "encoding": Hparam("utf-8"),
    "image_root": Hparam(None, kind=str),
    "split_values": Hparam(None, kind=dict),
    "skip_unlabeled": Hparam(False),
}
# As the label's heading, this gives all rows one label. No user can type it.
ANY_LABEL = "\0"
# Where a column cannot be guessed, the rest of the sheet is checked with these in its place.
_STAND_INS = {"label_column": ANY_LABEL} | {f"{role}_column": "" for role in OPTIONAL_ROLES}


@dataclass(frozen=True)
class SheetSettings:
    """Says where each role's values are, and how to read the file. An empty heading means that there is no column."""

    path_column: str = "path"
    label_column: str = "label"
    domain_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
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

    def heading(self, role: str) -> str | None:
        return getattr(self, f"{role}_column")

    def as_typed(self, name: str, value: object) -> str:
        """Returns a setting as the user would type it, for a message's advice."""
        return _as_typed({name: value}, self.as_flags)


def _as_typed(values: Hparams, as_flags: bool) -> str:
    if not as_flags:
        return f"--hparams {shlex.quote(json.dumps(values, ensure_ascii=False))}"
    flags = (f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}" for name, value in values.items())
    return " ".join(flags)


class NeedsSetting(UserError):
    """A sheet cannot be read without a setting. `value` is the likeliest one, or None if it cannot be guessed."""

    def __init__(self, problem: str, name: str, value: Any) -> None:
        super().__init__(problem)
        self.name, self.value = name, value


# Reads a sheet with these settings. It may return a remark for the message.
Check = Callable[[Hparams], str | None]


@contextmanager
def naming_all_settings(check: Check, given: Hparams, as_flags: bool = False) -> Iterator[None]:
    """Turns a NeedsSetting into one UserError that names all the settings which the sheet needs.

    They are found by following the advice: `check` reads the sheet again with each likely value, until it succeeds.
    """
    try:
        yield
    except NeedsSetting as first:
        needs, remark = _follow_advice(first, check, given)
        raise UserError(_describe(needs, remark, given, as_flags)) from None


def _follow_advice(first: NeedsSetting, check: Check, given: Hparams) -> tuple[list[NeedsSetting], str]:
    """Returns the settings that are needed, and a remark on what is left with them."""
    needs = [first]
    while needs[-1].value is not None or needs[-1].name in _STAND_INS:
        tried = {need.name: _STAND_INS[need.name] if need.value is None else need.value for need in needs}
        try:
            return needs, check(given | tried) or ""
        except NeedsSetting as further:
            if further.name in tried:
                break
            needs.append(further)
        except UserError as fault:
            # A stand-in may be the cause of the fault.
            return needs, "" if any(need.value is None for need in needs) else f"This must be mended too: {fault}"
    return needs, ""


def _describe(needs: list[NeedsSetting], remark: str, given: Hparams, as_flags: bool) -> str:
    # A second --hparams replaces the first, so the advice repeats the sheet's settings that were given.
    kept = {} if as_flags else {name: given[name] for name in SPACE if name in given}
    values = {name: value for name, value in kept.items() if value != SPACE[name].default}
    for need in needs:
        placeholder = "HEADING" if need.name.endswith("_column") else "FOLDER"
        values[need.name] = placeholder if need.value is None else need.value
    lines = [str(needs[0])]
    if len(needs) > 1:
        lines = [f"The sheet needs {counted(len(needs), 'setting')}.", *(f"- {need.name}: {need}" for need in needs)]
    if remark:
        lines.append(remark)
    is_complete = all(need.value is not None for need in needs)
    lines.append(f"{'If this is right, add' if is_complete else 'Fill this in, and add'} it to the command:")
    return "\n".join([*lines, f"  {_as_typed(values, as_flags)}"])
