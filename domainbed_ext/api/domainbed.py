"""The functions that put this package's methods and datasets into a DomainBed checkout."""

import runpy
import sys
from typing import Annotated, Literal

from domainbed_ext.api.command import command
from domainbed_ext.utils.options import REST_OF_LINE


def register() -> None:
    """Adds CMCL, VAUE, DigitsDG and miniDomainNet to an importable DomainBed checkout, in this process.

    Raises:
        UserError: If DomainBed is not on `PYTHONPATH`.
    """
    from domainbed_ext import registration  # imports torch

    registration.register()


@command()
def upstream(
    script: Literal["train", "collect_results", "list_top_hparams"],
    flags: Annotated[list[str], REST_OF_LINE] | None = None,
) -> None:
    """Runs one of DomainBed's own scripts, with CMCL, VAUE, DigitsDG and miniDomainNet registered.

    Args:
        script: The name of DomainBed's script.
        flags: The words of the script's own command line.
    """
    register()
    arguments_before, sys.argv = sys.argv, [script, *(flags or [])]
    try:
        runpy.run_module(f"domainbed.scripts.{script}", run_name="__main__", alter_sys=True)
    finally:
        sys.argv = arguments_before
