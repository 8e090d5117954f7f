"""The command `list_top_hparams`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.tables import list_top_hparams
from domainbed_ext.scripts import command_line


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(list_top_hparams, argv)


if __name__ == "__main__":
    sys.exit(main())
