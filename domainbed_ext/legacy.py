"""Functions of earlier releases whose work `RunConfig` now does. `aliases` serves them under their old paths."""

import torch

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.datasets import MultipleDomainDataset
from domainbed_ext.hparam import Hparams
from domainbed_ext.run_config import RunConfig
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.identity import Setting
from domainbed_ext.training import setup


def resolve(args: TrainArgs) -> tuple[Hparams, int]:
    return (config := RunConfig.checked(args)).hparams, config.steps


def hparams_and_steps(args: TrainArgs) -> tuple[Hparams, int]:
    return (config := RunConfig.of(args)).hparams, config.steps


def setting_of(args: TrainArgs, hparams: Hparams, steps: int) -> Setting:
    return RunConfig.of(args, hparams, steps).setting


def build_algorithm(args: TrainArgs, hparams: Hparams, dataset: MultipleDomainDataset) -> Algorithm:
    return RunConfig.of(args, hparams).build_algorithm(dataset)


def open_run(
    args: TrainArgs, hparams: Hparams, steps: int, device: torch.device, for_timing: bool = False
) -> setup.RunContext:
    return setup.prepare(RunConfig.of(args, hparams, steps), device).open(for_timing)
