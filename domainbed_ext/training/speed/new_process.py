"""Goes on with a run in another process, once a failed CUDA graph capture has made this one unfit to train."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable

from domainbed_ext.utils import log

# Set in a sweep's worker. Its launcher replaces it, which also frees a GPU in exclusive-process mode.
is_replaceable = False


def call(task: Callable[[], None]) -> int:
    """The exit code of a task that pickles."""
    command = [sys.executable, "-c", f"import {__name__} as module; module._serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, input=pickle.dumps(task), env=environment).returncode


def _serve() -> None:
    with log.on_console():
        sys.exit(log.exit_code(pickle.load(sys.stdin.buffer)))
