"""The command `export`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.models import export
from domainbed_ext.scripts import command_line


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(export, argv)


if __name__ == "__main__":
    sys.exit(main())
