"""The command `collect_results`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.tables import collect_results
from domainbed_ext.scripts import command_line


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(collect_results, argv)


if __name__ == "__main__":
    sys.exit(main())
