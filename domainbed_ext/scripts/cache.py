"""The command `cache`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.cache import cache
from domainbed_ext.scripts import command_line


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(cache, argv, report=print, positional=["command"])


if __name__ == "__main__":
    sys.exit(main())
