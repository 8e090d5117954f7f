"""Write a run's selected model as ONNX or as a torch.export program. Both load without this package."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.inference.exports import export
from domainbed_ext.scripts import common
from domainbed_ext.utils import log


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("export", __doc__)
    parser.add_argument("--model", type=Path, required=True, help="a run folder, or a model file")
    parser.add_argument("--output", type=Path, required=True, help="the .onnx or .pt2 file to write")
    common.add_calibration(parser)
    return parser


def _export(options: argparse.Namespace) -> None:
    export.export(options.model, options.output, options.calibration)
    log.info(f"Wrote {options.output}")


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _export, argv)


if __name__ == "__main__":
    sys.exit(main())
