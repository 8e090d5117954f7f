"""The command `download`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.data import download
from domainbed_ext.scripts import command_line


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(download, argv)


if __name__ == "__main__":
    sys.exit(main())
