"""Progress bars, and the words for durations and sizes."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 20


class _AsLines:
    """Writes each state of a bar as a line of its own, because a log file cannot redraw a line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if text.strip():
            with suppress(BrokenPipeError):  # The work goes on when nobody reads the log.
                print(text.strip(), file=self._stream, flush=True)


def progress(description: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Returns a bar that appears once the work has lasted a moment.

    It writes to the process's own stderr, so that it stays out of any file that `sys.stderr` is copied to.
    """
    stream = sys.__stderr__ or sys.stderr
    if stream.isatty():
        options |= {"file": stream, "delay": 0.5}
    else:
        seconds = _SECONDS_BETWEEN_LOG_LINES
        options |= {"file": _AsLines(stream), "delay": seconds, "mininterval": seconds, "miniters": 1, "position": 0}
    return tqdm(items, description, unit=unit, leave=False, **options)


def duration(seconds: float) -> str:
    """Formats seconds as `MM:SS` or `H:MM:SS`."""
    return tqdm.format_interval(seconds)


def byte_size(byte_count: float) -> str:
    """Writes a number of bytes in MB or GB."""
    return f"{byte_count / 1e9:,.2f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"
