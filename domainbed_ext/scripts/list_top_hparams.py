"""Show the settings that won for one target domain, and the commands that run them again."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.reporting import top_hparams
from domainbed_ext.scripts import common
from domainbed_ext.utils import log


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("list_top_hparams", __doc__)
    parser.add_argument("--input_dir", type=Path, required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--algorithm", required=True)
    parser.add_argument("--test_env", required=True, help="by number or name")
    parser.add_argument("--top", type=common.positive_int, default=3, help="samples shown per trial")
    parser.add_argument("--metric", default="accuracy", help="what selects the step and the sample")
    return parser


def _list_top_hparams(options: argparse.Namespace) -> None:
    which = options.dataset, options.algorithm, options.test_env
    log.info(top_hparams.describe(options.input_dir, *which, options.top, options.metric))


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _list_top_hparams, argv)


if __name__ == "__main__":
    sys.exit(main())
