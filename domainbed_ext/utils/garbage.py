"""Pauses Python's garbage collector around work on thousands of runs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the collector for the duration of the block. It would search a sweep's records for cycles in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                # This moves the block's objects to the oldest generation, so that they are not all searched at once.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
