"""Runs a function of the API from the command line. Its flags are made from its options."""

import argparse
import inspect
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from domainbed_ext import plugins
from domainbed_ext.api.command import PLUGINS, options_of
from domainbed_ext.utils import log
from domainbed_ext.utils.options import MAY_BE_EMPTY, REQUIRED, REST_OF_LINE, Option, without_extras

Result = TypeVar("Result")


def run(
    function: Callable[..., Result],
    argv: Sequence[str] | None,
    report: Callable[[Result], int | None] = lambda _: None,
    positional: Collection[str] = (),
    required: Collection[str] = (),
) -> int:
    """Parses the command line, calls the function with it, and returns the exit code.

    Args:
        function: A function that is decorated with `command`. The command has its name.
        argv: The words after the command's name. None takes those of this process.
        report: Prints the function's result, and may return an exit code.
        positional: The options that are typed without a flag.
        required: The options that Python's callers may leave out, but the command needs.
    """

    def parse_and_call() -> int | None:
        _load_plugins(argv)
        given = vars(make_parser(function, positional, required).parse_args(argv))
        return report(function(**given))

    with log.on_console():
        return log.exit_code(parse_and_call, interruptible=True)


def make_parser(
    function: Callable[..., Any], positional: Collection[str] = (), required: Collection[str] = ()
) -> argparse.ArgumentParser:
    """Returns a parser whose result holds only the options that were typed."""
    summary = (inspect.getdoc(function) or "").split("\n\n")[0]
    parser = argparse.ArgumentParser(
        prog=f"domainbed-ext {function.__name__}", description=summary, argument_default=argparse.SUPPRESS
    )
    for option in options_of(function):
        if REST_OF_LINE in option.annotations:
            parser.add_argument(option.name, nargs=argparse.REMAINDER, help=_help(option))
        elif option.name in positional:
            parser.add_argument(
                option.name, help=_help(replace(option, default=REQUIRED)), **_value_settings(option.base_type)
            )
        else:
            _add_flag(parser, option, option.default is REQUIRED or option.name in required)
    return parser


def _load_plugins(argv: Sequence[str] | None) -> None:
    """Imports `--plugins` before the other flags are parsed, because a plugin's launcher adds flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    _add_flag(parser, PLUGINS, required=False)
    plugins.load(parser.parse_known_args(argv)[0].plugins or [])


class _AddPair(argparse.Action):
    """Collects each `--flag KEY VALUE` in a dict."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        key, value = values
        vars(namespace).setdefault(self.dest, {})[key] = value


def _add_flag(parser: argparse.ArgumentParser, option: Option, required: bool) -> None:
    flag, kind = f"--{option.name}", option.base_type
    if kind is bool:
        # Both forms exist, and the help shows the one that changes the default.
        help_on, help_off = (argparse.SUPPRESS, _help(option)) if option.default else (_help(option), argparse.SUPPRESS)
        parser.add_argument(flag, action="store_true", help=help_on)
        parser.add_argument(f"--no_{option.name}", dest=option.name, action="store_false", help=help_off)
    elif typing.get_origin(kind) is dict:
        parser.add_argument(flag, nargs=2, action=_AddPair, metavar=("KEY", "VALUE"), help=_help(option))
    elif option.is_list:
        count = "*" if MAY_BE_EMPTY in option.annotations else "+"
        settings = _value_settings(typing.get_args(kind)[0])
        parser.add_argument(flag, nargs=count, required=required, help=_help(option), **settings)
    else:
        parser.add_argument(flag, required=required, help=_help(option), **_value_settings(kind))


def _value_settings(kind: Any) -> dict[str, Any]:
    """Returns argparse's settings for one value of a type."""
    kind = without_extras(kind)
    if typing.get_origin(kind) is Literal:
        choices = typing.get_args(kind)
        return {"choices": choices, "type": type(choices[0])}
    return {"type": kind if kind in (int, float, Path) else str}


def _help(option: Option) -> str:
    if option.help is None:
        return argparse.SUPPRESS
    text, default = option.help, option.default
    if default is True:
        text = f"Turns this off: {text}"
    elif default not in (REQUIRED, None, [], {}) and default is not False:
        text += f" The default is {' '.join(map(str, default)) if isinstance(default, list) else default}."
    return text.replace("%", "%%")
