"""The commands. Each is one call of the function of its name in `domainbed_ext.api`."""

import os

# torch reads this when it loads. Threads that spin while they wait are several times slower beside other work.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
