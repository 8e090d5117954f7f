"""A user's module that registers an algorithm, a dataset and a launcher."""

import os
import signal
import subprocess

import torch

from domainbed_ext import algorithms, command_launchers, datasets
from domainbed_ext.hparam import Hparam


@algorithms.register_algorithm
class Watchful(algorithms.ERM):
    """Overrides `update`, keeps a counter of its own, and can be told to die."""

    @classmethod
    def hparam_space(cls, context):
        return super().hparam_space(context) | {"die": Hparam(False)}

    def update(self, minibatches, unlabeled=None):
        if self.hparams["die"]:
            os.kill(os.getpid(), signal.SIGKILL)
        self.calls = getattr(self, "calls", 0) + 1
        return super().update(minibatches) | {"calls": self.calls, "unlabeled": sum(map(len, unlabeled or []))}


@datasets.register_dataset
class Stripes(datasets.MultipleDomainDataset):
    ENVIRONMENTS = ["dim", "bright"]
    INPUT_SHAPE = (1, 28, 28)

    def __init__(self, root, test_envs, hparams):
        self.input_shape, self.num_classes = self.INPUT_SHAPE, 2
        self.datasets = [
            [(torch.full(self.INPUT_SHAPE, level * (n % 2)), n % 2) for n in range(10)] for level in (0.5, 1.0)
        ]


def shell_launcher(commands):
    for command in commands:
        subprocess.call(command, shell=True)


command_launchers.REGISTRY["shell"] = shell_launcher
