"""Trains in forked children, and kills each with SIGKILL at a random moment, until the run is done.

Run it as `python -m tests.support.killer SEED [the flags of train]`. It prints where each kill fell. Because the
children are forked, no attempt has to import torch again.
"""

import os
import random
import signal
import sys

import torch._dynamo  # noqa: F401  (the optimisers import it on first use)

from domainbed_ext.scripts import train
from domainbed_ext.training import (
    evaluator,
    session,  # noqa: F401
    stepper,
)


def die_at_call(owner, name, number, before_dying):
    """Replaces a function by one that kills the process on its call of this number."""
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def counted(*arguments):
        if next(calls) == number:
            before_dying(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    setattr(owner, name, counted)


def leave_half(descriptor):
    """Cuts the file that is being written in half, as a power cut might."""
    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)


PLACES = {
    "write": (os, "fsync", leave_half),
    "step": (stepper.Stepper, "__call__", lambda *_: None),
    "evaluation": (evaluator, "as_record", lambda *_: None),
    "rename": (os, "replace", lambda *_: None),
}

if __name__ == "__main__":
    chance = random.Random(int(sys.argv[1]))
    for attempt in range(200):
        place = list(PLACES)[attempt % len(PLACES)]
        owner, name, before_dying = PLACES[place]
        number = chance.randint(1, 16 if place == "evaluation" else 7)
        child = os.fork()
        if child == 0:
            die_at_call(owner, name, number, before_dying)
            os._exit(train.main(sys.argv[2:]))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            sys.exit(code)
        print(f"killed in a {place}", flush=True)
    sys.exit("The run makes no progress.")
