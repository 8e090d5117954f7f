"""An algorithm whose graphs go wrong in a chosen way, in whichever process runs them."""

import os
import signal
import time

import torch

from domainbed_ext import algorithms
from domainbed_ext.algorithms.base import descend
from domainbed_ext.hparam import Hparam
from domainbed_ext.training.speed import cuda_graphs


@algorithms.register_algorithm
class Faulty(algorithms.ERM):
    STEP_IS_REPLAYABLE = True

    @classmethod
    def hparam_space(cls, context):
        return super().hparam_space(context) | {"fault": Hparam("")}

    def step(self, stage, x, y, sizes):
        capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        fault = self.hparams["fault"] if capturing else ""
        if self.hparams["fault"] == "none" and not capturing:
            time.sleep(0.05)  # what a replay spares
        assert not cuda_graphs.capture_has_failed
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang":
            time.sleep(600)
        if fault == "memory":
            raise torch.OutOfMemoryError
        if fault == "capture":
            x.sum().item()
        loss = torch.nn.functional.cross_entropy(self.network(x), y)
        descend(-loss if fault == "updates" else loss, self.optimizer)
        return {"loss": loss.detach() * {"losses": 2, "nan": torch.nan}.get(fault, 1)}
