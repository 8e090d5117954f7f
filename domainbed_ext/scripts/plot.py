"""Draw a figure, as PDF and PNG."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.api import tables as api
from domainbed_ext.scripts import common


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("plot", __doc__)
    kinds = parser.add_subparsers(dest="figure", required=True)
    lambdas = kinds.add_parser("lambdas", help="accuracy against the hyperparameters that a recipe varied")
    lambdas.add_argument("--input_dir", type=Path, required=True)
    curves = kinds.add_parser("curves", help="online against averaged accuracy over training")
    tsne = kinds.add_parser("tsne", help="features by domain and by class, runs side by side")
    uncertainty = kinds.add_parser(
        "uncertainty", help="uncertainty on source and unseen domains; accuracy against coverage"
    )
    for kind in (curves, tsne, uncertainty):
        kind.add_argument("--runs", type=Path, nargs="+", required=True, help="run folders")
    for kind in (tsne, uncertainty):
        kind.add_argument("--data_dir", help="the data of the runs, if it has moved")
    for kind in kinds.choices.values():
        common.add_plugins(kind, argparse.SUPPRESS)
        kind.add_argument("--output", type=Path, required=True, help="the path of the files, without .pdf or .png")
    return parser


def _plot(options: argparse.Namespace) -> None:
    api.plot(**vars(options))


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _plot, argv)


if __name__ == "__main__":
    sys.exit(main())
