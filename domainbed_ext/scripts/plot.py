"""The command `plot`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.tables import plot
from domainbed_ext.scripts import command_line


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(plot, argv, positional=["figure"], required=["output"])


if __name__ == "__main__":
    sys.exit(main())
