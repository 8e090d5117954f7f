"""Declares an option once, for the command line, the Python API and the stored plans.

An option is either a field of a dataclass, made with `option`, or a typed parameter of a function, described in the
`Args:` section of its docstring.
"""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Union

import docstring_parser

REQUIRED = inspect.Parameter.empty
# Annotate a list with this if its flag may be given without a value.
MAY_BE_EMPTY = "may be empty"
# Annotate a list with this if it takes all remaining words of the command line, flags included.
REST_OF_LINE = "rest of line"


@dataclass(frozen=True)
class OnCommandLine:
    """Annotates an option that takes objects in Python, such as a DataFrame, with the type that its flag takes."""

    type: Any


@dataclass(frozen=True)
class Option:
    """One keyword of a function, and the flag of the same name. An option without help is hidden from `--help`."""

    name: str
    type: Any
    default: Any = REQUIRED
    help: str | None = None

    @property
    def base_type(self) -> Any:
        """The type that the flag takes, without `| None` and without annotations."""
        return without_extras(self.command_line_type or self.type)

    @property
    def annotations(self) -> list[Any]:
        members = typing.get_args(self.type) if _is_union(self.type) else [self.type]
        return [note for member in members for note in getattr(member, "__metadata__", ())]

    @property
    def command_line_type(self) -> Any:
        return next((note.type for note in self.annotations if isinstance(note, OnCommandLine)), None)

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.base_type) is list


def option(default: Any, description: str) -> Any:
    """Returns a dataclass field that is also a keyword and a flag."""
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata={"help": description})
    return dataclasses.field(default=default, metadata={"help": description})


def options_of_class(declaration: type, only: Collection[str] | None = None) -> list[Option]:
    """Returns the options that a dataclass declares, or those of them that are named in `only`."""
    hints = typing.get_type_hints(declaration, include_extras=True)
    options = []
    for field in dataclasses.fields(declaration):
        if only is not None and field.name not in only:
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        default = None if default is dataclasses.MISSING else default
        options.append(Option(field.name, hints[field.name], default, field.metadata.get("help")))
    return options


def options_of_function(function: Callable[..., Any]) -> list[Option]:
    """Returns the options that a function's signature and docstring declare."""
    documented = docstring_parser.parse(inspect.getdoc(function) or "", docstring_parser.Style.GOOGLE).params
    helps = {entry.arg_name: " ".join((entry.description or "").split()) for entry in documented}
    return [
        Option(name, parameter.annotation, parameter.default, helps.get(name))
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]


def values_for(declaration: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the values that are fields of a dataclass."""
    names = {field.name for field in dataclasses.fields(declaration)}
    return {name: value for name, value in values.items() if name in names}


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """Returns the words of a command line that gives these values."""
    words = []
    for name, value in values.items():
        if value is None:
            continue
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no_{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif str(value).startswith("-"):
            # As a word of its own, the value would be read as a flag.
            words.append(f"--{name}={value}")
        else:
            words += [f"--{name}", str(value)]
    return words


def without_extras(annotation: Any) -> Any:
    """Strips `| None` and `Annotated` from a type."""
    if typing.get_origin(annotation) is Annotated:
        return without_extras(typing.get_args(annotation)[0])
    if _is_union(annotation):
        members = [member for member in typing.get_args(annotation) if member is not type(None)]
        if len(members) == 1:
            return without_extras(members[0])
    return annotation


def _is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (Union, types.UnionType)
