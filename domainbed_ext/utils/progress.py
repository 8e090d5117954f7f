"""Progress bars."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

from tqdm import tqdm


class _LoggedBar(tqdm):
    """For a log file: whole lines, the first after a few seconds and the rest every half minute."""

    _next_line = 0.0

    # Not through `mininterval`: tqdm miscounts an iterable if that changes on the way.
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is not None or self.format_dict["elapsed"] < self._next_line:
            return False
        self._next_line = self.format_dict["elapsed"] + 30
        self.fp.write(f"{self}\n")
        self.fp.flush()
        return True

    def clear(self, nolock: bool = False) -> None:
        """A log's lines stay."""


class _WhileRead:
    """A stream that goes quiet, and lets the work go on, once nobody reads it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(BrokenPipeError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(BrokenPipeError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def progress(description: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that shows once the work has lasted a moment, and stays out of a run's err.txt."""
    stream = sys.__stderr__ or sys.stderr
    bar, delay, interval = (tqdm, 0.5, 0.1) if stream.isatty() else (_LoggedBar, 3, 3)
    return bar(
        items,
        description,
        unit=unit,
        file=_WhileRead(stream),
        leave=False,
        delay=delay,
        mininterval=interval,
        **options,
    )


def duration(seconds: float) -> str:
    return tqdm.format_interval(seconds)
