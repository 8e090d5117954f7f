"""Count a dataset's images, list all problem files, and draw contact sheets."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext import hparam, inspection
from domainbed_ext.errors import EXIT_FAILED
from domainbed_ext.scripts import common


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("inspect_data", __doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--dataset", required=True)
    common.add_hparams(parser)
    parser.add_argument("--output_dir", type=Path, default=Path("contact_sheets"), help="for the contact sheets")
    return parser


def _inspect_data(options: argparse.Namespace) -> int:
    overrides = hparam.parse_overrides(hparam.with_split(options.hparams, options.split))
    return 0 if inspection.inspect(options.dataset, options.data_dir, overrides, options.output_dir) else EXIT_FAILED


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _inspect_data, argv)


if __name__ == "__main__":
    sys.exit(main())
