"""What all commands share: messages on the console, errors without a traceback, and the flags that several take."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from domainbed_ext import plugins
from domainbed_ext.runs.arguments import KEEP_MODELS, LOGGERS
from domainbed_ext.utils import log

_READING = ("encoding", "image_root", "skip_unlabeled")


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"domainbed-ext {name}", description=description)
    add_plugins(parser)
    return parser


def add_plugins(parser: argparse.ArgumentParser, default: object = ()) -> None:
    parser.add_argument(
        "--plugins",
        nargs="+",
        default=default,
        metavar="MODULE",
        help="modules that register algorithms, datasets, metrics, hooks or launchers",
    )


def run(
    make: Callable[[], argparse.ArgumentParser],
    action: Callable[[argparse.Namespace], int | None],
    argv: Sequence[str] | None,
) -> int:
    """Parses, acts, and returns the exit code."""

    def parse_and_act() -> int | None:
        # First, since a plugin's launcher adds flags.
        early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        add_plugins(early)
        plugins.load(early.parse_known_args(argv)[0].plugins)
        options = make().parse_args(argv)
        plugins.load(options.plugins)
        return action(options)

    with log.on_console():
        return log.exit_code(parse_and_act, interruptible=True)


def add_hparams(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hparams", help="""hyperparameters as JSON, such as '{"backbone": "resnet18.a1_in1k"}'""")
    parser.add_argument("--split", choices=("domainbed", "official"), help="short for the hyperparameter of this name")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--keep_models", choices=KEEP_MODELS, help="the last and the selected model (all), the selected one, or none")
    add("--metric", help="what selects the step of model_best.pkl; default: accuracy")
    add("--log_to", nargs="+", choices=LOGGERS, help="also send each checkpoint's record there")
    add_device(parser)


def add_inference_flags(parser: argparse.ArgumentParser, roles: Sequence[str] = ("path",)) -> None:
    add_device(parser)
    parser.add_argument("--skip_bad_files", action="store_true", help="leave out files that are missing or broken")
    for role in roles:
        parser.add_argument(f"--{role}_column", help="its heading in a manifest; default: as in training")
    parser.add_argument("--encoding", help="of a manifest, such as utf-16 or cp1252; default: utf-8")
    parser.add_argument("--image_root", help="the folder of a manifest's images, absolute or from the manifest's")


def add_calibration(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calibration", type=Path, help="a fit from calibrate --output; default: the model's own")


def add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="also write a JSON file or, if the name ends in .html, a page")
    parser.add_argument("--no_thumbnails", dest="thumbnails", action="store_false", help="keep images off the page")


def add_labelled_images(parser: argparse.ArgumentParser, default: str) -> None:
    data = parser.add_mutually_exclusive_group()
    layouts = "a manifest, or a folder of <class>/<image> or <domain>/<class>/<image>"
    data.add_argument("--images", type=Path, help=f"{layouts}; default: {default}")
    data.add_argument("--data_dir", help="the data of the run, if it has moved")
    add_inference_flags(parser, ("path", "label", "domain"))
    parser.add_argument("--skip_unlabeled", action="store_true", help="pass over a manifest's rows that have no label")


def columns(options: argparse.Namespace) -> dict[str, Any]:
    """The settings for reading a manifest that were given."""
    names = [name for name in vars(options) if name.endswith("_column") or name in _READING]
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}
