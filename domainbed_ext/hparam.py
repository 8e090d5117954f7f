"""Defines hyperparameters: their defaults, their random-search distributions and their valid values."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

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
    """A condition without which a hyperparameter has no effect: how a warning names it, and how to test it."""

    text: str
    holds: Callable[[Hparams], bool]


@dataclass(frozen=True)
class Hparam:
    """Defines one hyperparameter.

    Attributes:
        default: Its value in a run that does not set it.
        draw: Samples a value for a random search, from a NumPy `RandomState`.
        choices: The only values that it may have.
        low: The least value of a number, or of a list's items.
        high: The greatest value of a number, or of a list's items.
        kind: The type of its values, where that is not the type of the default.
        needs: The condition without which it has no effect.
        brings: The further hyperparameters that come with some of its values.
        item: For a list whose default is empty, a value of the items' type.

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
    brings: "dict[str, Space] | None" = None
    item: Any = 0.0

    def check(self, name: str, value: Any) -> None:
        """Raises if the value is not valid. The message calls the hyperparameter `name`."""
        if value is None and self.default is None:
            return
        if self.choices:
            self._check_choice(name, value)
            return
        kind = self.kind or type(self.default)
        if kind is list and isinstance(value, list):
            item_definition = Hparam(self.default[0] if self.default else self.item, low=self.low, high=self.high)
            for item in value:
                item_definition.check(f"each item of {name}", item)
        elif not _has_type(value, kind):
            _refuse(name, _KIND_NAMES.get(kind, kind.__name__), value)
        elif kind in (int, float):
            self._check_range(name, value)

    def _check_choice(self, name: str, value: Any) -> None:
        comparable = [choice for choice in self.choices if _has_type(value, type(choice))]
        if value in comparable:
            return
        if len(comparable) == len(self.choices):
            raise UnknownName(f"{name} value", value, self.choices)
        _refuse(name, "one of " + ", ".join(json.dumps(choice) for choice in self.choices), value)

    def _check_range(self, name: str, value: float) -> None:
        # This is false for NaN, for infinity, and for a whole number that no float can hold.
        is_finite = abs(value) < 1e308
        if is_finite and self.low <= value <= self.high:
            return
        bounds = []
        if self.low > -math.inf:
            bounds.append(f"at least {self.low:,}")
        if self.high < math.inf:
            bounds.append(f"at most {self.high:,}")
        _refuse(name, " and ".join(bounds) or "a finite number", value)


def _has_type(value: Any, kind: type) -> bool:
    """Says whether a value is of this type. A whole number passes for a float, but true does not pass for 1."""
    return type(value) is kind or (kind is float and type(value) is int)


def _refuse(name: str, wanted: str, value: Any) -> NoReturn:
    raise UserError(f"Hyperparameter {name} must be {wanted}, not {json.dumps(value, default=str)}.")


Space = dict[str, Hparam]


@dataclass(frozen=True)
class Context:
    """Describes what the defaults of hyperparameters may depend on.

    Attributes:
        dataset: The dataset's name.
        small: The backbone is a small network that is trained from scratch.
        n_steps: The usual length of a run.
        trains: What of a pretrained backbone trains: "all", its last "blocks", "adapters" on them, or only "heads".
        transformer: The backbone is a transformer.
        as_in_papers: The papers' and DomainBed's settings for the dataset apply.
        pretrained_resnet: All of a pretrained ResNet trains, which is what published settings were chosen for.
    """

    dataset: str = ""
    small: bool = False
    n_steps: int = 5001
    trains: str = "all"
    transformer: bool = False
    as_in_papers: bool = True
    pretrained_resnet: bool = False


def log_uniform(low_exponent: float, high_exponent: float) -> Draw:
    """Returns a draw of 10 ** u, where u is uniform between the exponents."""
    return lambda state: 10 ** state.uniform(low_exponent, high_exponent)


def log2_uniform_int(low_exponent: float, high_exponent: float) -> Draw:
    """Returns a draw of 2 ** u rounded down, where u is uniform between the exponents."""
    return lambda state: int(2 ** state.uniform(low_exponent, high_exponent))


def one_of(*values: Any) -> Draw:
    """Returns a draw of one of the values, each as likely as the others."""
    return lambda state: state.choice(values)


def defaults(space: Space) -> Hparams:
    """Returns the default of each hyperparameter. Lists are copied, so that no caller can change a default."""
    hparams = {}
    for name, definition in space.items():
        default = definition.default
        hparams[name] = list(default) if isinstance(default, list) else default
    return hparams


def with_defaults(space: Space, **values: Any) -> Space:
    """Returns the definitions of these names, each with another default."""
    return {name: replace(space[name], default=value) for name, value in values.items()}


def expanded(space: Space, given: Hparams) -> Space:
    """Adds the hyperparameters that the given values, or else the defaults, bring. It replaces no definition."""
    brought: Space = {}
    for name, definition in space.items():
        if definition.brings:
            value = given.get(name, definition.default)
            brought |= definition.brings.get(str(value), {})
    return space | {name: definition for name, definition in brought.items() if name not in space}


def plain(value: Any) -> Any:
    """Turns a NumPy scalar into Python's own type, which JSON and `weights_only=True` accept."""
    return value.item() if isinstance(value, np.generic) else value


def parse_overrides(text: str | None) -> Hparams:
    """Parses the JSON text of `--hparams`."""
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
    """Merges `--split` into the text of `--hparams`. Without one the text stays as typed, since job folders hash it."""
    if split is None:
        return text
    overrides = parse_overrides(text)
    if overrides.setdefault("split", split) != split:
        raise UserError(f"--split {split} contradicts the split in --hparams.")
    return format_overrides(overrides)


def format_overrides(overrides: Hparams) -> str | None:
    """Returns the text for `--hparams`, or None if there are no overrides."""
    return json.dumps(overrides, sort_keys=True) if overrides else None
