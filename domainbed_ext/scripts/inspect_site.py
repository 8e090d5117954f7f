"""Check a calibrated model at a new site, without labels: shift, estimated accuracy, and what to label first."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.api import models as api
from domainbed_ext.inference.site import new_site
from domainbed_ext.scripts import common
from domainbed_ext.utils import log


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("inspect_site", __doc__)
    add = parser.add_argument
    add("--model", type=Path, required=True, help="a run folder, or a model file")
    add("--images", type=Path, nargs="+", required=True, help="image files, folders of them, or manifests")
    add("--save_calibration", type=Path, help="write a calibration whose thresholds for abstaining suit these images")
    common.add_report(parser)
    common.add_calibration(parser)
    common.add_inference_flags(parser)
    return parser


def _inspect(options: argparse.Namespace) -> None:
    log.info(new_site.as_text(api.inspect_site(**vars(options))))


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _inspect, argv)


if __name__ == "__main__":
    sys.exit(main())
