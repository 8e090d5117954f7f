"""Fetch datasets into a data folder, in the layout that training reads."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.datasets.download import install, sources
from domainbed_ext.errors import EXIT_FAILED
from domainbed_ext.scripts import common


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("download", __doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--datasets", nargs="+", default=sources.DEFAULT_DATASETS, help="default: %(default)s")
    parser.add_argument("--archive", type=Path, nargs="+", default=[], help="archives of one dataset, fetched by hand")
    parser.add_argument("--archive_folder", help="the folder in them to take, where they hold several copies")
    return parser


def _download(options: argparse.Namespace) -> int:
    return (
        0
        if install.download(options.datasets, options.data_dir, options.archive, options.archive_folder)
        else EXIT_FAILED
    )


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _download, argv)


if __name__ == "__main__":
    sys.exit(main())
