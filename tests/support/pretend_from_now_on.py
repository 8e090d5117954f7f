"""A plugin that gives its process the pretended GPU."""

import os

from tests.support.pretend_cuda import CAPABILITY_VARIABLE, pretend_cuda

_pretence = pretend_cuda((int(os.environ.get(CAPABILITY_VARIABLE, 8)), 0))
_pretence.__enter__()
