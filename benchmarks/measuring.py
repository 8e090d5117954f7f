"""Times a process and watches its memory."""

import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Usage:
    seconds: float
    # Proportional set size over the process and its children, so that shared pages count once.
    host_gb: float


def measure(command: Sequence[str], environment: Mapping[str, str], log: Path) -> Usage:
    started, peak = time.perf_counter(), 0
    with log.open("w") as output:
        process = psutil.Popen(list(command), env=dict(environment), stdout=output, stderr=subprocess.STDOUT)
        while True:
            sampling_started = time.perf_counter()
            peak = max(peak, _memory(process))
            try:
                # Reading the memory of many workers is slow, and must not take the run's cores.
                process.wait(max(0.5, 50 * (time.perf_counter() - sampling_started)))
                break
            except psutil.TimeoutExpired:
                continue
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    return Usage(time.perf_counter() - started, peak / 1e9)


def _memory(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder
