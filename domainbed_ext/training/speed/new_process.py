"""The names that session.py uses until it calls `utils.processes` itself."""

from collections.abc import Callable

from domainbed_ext.utils import processes


def call(task: Callable[[], None]) -> int:
    return processes.exit_code_in_new_process(task)


def __getattr__(name: str) -> bool:
    if name == "is_replaceable":
        return processes.is_worker
    raise AttributeError(name)
