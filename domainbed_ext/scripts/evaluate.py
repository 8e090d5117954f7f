"""The command `evaluate`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.site import evaluate
from domainbed_ext.inference.reports.evaluation_text import describe_evaluation
from domainbed_ext.scripts import command_line
from domainbed_ext.utils import log


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(evaluate, argv, lambda figures: log.info(describe_evaluation(figures)))


if __name__ == "__main__":
    sys.exit(main())
