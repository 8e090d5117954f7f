"""Fit a run's temperature and its thresholds for abstaining. It also stores what inspect_site needs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.inference import calibrate
from domainbed_ext.scripts import common


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("calibrate", __doc__)
    parser.add_argument("--model", type=Path, required=True, help="a run folder, or a model file")
    common.add_labelled_images(parser, "the source validation images of the run")
    parser.add_argument("--output", type=Path, help="a JSON file for the fit; default: beside the model")
    return parser


def _calibrate(options: argparse.Namespace) -> None:
    calibrate.calibrate(
        options.model,
        options.images,
        options.data_dir,
        options.device,
        options.skip_bad_files,
        common.columns(options),
        options.output,
    )


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _calibrate, argv)


if __name__ == "__main__":
    sys.exit(main())
