"""The command `upstream`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.domainbed import upstream
from domainbed_ext.scripts import command_line


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(upstream, argv, positional=["script"])


if __name__ == "__main__":
    sys.exit(main())
