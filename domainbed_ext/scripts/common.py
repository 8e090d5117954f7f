"""What all commands share: errors without a traceback, and the flags that several take."""

import argparse
import errno
import sys
from collections.abc import Callable, Sequence

from domainbed_ext import hparam, plugins
from domainbed_ext.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, UserError
from domainbed_ext.training.arguments import KEEP_MODELS


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m domainbed_ext.scripts.{name}", description=description)
    parser.add_argument(
        "--plugins",
        nargs="+",
        default=[],
        metavar="MODULE",
        help="modules that register algorithms, datasets or launchers",
    )
    return parser


def run(
    parser: argparse.ArgumentParser,
    action: Callable[[argparse.Namespace], int | None],
    argv: Sequence[str] | None,
) -> int:
    """Parses, acts, and returns the exit code."""
    options = parser.parse_args(argv)
    try:
        plugins.load(options.plugins)
        return action(options) or 0
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except OSError as error:
        if error.errno != errno.EPIPE:  # `| head` closes the pipe
            print(f"Error: {error}", file=sys.stderr)
        return EXIT_FAILED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED


def add_hparams(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hparams", help="""hyperparameters as JSON, such as '{"backbone": "resnet18.a1_in1k"}'""")
    parser.add_argument("--split", choices=("domainbed", "official"), help="short for the hyperparameter of this name")


def hparams_text(options: argparse.Namespace) -> str | None:
    """`--hparams` with `--split` merged in. Otherwise as typed, since DomainBed's job folders hash the text."""
    if options.split is None:
        return options.hparams
    overrides = hparam.parse_overrides(options.hparams)
    if overrides.setdefault("split", options.split) != options.split:
        raise UserError(f"--split {options.split} contradicts the split in --hparams.")
    return hparam.format_overrides(overrides)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")


def add_keep_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep_models", choices=KEEP_MODELS, help="the last and the selected model (all), the selected one, or none"
    )


def add_inference_flags(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--skip_bad_files", action="store_true", help="leave out files that cannot be decoded")
