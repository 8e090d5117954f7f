"""The errors that a user can act on, the commands' exit codes, and helpers for messages."""

import difflib
from collections.abc import Iterable, Sequence

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_DIVERGED = 3
EXIT_INTERRUPTED = 130

CUDNN_ADVICE = (
    "torch brings its own cuDNN, so take any other out of LD_LIBRARY_PATH, or unload the cluster's CUDA module."
)
# What torch says when no algorithm has room for its workspace, and also when it has loaded another cuDNN than its own.
_NO_CUDNN_ALGORITHM = ("unable to find an engine", "Unable to find a valid cuDNN algorithm")
_NO_MEMORY = (
    "can't allocate memory",
    "Cannot allocate memory",
    "out of memory",
    "std::bad_alloc",
    "ALLOC_FAILED",
    "ALLOCATION_FAILED",
    *_NO_CUDNN_ALGORITHM,
)


class UserError(Exception):
    """The input is wrong. The commands print the message without a traceback."""


class Damaged(UserError):
    """A stored file is cut off, or is not what it should be."""


class Diverged(Exception):
    """A loss or a score is no longer a number."""


class JobsFailed(Exception):
    """Some jobs of a sweep failed. The rest have run."""


class NeedsNewProcess(BaseException):
    """The run can go on, but not in this process. This is no failure, so `except Exception` does not catch it."""


class NeedsGpu(UserError):
    """The work is valid, but not on this machine."""


class UnknownName(UserError, NotImplementedError):
    """A name is not among its choices. It is also a NotImplementedError, which DomainBed's lookups raise."""

    def __init__(self, kind: str, name: object, choices: Iterable[object], advice: str = "") -> None:
        by_lowercase = {str(choice).lower(): str(choice) for choice in choices}
        nearest = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5)
        parts = [f"Unknown {kind} {name!r}."]
        if nearest:
            parts.append(f"Did you mean {by_lowercase[nearest[0]]!r}?")
        if 0 < len(by_lowercase) <= 60:
            parts.append(f"Choices: {', '.join(by_lowercase.values())}.")
        super().__init__(" ".join([*parts, advice]).strip())


def is_out_of_memory(error: BaseException) -> bool:
    """Says whether a lack of memory can be the error's cause. Only torch's own GPU allocator has a type for it."""
    if isinstance(error, MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    return type(error).__name__ == "OutOfMemoryError" or any(phrase in str(error) for phrase in _NO_MEMORY)


def with_other_causes(advice: str, error: BaseException) -> str:
    """Adds the original error to advice about memory, and any other cause that the error can have."""
    text = f"{advice} The error was: {str(error).strip() or type(error).__name__}"
    if any(phrase in str(error) for phrase in _NO_CUDNN_ALGORITHM):
        text += f"\nThat error also comes, however much memory is free, from a mismatch of cuDNN. {CUDNN_ADVICE}"
    return text


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raises the error again if it is a lack of memory, so that a handler does not blame a file or a setting."""
    if is_out_of_memory(error):
        raise error


def examples(items: Sequence[object], limit: int = 5) -> str:
    """Lists the first few items, and says how many follow."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 job" or "2,000 jobs"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
