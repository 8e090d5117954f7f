"""Show or clear the cache of decoded images, features and autotuning's results. DOMAINBED_EXT_CACHE moves it."""

import argparse
import shutil
import sys
from collections.abc import Sequence

from domainbed_ext.datasets.loader import feature_store, image_cache
from domainbed_ext.scripts import common
from domainbed_ext.utils import log
from domainbed_ext.utils.cache_dir import cache_dir, demo_dir, digests_dir, earlier_versions, prefixes_dir, verdicts_dir


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("cache", __doc__)
    parser.add_argument("command", choices=("show", "clear"))
    return parser


def _cache(options: argparse.Namespace) -> None:
    small = [demo_dir(), digests_dir(), verdicts_dir()]
    outdated = [
        old for folder in (image_cache.images_dir(), prefixes_dir(), *small) for old in earlier_versions(folder)
    ]
    if options.command == "clear":
        image_cache.clear()
        feature_store.clear()
        for folder in (*small, *outdated):
            shutil.rmtree(folder, ignore_errors=True)
    log.info(f"{cache_dir()}: {image_cache.size_on_disk() / 1e9:.2f} GB of decoded images")
    for description, size in feature_store.entries():
        log.info(f"{size / 1e9:.2f} GB of cached features of {description}")
    if size := sum(path.stat().st_size for folder in outdated for path in folder.rglob("*")):
        log.info(f"{size / 1e9:.2f} GB from earlier releases, which this one does not read")


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _cache, argv)


if __name__ == "__main__":
    sys.exit(main())
