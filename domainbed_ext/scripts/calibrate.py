"""The command `calibrate`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.models import calibrate
from domainbed_ext.scripts import command_line


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(calibrate, argv)


if __name__ == "__main__":
    sys.exit(main())
