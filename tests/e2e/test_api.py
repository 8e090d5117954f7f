"""The Python API, the console command, metrics, and the examples of docs/extending.md."""

import configparser
import logging
import re
import subprocess
import sys

import numpy as np
import pytest

import domainbed_ext
from domainbed_ext import algorithms, errors
from domainbed_ext.hooks import Trainer
from domainbed_ext.scripts import cli
from tests.support.helpers import ROOT, TINY, python, records, run_folders, train

SCRIPT = """
import logging, sys
import domainbed_ext
from domainbed_ext import algorithms
from domainbed_ext.training.autotuning import chooser

print("the script starts")
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="logged: %(message)s")

class Halved(algorithms.ERM):
    def step(self, *batch):
        return {"loss": super().step(*batch)["loss"] / 2, "halved": 1}

shared = dict(data_dir=sys.argv[1], steps=2, hparams={"backbone": "convnet", "image_size": 16, "batch_size": 4})
result = domainbed_ext.train(dataset="ImageFolder", algorithm=Halved, test_envs="photo", output_dir="one", **shared)
print("scores", list(result.scores))
search = dict(n_trials=1, n_hparams=1, single_test_envs=True)
domainbed_ext.sweep("many", datasets="ImageFolder", algorithms=["ERM", Halved], **search, **shared)
table = domainbed_ext.collect("many", metric="macro_f1")
print("rows", sorted(set(table.row)), table.macro_f1.between(0, 100).all())
chooser.STEPS_THAT_REPAY["cpu"] = 1
shared["hparams"] |= {"backbone": "test_resnet", "weights": "random"}
domainbed_ext.train(dataset="ImageFolder", algorithm=Halved, output_dir="tried", **shared)
"""


def test_a_script_with_no_guard_trains_sweeps_and_tabulates_its_own_algorithm(data, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py", data], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the script starts") == 1 and done.stdout.count("logged: Selected step") == 8
    assert "scores ['photo']" in done.stdout and "rows ['ERM', 'Halved'] True" in done.stdout
    assert sum("halved" in records(folder)[0] for folder in run_folders(tmp_path / "many")) == 3
    assert "the fastest of 2 that passed" in done.stdout


def test_train_returns_the_selected_step_and_prints_nothing(data, tmp_path, capsys, caplog):
    flags = {"dataset": "ImageFolder", "data_dir": data, "output_dir": tmp_path, "steps": 7, "checkpoint_freq": 1}
    with caplog.at_level(logging.INFO, "domainbed_ext"):
        result = domainbed_ext.train(**flags, hparams=TINY | {"lr": np.float32(0.5**9)}, metric="calibration_error")
    found = records(tmp_path)
    errors_by_step = [(r["env1_out_calibration_error"] + r["env2_out_calibration_error"]) / 2 for r in found]
    assert (result.folder, result.step, result.validation) == (tmp_path, np.argmin(errors_by_step), min(errors_by_step))
    assert result.scores["art"]["macro_f1"] == found[result.step]["env0_in_macro_f1"]
    assert domainbed_ext.load_model(tmp_path).step == result.step
    assert capsys.readouterr() == ("", "") and "Classes: cat, dog, fox" in caplog.text
    assert domainbed_ext.train(**flags, hparams=TINY | {"lr": 0.5**9}, metric="calibration_error") == result


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ({"step": 3}, errors.UserError, "Did you mean 'steps'"),
        ({"steps": "3"}, errors.UserError, "`steps`"),
        ({"hparams": {"lr": object}}, errors.UserError, "`hparams`"),
        ({"skip_model_save": "False"}, errors.UserError, "`skip_model_save`"),
        ({"keep_models": "last"}, errors.UserError, "keep_models"),
        ({"metric": "f1"}, errors.UserError, "Unknown metric"),
        ({"hparams": TINY | {"optimizer": "sgd", "lr": 1e12}, "steps": 5}, errors.Diverged, "nan"),
    ],
)
def test_errors_are_raised(flags, error, message, data, tmp_path):
    with pytest.raises(error, match=re.escape(message)):
        domainbed_ext.train(dataset="ImageFolder", data_dir=data, output_dir=tmp_path, **flags)


