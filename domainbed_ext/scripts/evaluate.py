"""Score a run's selected model: accuracy, calibration, and how well its uncertainty finds its errors."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext import log
from domainbed_ext.inference import scoring
from domainbed_ext.scripts import common


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("evaluate", __doc__)
    parser.add_argument("--model", type=Path, nargs="+", required=True, help="run folders, or model files")
    data = parser.add_mutually_exclusive_group()
    data.add_argument(
        "--images", type=Path, help="<class>/<image> or <domain>/<class>/<image>; default: the splits of the run"
    )
    data.add_argument("--data_dir", help="the data of the run, if it has moved")
    parser.add_argument("--output", type=Path, help="also write the figures to this JSON file")
    common.add_inference_flags(parser)
    return parser


def _evaluate(options: argparse.Namespace) -> None:
    scores = scoring.evaluate(options.model, options.images, options.data_dir, options.device, options.skip_bad_files)
    log.info(scoring.as_text(scores))
    if options.output:
        scoring.write_json(scores, options.output)


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _evaluate, argv)


if __name__ == "__main__":
    sys.exit(main())
