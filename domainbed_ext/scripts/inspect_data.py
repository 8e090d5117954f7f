"""The command `inspect_data`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from domainbed_ext.api.data import inspect_data
from domainbed_ext.errors import EXIT_FAILED
from domainbed_ext.scripts import command_line
from domainbed_ext.utils import log

if TYPE_CHECKING:
    from domainbed_ext.inspection import DataInspection


def _report(inspection: "DataInspection") -> int:
    log.info(str(inspection))
    return 0 if inspection.is_trainable else EXIT_FAILED


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(inspect_data, argv, _report)


if __name__ == "__main__":
    sys.exit(main())
