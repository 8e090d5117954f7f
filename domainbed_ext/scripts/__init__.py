"""The commands. Each parses its arguments and calls the library."""

import os

# Read when torch loads. Threads that spin while they wait are several times slower beside any other work.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
