"""The program `domainbed-ext`, which has every script as a subcommand."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from domainbed_ext import scripts
from domainbed_ext.version import __version__

COMMANDS = sorted({module.name for module in pkgutil.iter_modules(scripts.__path__)} - {"cli", "command_line"})


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="domainbed-ext", epilog="Each command has its own --help.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, type=lambda name: name.replace("-", "_"))
    command = parser.parse_args(words[:1]).command
    # `--plugins` must find a module in the current folder, as under `python -m`. It comes last, and so hides nothing.
    sys.path.append("")
    return importlib.import_module(f"{scripts.__name__}.{command}").main(words[1:])


if __name__ == "__main__":
    sys.exit(main())
