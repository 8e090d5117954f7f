"""The command `inspect_site`."""

import sys
from collections.abc import Sequence

from domainbed_ext.api.site import inspect_site
from domainbed_ext.inference.site.site_text import describe_site
from domainbed_ext.scripts import command_line
from domainbed_ext.utils import log


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.run(inspect_site, argv, lambda report: log.info(describe_site(report)))


if __name__ == "__main__":
    sys.exit(main())
