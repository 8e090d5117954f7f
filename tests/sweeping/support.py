"""Helpers that the tests of sweeps share."""

import json

import domainbed_ext
from domainbed_ext.sweeping.planning.planner import make_plans
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.sweeping.timing import Stopwatch
from tests.support.helpers import TINY, command, sweep_flags

ERM_RECIPE = '[[tables]]\ndataset = "ImageFolder"\n[[rows]]\nalgorithm = "ERM"\n'


def plan_of(recipe, **options):
    """Returns the plan of a recipe, without reading any images."""
    if "hparams" in options:
        options["hparams"] = json.dumps(options["hparams"])
    (plan,), _ = make_plans(Request.of({"recipe": [str(recipe)], "data_dir": "data"} | options))
    return plan


def sweep_from_python(data, output, **options):
    """Calls the function with the small settings that `launch` gives the command."""
    return domainbed_ext.sweep(**sweep_flags(data, output, **options))


def launch_recipe(text, data, home, **flags):
    """Writes a recipe to home/mine.toml, launches it into home/sweep, and returns the exit code."""
    (home / "mine.toml").write_text(text)
    flags = {"hparams": TINY, "test_envs": 0, "skip_confirmation": True, "command_launcher": "in_process"} | flags
    return command("sweep", "launch", recipe=home / "mine.toml", data_dir=data, output_dir=home / "sweep", **flags)


def status(sweep_dir):
    return command("sweep", "status", output_dir=sweep_dir)


def pretend_measurements(monkeypatch, measurement):
    """Makes `sweep check` take these times and sizes for every job, and no time for a worker's start."""
    real_measure = Stopwatch.measure

    def measure(stopwatch, config):
        run, _ = real_measure(stopwatch, config)
        stopwatch.startup_seconds = 0
        return run, measurement

    monkeypatch.setattr(Stopwatch, "measure", measure)
