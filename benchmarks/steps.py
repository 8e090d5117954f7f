"""Times single steps: bare (the batch is already on the device, prepared), and with data and augmentation."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from tabulate import tabulate

from domainbed_ext import hparam
from domainbed_ext.algorithms import CMCL
from domainbed_ext.datasets.loader.batches import Batch
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training import setup
from domainbed_ext.training.speed import devices
from domainbed_ext.training.speed.settings import without_autotuning
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.training.stepper import Stepper

# VAUE's and CMCL's optimiser and averaging, so that the ratios show the methods' own cost.
_MATCHED = {"optimizer": "adamw", "ema_rate": 0.001, "ema_warmup": False}


def step_function(args: TrainArgs, bare: bool, stage: str | None = None) -> Callable[[int], float]:
    """A function that takes some steps, and returns the seconds per step."""
    run = setup.prepare(RunConfig.checked(args), devices.choose()).open()
    run.apply_speed(without_autotuning(run.algorithm, run.header.hparams, run.data.device), "")
    if isinstance(run.algorithm, CMCL) and stage:
        run.algorithm.cycle = stage
    batches = run.data.training_batches(run.sources, 0, range(2**31))
    first = next(batches)
    prepared = Batch(run.data.prepare(first.inputs, first.draws), first.labels)
    if bare:
        run.data.prepare, run.data.augments = lambda inputs, draws: inputs, False
    stepper = Stepper(run.algorithm, run.data, run.domains_per_step, run.speed)

    def take(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            stepper(prepared if bare else next(batches))
        stepper.take_means()  # waits for the device
        return (time.perf_counter() - started) / count

    take(100 if torch.cuda.is_available() else 1)
    return take


def median_times(functions: dict[str, Callable[[int], float]], rounds: int, steps: int) -> dict[str, float]:
    """In turns, so that a drift in the machine's speed reaches all alike."""
    timed = [{name: take(steps) for name, take in functions.items()} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in timed) for name in functions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--dataset", default="PACS")
    parser.add_argument("--hparams", default='{"backbone": "resnet18.a1_in1k", "batch_size": 32}')
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=50, help="per round")
    options = parser.parse_args()
    overrides = _MATCHED | hparam.parse_overrides(options.hparams)
    erm = TrainArgs(options.data_dir, options.dataset, hparams=hparam.format_overrides(overrides))
    functions = {"ERM, bare": step_function(erm, bare=True), "ERM, with data": step_function(erm, bare=False)}
    functions["VAUE, bare"] = step_function(replace(erm, algorithm="VAUE"), bare=True)
    for stage in "ABC":
        functions[f"CMCL stage {stage}, bare"] = step_function(replace(erm, algorithm="CMCL"), True, stage)
    for style in ("mixstyle", "dsu", "efdmix"):  # firing in every step, so twice as often as by default
        styled = replace(erm, hparams=hparam.format_overrides(overrides | {"style": style, "tau": 1}))
        functions[f"ERM with {style} at tau 1, bare"] = step_function(styled, bare=True)
    seconds = median_times(functions, options.rounds, options.steps)
    rows = [[name, 1000 * value, value / seconds["ERM, bare"]] for name, value in seconds.items()]
    print(tabulate(rows, ["Step", "ms", "Ratio to ERM's"], "github", floatfmt=["", ",.1f", ".2f"]))


if __name__ == "__main__":
    main()
