"""Makes a function into a command: it gains shared options, and its arguments are checked and converted."""

import functools
import inspect
import json
import os
import re
import reprlib
import textwrap
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from domainbed_ext import datasets, hparam, plugins
from domainbed_ext.datasets.sheets import frames
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.utils.options import REQUIRED, Option, options_of_class, options_of_function

Result = TypeVar("Result")
# A dataclass, a list of options, or a function that lists options which plugins can add to.
Group = type | Sequence[Option] | Callable[[], Sequence[Option]]

PLUGINS = Option(
    "plugins",
    list[str],
    [],
    "Modules to import first, which register algorithms, datasets, metrics, hooks or launchers.",
)
SPLIT = Option(
    "split", Literal["domainbed", "official"] | None, None, "The split protocol. This sets the hyperparameter `split`."
)


@dataclass(frozen=True)
class _Declaration:
    own: list[Option]
    groups: Sequence[Group]

    def shared(self, with_plugins: bool) -> list[Option]:
        """Returns the options of the groups, except those that the function declares itself."""
        by_name: dict[str, Option] = {}
        for group in self.groups:
            if isinstance(group, type):
                group = options_of_class(group)
            elif callable(group):
                group = group() if with_plugins else []
            by_name |= {option.name: option for option in group}
        for option in self.own:
            by_name.pop(option.name, None)
        return list(by_name.values())

    def options(self, with_plugins: bool = True) -> list[Option]:
        options = self.own + self.shared(with_plugins)
        if not any(option.name == PLUGINS.name for option in options):
            options.append(PLUGINS)
        return options


def command(*groups: Group) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Returns a decorator that makes a function of the API into a command.

    The function's parameters and the groups' options become its keywords and flags. Those of the groups arrive in the
    function's `**options`, and only if the caller gave them. A value of None means the default. Every command takes
    `plugins`, which are imported before anything else is done.

    The function receives the types that it declares. A caller may pass one item for a list, a string or a
    `TrainResult` for a path, a class for the name of an algorithm or a dataset, a dict for `hparams`, and a DataFrame
    for `data_dir`.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        declaration = _Declaration(options_of_function(function), groups)
        signature = _full_signature(function, declaration)

        @functools.wraps(function)
        def checked(*positional: Any, **keywords: Any) -> Result:
            given = dict(signature.bind_partial(*positional).arguments, **keywords)
            given = {name: value for name, value in given.items() if value is not None}
            plugins.load(_converted(PLUGINS, given.get("plugins", [])))
            options = {option.name: option for option in declaration.options()}
            _check_names(function.__name__, given, options)
            if frames.is_frame(given.get("data_dir")):
                given = _with_frame_saved(given, options)
            if options["plugins"] is PLUGINS and PLUGINS not in declaration.shared(with_plugins=False):
                given.pop("plugins", None)
            return function(**{name: _converted(options[name], value) for name, value in given.items()})

        vars(checked).update(__signature__=signature, declaration=declaration)
        checked.__doc__ = _full_docstring(function, declaration)
        return checked

    return decorate


def options_of(function: Callable[..., Any], with_plugins: bool = True) -> list[Option]:
    """Returns all options of a command. `with_plugins` adds those that depend on what is registered."""
    return vars(function)["declaration"].options(with_plugins)


def merge_split(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options with `split` moved into `hparams`."""
    merged = dict(options)
    hparams = hparam.with_split(merged.pop("hparams", None) or None, merged.pop("split", None))
    return merged if hparams is None else merged | {"hparams": hparams}


def _check_names(command_name: str, given: dict[str, Any], options: dict[str, Option]) -> None:
    for name in given:
        if name not in options:
            advice = "Hyperparameters go in `hparams`." if "hparams" in options else ""
            raise UnknownName("keyword", name, options, advice)
    for name, option in options.items():
        if option.default is REQUIRED and given.get(name, REQUIRED) is REQUIRED:
            raise UserError(f"{command_name} needs `{name}`.")


def _with_frame_saved(given: dict[str, Any], options: dict[str, Option]) -> dict[str, Any]:
    """Replaces a DataFrame in `data_dir` by a file, which a resumed run and a sweep's workers can read."""
    output_dir = given.get("output_dir", options["output_dir"].default) if "output_dir" in options else None
    default_dataset = {"dataset": "Manifest"} if "dataset" in options else {}
    return default_dataset | given | {"data_dir": frames.save(given["data_dir"], output_dir)}


def _converted(option: Option, value: Any) -> Any:
    """Converts a caller's value to the option's type, or raises UserError."""
    if option.command_line_type is not None:
        return value
    value = _plain(value)
    if option.is_list and not isinstance(value, list):
        value = [value]
    if option.base_type is str and isinstance(value, dict):
        value = _as_json(option.name, value)
    if typing.get_origin(option.base_type) is Literal and value not in typing.get_args(option.base_type):
        raise UnknownName(option.name, value, typing.get_args(option.base_type))
    try:
        converted = msgspec.convert(value, option.type, dec_hook=_as_path)
    except msgspec.ValidationError as error:
        raise UserError(f"`{option.name}` (--{option.name}) cannot be {reprlib.repr(value)}. {error}.") from None
    # DomainBed's job folders hash the text of a number, so 0 must not become 0.0.
    return value if isinstance(value, int) else converted


def _plain(value: Any) -> Any:
    """Converts paths, classes, tuples and NumPy's values to what JSON can hold. A class is registered on the way."""
    if isinstance(value, type):
        return _register(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, list | tuple | range | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, typing.Mapping):
        return {key: item if isinstance(item, type) else _plain(item) for key, item in value.items()}
    return value


def _register(definition: type[Any]) -> str:
    if issubclass(definition, datasets.MultipleDomainDataset):
        return datasets.register_dataset(definition).__name__
    from domainbed_ext import algorithms  # imports torch

    return algorithms.register_algorithm(definition).__name__


def _as_json(name: str, values: dict[str, Any]) -> str:
    def refuse(value: Any) -> None:
        raise UserError(f"`{name}` holds {value!r}, which is no number, text or list.")

    return json.dumps(values, sort_keys=True, default=refuse) if values else ""


def _as_path(wanted: type, value: Any) -> Any:
    if wanted is Path and isinstance(value, str):
        return Path(value)
    raise TypeError(f"Expected a {wanted.__name__.lower()}")


def _full_signature(function: Callable[..., Any], declaration: _Declaration) -> inspect.Signature:
    signature = inspect.signature(function)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    shared = [
        inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option.type)
        for option in declaration.options(with_plugins=False)[len(own) :]
    ]
    return signature.replace(parameters=own + shared)


def _full_docstring(function: Callable[..., Any], declaration: _Declaration) -> str:
    """Returns the function's docstring with the shared options added to its `Args:` section."""
    docstring = inspect.getdoc(function) or ""
    entries = [
        textwrap.fill(f"{option.name}: {option.help}", 116, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for option in declaration.options(with_plugins=False)[len(declaration.own) :]
        if option.help
    ]
    section = re.search(r"^Args:(\n .*)*", docstring, re.MULTILINE)
    if section is None:
        return "\n".join([docstring, "", "Args:", *entries])
    return "\n".join([docstring[: section.end()], *entries]) + docstring[section.end() :]
