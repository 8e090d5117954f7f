"""One hyperparameter: its default, its random-search distribution and its valid values."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.utils.text import typing_advice

Hparams = dict[str, Any]
Draw = Callable[[np.random.RandomState], Any]

_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a JSON object",
}


class Needs(NamedTuple):
    """What a hyperparameter has no effect without."""

    text: str
    holds: Callable[[Hparams], bool]


@dataclass(frozen=True)
class Hparam:
    """One hyperparameter. Values must be of the default's type; `kind` names it where the default is None.

    Attributes:
        default: Its value in a run that does not set it.
        draw: Samples a value for a random search, from a NumPy `RandomState`.
        choices: The only values that it may have.
        low: The least value of a number, or of a list's items.
        high: The greatest.

    Examples:
        >>> Hparam(0.1, log_uniform(-2, 0), low=0).check("penalty", 0.5)
    """

    default: Any
    draw: Draw | None = None
    choices: tuple[Any, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    kind: type | None = None
    needs: Needs | None = None
    # For some of its values, the further hyperparameters that come with that.
    brings: "dict[str, Space] | None" = None
    # For a list whose default has no item: a value of the items' type.
    item: Any = 0.0

    def check(self, name: str, value: Any) -> None:
        if value is None and self.default is None:
            return
        if any(type(choice) is type(value) and choice == value for choice in self.choices):
            return
        # 1 may stand for the choice 1.0.
        kinds = {float if type(one) is int else type(one) for one in (*self.choices, value)}
        if self.choices and len(kinds) > 1:
            listed = ", ".join(map(json.dumps, self.choices))
            raise UserError(f"Hyperparameter {name} must be one of {listed}, not {json.dumps(value, default=str)}.")
        kind: Any = self.kind or type(self.default)
        if kind is list and isinstance(value, list):
            for item in value:
                Hparam(self.default[0] if self.default else self.item, low=self.low, high=self.high).check(
                    f"each item of {name}", item
                )
        elif type(value) is not kind and not (kind is float and type(value) is int):
            wanted = _KIND_NAMES.get(kind, kind.__name__)
            raise UserError(f"Hyperparameter {name} must be {wanted}, not {json.dumps(value, default=str)}.")
        elif self.choices and value not in self.choices:
            raise UnknownName(f"{name} value", value, self.choices)
        elif kind in (int, float) and not (abs(value) < 1e308 and self.low <= value <= self.high):
            bounds = f"at least {self.low:,}" + (f" and at most {self.high:,}" if self.high < math.inf else "")
            raise UserError(f"Hyperparameter {name} must be {bounds}, not {value}.")


Space = dict[str, Hparam]


@dataclass(frozen=True)
class Context:
    """What defaults may depend on. `small` means a small network that is trained from scratch."""

    dataset: str = ""
    small: bool = False
    n_steps: int = 5001
    # What of a pretrained backbone trains: "all", its last "blocks", "adapters" on them, or the "heads" alone.
    trains: str = "all"
    transformer: bool = False
    # Whether the papers' and DomainBed's settings for the dataset apply.
    as_in_papers: bool = True
    # Whether all of a pretrained ResNet trains, which is what published methods' settings were chosen for.
    pretrained_resnet: bool = False


def log_uniform(low_exponent: float, high_exponent: float) -> Draw:
    return lambda state: 10 ** state.uniform(low_exponent, high_exponent)


def log2_uniform_int(low_exponent: float, high_exponent: float) -> Draw:
    return lambda state: int(2 ** state.uniform(low_exponent, high_exponent))


def one_of(*values: Any) -> Draw:
    return lambda state: state.choice(values)


def defaults(space: Space) -> Hparams:
    # Lists are copied so that no caller can change a default.
    return {name: h.default[:] if isinstance(h.default, list) else h.default for name, h in space.items()}


def with_defaults(space: Space, **values: Any) -> Space:
    """Returns the definitions of these names, each with another default."""
    return {name: replace(space[name], default=value) for name, value in values.items()}


def expanded(space: Space, given: Hparams) -> Space:
    """With what the given values, or else the defaults, bring. The space's own definitions stay."""
    brought: Space = {}
    for name, definition in space.items():
        if definition.brings:
            brought |= definition.brings.get(str(given.get(name, definition.default)), {})
    return space | {name: definition for name, definition in brought.items() if name not in space}


def plain(value: Any) -> Any:
    """NumPy scalars break JSON and `weights_only=True`."""
    return value.item() if isinstance(value, np.generic) else value


def parse_overrides(text: str | None) -> Hparams:
    """The value of `--hparams`."""
    if text is None or not text.strip():
        return {}
    advice = """Write it as JSON in single quotes, such as '{"lr": 1e-4, "freeze_bn": true}'."""
    try:
        overrides = json.loads(text)
    except ValueError as error:
        raise UserError(f"--hparams is not valid JSON ({error}): {text}\n{advice}{typing_advice(text)}") from None
    if not isinstance(overrides, dict):
        raise UserError(f"--hparams must be a JSON object, not {text}. {advice}")
    return overrides


def with_split(text: str | None, split: str | None) -> str | None:
    """`--hparams` with `--split` merged in. Otherwise as typed, since DomainBed's job folders hash the text."""
    if split is None:
        return text
    overrides = parse_overrides(text)
    if overrides.setdefault("split", split) != split:
        raise UserError(f"--split {split} contradicts the split in --hparams.")
    return format_overrides(overrides)


def format_overrides(overrides: Hparams) -> str | None:
    return json.dumps(overrides, sort_keys=True) if overrides else None
