"""The library's messages. They go to the logger `domainbed_ext`, and into the logs of the run that is training."""

import errno
import functools
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TextIO, cast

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
# A run's log files have a logger of their own, so that they do not depend on the level that the user has set.
_RUN_LOGGER = logging.Logger("domainbed_ext.run", logging.INFO)
# Other control characters are written as escapes.
_LAYOUT_CHARACTERS = "\n\t"


def info(message: str) -> None:
    _log(logging.INFO, message)


def warn(message: str) -> None:
    _log(logging.WARNING, message)


def _log(level: int, message: str, once: bool = False) -> None:
    message = visible(message, keep=_LAYOUT_CHARACTERS)
    LOGGER.log(level, message, extra={"once": once})
    if _RUN_LOGGER.handlers:
        _RUN_LOGGER.log(level, message)


@functools.cache
def warn_once(message: str) -> None:
    """Warns once in this process and its workers, so that a sweep does not repeat the warning for each job."""
    _log(logging.WARNING, message, once=True)


def exit_code(action: Callable[[], int | None], interruptible: bool = False) -> int:
    """Runs an action and returns its exit code. An error that the user can act on is logged without a traceback."""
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
    """Prints warnings and errors to stderr, and the other messages to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        show(prefix + record.getMessage(), sys.stderr if prefix else sys.stdout)


def show(text: str, stream: TextIO) -> None:
    """Prints text with its control characters escaped. The work goes on when nobody reads, as after `| head`."""
    try:
        print(visible(text, keep=_LAYOUT_CHARACTERS), file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


_CONSOLE = _Console()


@contextmanager
def on_console() -> Iterator[None]:
    """Prints the messages for the duration of the block, as a command does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handlers, level, propagate = LOGGER.handlers[:], LOGGER.level, LOGGER.propagate
    LOGGER.addHandler(_CONSOLE)
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False
    try:
        yield
    finally:
        LOGGER.handlers[:], LOGGER.propagate = handlers, propagate
        LOGGER.setLevel(level)


@contextmanager
def copied_to(out_path: Path, err_path: Path) -> Iterator[TextIO]:
    """Appends the warnings to one file and the other messages to another, and yields the file of the warnings."""
    out, err = (logging.FileHandler(path, encoding="utf-8", errors="backslashreplace") for path in (out_path, err_path))
    out.addFilter(lambda record: record.levelno < logging.WARNING)
    err.setLevel(logging.WARNING)
    err.setFormatter(logging.Formatter("Warning: %(message)s"))
    with closing(out), closing(err):
        _RUN_LOGGER.handlers += [out, err]
        try:
            yield cast(TextIO, err.stream)
        finally:
            _RUN_LOGGER.removeHandler(out)
            _RUN_LOGGER.removeHandler(err)
