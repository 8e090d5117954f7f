"""Show or clear the cache of decoded images, frozen prefixes and trials' verdicts. DOMAINBED_EXT_CACHE moves it."""

import argparse
import shutil
import sys
from collections.abc import Sequence

from domainbed_ext.cache_dir import cache_dir, demo_dir, digests_dir, verdicts_dir
from domainbed_ext.pipeline import cache, prefixes
from domainbed_ext.scripts import common


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("cache", __doc__)
    parser.add_argument("command", choices=("show", "clear"))
    return parser


def _cache(options: argparse.Namespace) -> None:
    if options.command == "clear":
        cache.clear()
        prefixes.clear()
        for folder in (demo_dir(), digests_dir(), verdicts_dir()):
            shutil.rmtree(folder, ignore_errors=True)
    print(f"{cache_dir()}: {cache.size_on_disk() / 1e9:.2f} GB of decoded images")
    for description, size in prefixes.entries():
        print(f"{size / 1e9:.2f} GB of the frozen prefix of {description}")


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _cache, argv)


if __name__ == "__main__":
    sys.exit(main())
