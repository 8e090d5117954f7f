"""The library's messages. They go to the logger `domainbed_ext`, and into the logs of the run that is training."""

import errno
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from domainbed_ext.errors import (
    EXIT_BAD_INPUT,
    EXIT_DIVERGED,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    Diverged,
    UserError,
    is_out_of_memory,
    with_other_causes,
)
from domainbed_ext.utils.text import visible

LOGGER = logging.getLogger("domainbed_ext")
# Not handlers, since a run's logs must not depend on the level that the user has set.
_copies: list[tuple[TextIO, TextIO]] = []
_LAYOUT = "\n\t"


def info(message: str) -> None:
    message = visible(message, keep=_LAYOUT)
    LOGGER.info(message)
    for out, _ in _copies:
        print(message, file=out, flush=True)


def warn(message: str) -> None:
    message = visible(message, keep=_LAYOUT)
    LOGGER.warning(message)
    for _, err in _copies:
        print(f"Warning: {message}", file=err, flush=True)


@functools.cache
def warn_once(message: str) -> None:
    """For what would otherwise be said by each of a worker's jobs."""
    warn(message)


def exit_code(action: Callable[[], int | None], interruptible: bool = False) -> int:
    """Acts, and logs an error that is the user's to act on in place of a traceback."""
    try:
        return action() or 0
    except UserError as error:
        LOGGER.error(str(error))
        return EXIT_BAD_INPUT
    except Diverged as cause:
        LOGGER.error(f"The run diverged: {cause}. Try a lower learning rate.")
        return EXIT_DIVERGED
    except OSError as error:
        if error.errno != errno.EPIPE:  # `| head` closes the pipe
            LOGGER.error(str(error))
        return EXIT_FAILED
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "There is too little memory. Close other programs, or use a larger machine."
        LOGGER.error(with_other_causes(advice, error))
        return EXIT_FAILED
    except KeyboardInterrupt:
        if not interruptible:
            raise
        LOGGER.error("Interrupted.")
        return EXIT_INTERRUPTED


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        show(prefix + record.getMessage(), sys.stderr if prefix else sys.stdout)


def show(text: str, stream: TextIO) -> None:
    """Prints any name as text, and lets the work go on once nobody reads, as after `| head`."""
    encoding = getattr(stream, "encoding", None) or "utf-8"  # DomainBed's own streams have none
    text = visible(text, keep=_LAYOUT)
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


_CONSOLE = _Console()


@contextmanager
def on_console() -> Iterator[None]:
    """For the commands."""
    before = LOGGER.handlers[:], LOGGER.level, LOGGER.propagate
    LOGGER.addHandler(_CONSOLE)
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False
    try:
        yield
    finally:
        LOGGER.handlers[:], level, LOGGER.propagate = before
        LOGGER.setLevel(level)


@contextmanager
def copied_to(out_path: Path, err_path: Path) -> Iterator[TextIO]:
    """Yields the file of the warnings."""
    with (
        out_path.open("a", encoding="utf-8", errors="backslashreplace") as out,
        err_path.open("a", encoding="utf-8", errors="backslashreplace") as err,
    ):
        _copies.append((out, err))
        try:
            yield err
        finally:
            _copies.pop()
