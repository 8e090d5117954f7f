"""Run one of DomainBed's own scripts, with CMCL, VAUE, DigitsDG and miniDomainNet registered."""

import argparse
import runpy
import sys
from collections.abc import Sequence

import domainbed_ext
from domainbed_ext.scripts import common


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("upstream", __doc__)
    parser.add_argument("script", choices=("train", "collect_results", "list_top_hparams"))
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="passed on to the script")
    return parser


def _upstream(options: argparse.Namespace) -> None:
    domainbed_ext.register()
    sys.argv = [options.script, *options.flags]
    runpy.run_module(f"domainbed.scripts.{options.script}", run_name="__main__", alter_sys=True)


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _upstream, argv)


if __name__ == "__main__":
    sys.exit(main())
