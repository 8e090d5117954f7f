"""The command `sweep`."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from domainbed_ext.api.sweeps import sweep
from domainbed_ext.errors import EXIT_FAILED, JobsFailed
from domainbed_ext.scripts import command_line


@functools.wraps(sweep)
def _sweep_on_a_terminal(skip_confirmation: bool = False, **options: Any) -> int:
    # Unlike the function, the command asks before it launches or deletes, and ends with an exit code.
    try:
        return sweep(skip_confirmation=skip_confirmation, **options).exit_code
    except JobsFailed:  # the summary has been logged
        return EXIT_FAILED


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(_sweep_on_a_terminal, argv, report=lambda exit_code: exit_code, positional=["command"])


if __name__ == "__main__":
    sys.exit(main())