def test_a_sweep_raises_after_its_last_job_if_one_failed(data, tmp_path):
    class Refusing(algorithms.ERM):
        def step(self, *batch):
            raise errors.UserError("no")

    flags = {"n_trials": 1, "n_hparams": 1, "test_envs": 0, "steps": 1, "hparams": TINY, "data_dir": data}
    flags |= {"datasets": "ImageFolder", "algorithms": [Refusing, "ERM"]}
    with pytest.raises(errors.JobsFailed, match="1 done, 1 failed"):
        domainbed_ext.sweep(tmp_path, command_launcher="in_process", **flags)
    with pytest.raises(errors.UserError, match="a command cannot import it"):
        domainbed_ext.sweep(tmp_path, command_launcher="dummy", **flags)
    with pytest.raises(errors.UserError, match="parallel_jobs"):
        domainbed_ext.sweep(tmp_path, parallel_jobs=0, **flags)


EXAMPLES = """
import sys
import domainbed_ext
from domainbed_ext.scripts import cli
from tests.support import helpers

flags = helpers.sweep_flags(sys.argv[1], "sweep", algorithms="SmoothedERM", test_envs=0, steps=5, checkpoint_freq=2)
flags |= {"plugins": "my_lab", "command_launcher": "nice", "niceness": 3}
assert cli.main(["sweep", "launch", *helpers.words(flags)]) == 0
print(domainbed_ext.collect("sweep", metric="top2_accuracy").top2_accuracy[0])

class Once(Exception): pass
@domainbed_ext.hooks.register_hook
class Interrupt(domainbed_ext.hooks.Hook):
    def on_start(self, trainer):
        self.resumed = bool(trainer.records)
    def on_step(self, trainer, values):
        if trainer.step == 3 and not self.resumed:
            raise Once
(swept,) = helpers.run_folders("sweep")
again = helpers.records(swept)[0]["args"] | {"output_dir": "resumed"}
try:
    domainbed_ext.train(**again)
except Once:
    domainbed_ext.train(**again)
"""


def test_the_examples_of_the_docs(data, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    (tmp_path / "my_lab.py").write_text("\n".join(blocks))
    done = subprocess.run([sys.executable, "-c", EXAMPLES, data], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (swept,) = run_folders(tmp_path / "sweep")
    found = records(swept)
    assert all(r["env0_in_acc"] <= r["env0_in_top2_accuracy"] <= 1 for r in found)
    assert float(done.stdout.split()[-1]) in [100 * r["env0_in_top2_accuracy"] for r in found]
    assert "Resuming after step 2" in (tmp_path / "resumed" / "out.txt").read_text()
    lowest = [r["lowest_loss"] for r in found]
    assert lowest[0] == found[0]["loss"] and lowest == sorted(lowest, reverse=True)
    assert [r["lowest_loss"] for r in records(tmp_path / "resumed")] == lowest


def test_the_built_in_hooks_put_no_wait_into_a_step(gpu, data, tmp_path, monkeypatch):
    real = Trainer._call

    def call(trainer, event, *arguments):
        gpu.waits_raise = event == "on_step"
        real(trainer, event, *arguments)
        gpu.waits_raise = False

    monkeypatch.setattr(Trainer, "_call", call)
    assert train(data, tmp_path) == 0


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_script_is_a_subcommand(name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    assert f"usage: domainbed-ext {name}" in capsys.readouterr().out


def test_no_commands_help_loads_torch():
    code = """if True:
        import contextlib, sys
        from domainbed_ext.scripts import cli
        for name in cli.COMMANDS:
            with contextlib.suppress(SystemExit):
                cli.main([name, "--help"])
            assert "torch" not in sys.modules, name"""
    assert python(code).count("usage:") == len(cli.COMMANDS)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_is_a_function_of_the_same_name(name):
    assert getattr(domainbed_ext, name).__name__ == name


def test_every_package_is_installed():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    folders = {".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("domainbed_ext/**/__init__.py")}
    assert set(settings["options"]["packages"].split()) == folders | {"domainbed_ext.builtin_recipes"}
