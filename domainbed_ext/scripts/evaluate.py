"""Score a run's selected model: accuracy, calibration, and how well its uncertainty finds its errors."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.api import models as api
from domainbed_ext.inference import evaluate
from domainbed_ext.scripts import common
from domainbed_ext.utils import log


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("evaluate", __doc__)
    parser.add_argument("--model", type=Path, nargs="+", required=True, help="run folders, or model files")
    common.add_labelled_images(parser, "the splits of the run")
    parser.add_argument("--coverage", type=float, nargs="+", help="of a calibrated model; default: 0.9 0.8")
    common.add_calibration(parser)
    common.add_report(parser)
    return parser


def _evaluate(options: argparse.Namespace) -> None:
    log.info(evaluate.as_text(api.evaluate(**vars(options))))


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _evaluate, argv)


if __name__ == "__main__":
    sys.exit(main())
