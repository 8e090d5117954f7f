"""Classify images with a run's selected model, or with an ensemble of several."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.inference import predict
from domainbed_ext.scripts import common
from domainbed_ext.utils import log


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("predict", __doc__)
    parser.add_argument("--model", type=Path, nargs="+", required=True, help="run folders, or model files")
    parser.add_argument(
        "--images", type=Path, nargs="+", required=True, help="image files, folders of them, or manifests"
    )
    parser.add_argument("--output", type=Path, required=True, help="the CSV file to write")
    parser.add_argument(
        "--coverage",
        type=float,
        help="add a column `abstain`, set so that this share of the calibration images is answered",
    )
    common.add_calibration(parser)
    common.add_inference_flags(parser)
    return parser


def _predict(options: argparse.Namespace) -> None:
    count = predict.write_csv(
        options.model,
        options.images,
        options.output,
        options.device,
        options.skip_bad_files,
        options.coverage,
        common.columns(options),
        options.calibration,
    )
    log.info(f"Wrote {count:,} predictions to {options.output}")


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _predict, argv)


if __name__ == "__main__":
    sys.exit(main())
