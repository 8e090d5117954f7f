"""The launchers for this machine, and those of users."""

import shutil
from typing import Literal

import pytest
import torch

from domainbed_ext import command_launchers
from domainbed_ext.command_launchers import Launcher, register_launcher
from domainbed_ext.errors import UserError
from domainbed_ext.sweeping import slurm_queue
from domainbed_ext.utils.options import option
from tests.support.helpers import command, launch
from tests.sweeping.support import status, sweep_from_python


@pytest.mark.parametrize(("listed", "per_gpu", "expected"), [("2,3,", 1, "23"), ("2, 3", 2, "2233"), (None, 1, "01")])
def test_multi_gpu_uses_the_visible_gpus_alone(listed, per_gpu, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    command_launchers.multi_gpu_launcher([f'echo "$CUDA_VISIBLE_DEVICES" >> {tmp_path}/seen'] * len(expected), per_gpu)
    assert "".join(sorted((tmp_path / "seen").read_text().split())) == expected


def test_one_worker_serves_job_after_job(tmp_path):
    command_launchers.local_launcher(
        [f"echo $PPID >> {tmp_path}/parents"] * 3 + ["exit 5", f"echo $PPID >> {tmp_path}/parents"]
    )
    parents = (tmp_path / "parents").read_text().split()
    assert parents[0] == parents[1] == parents[2] != parents[3]


@pytest.mark.parametrize(
    "text", ["qos=long exclusive gpus-per-node=a100:1", "--qos long --exclusive --gpus-per-node='a100:1'"]
)
def test_options_for_sbatch_are_read_in_either_spelling(text):
    assert slurm_queue.sbatch_parameters(text) == {"qos": "long", "exclusive": True, "gpus_per_node": "a100:1"}


@pytest.mark.parametrize("text", ["-C a100", "array=1-3", "comment='open", "comment='a\nb'"])
def test_options_that_sbatch_cannot_be_given_are_refused(text):
    with pytest.raises(UserError, match="--slurm_options"):
        slurm_queue.sbatch_parameters(text)


@pytest.mark.usefixtures("own_registries")
def test_a_launcher_that_does_not_wait_submits_each_job_once(data, tmp_path, said):
    queue, submitted = [], []

    @register_launcher("later")
    class Later(Launcher):
        WAITS = False

        def launch(self, jobs):
            queue.extend(jobs)
            submitted.append(len(jobs))

    assert launch(data, tmp_path, command_launcher="later") == launch(data, tmp_path, command_launcher="later") == 0
    assert submitted == [3] and "--resubmit" in said()
    assert queue.pop().run() == status(tmp_path) == 0 and "1 done, 2 queued" in said()
    queue.pop()
    Later.queued = lambda self, jobs: [job for job in jobs if job.folder in [other.folder for other in queue]]
    assert launch(data, tmp_path, command_launcher="later") == 0 and submitted == [3, 1]
    assert launch(data, tmp_path, command_launcher="later", resubmit=True) == 0 and submitted == [3, 1, 2]


def test_a_job_that_was_handed_over_is_queued_only_until_it_starts(data, tmp_path, own_registries):
    queue = []

    @register_launcher("later")
    class Later(Launcher):
        WAITS = False

        def launch(self, jobs):
            queue.extend(jobs)

    def states():
        by_folder = sweep_from_python(data, tmp_path, command="status").states
        return [by_folder[job.folder] for job in queue]

    sweep_from_python(data, tmp_path, command_launcher="later", steps=4, checkpoint_freq=1)
    assert states() == ["queued"] * 3
    assert queue[0].with_args(stop_after=1).run() == queue[1].run() == 0
    assert states() == ["interrupted", "done", "queued"]
    shutil.rmtree(tmp_path / queue[1].folder)
    assert states() == ["interrupted", "not started", "queued"]


def test_a_job_that_cannot_even_start_shows_as_failed_with_the_cause(data, tmp_path, own_registries, said):
    @register_launcher("later")
    class Later(Launcher):
        WAITS = False

        def launch(self, jobs):
            for job in jobs:
                job.with_args(plugins=["absent_on_the_node"]).run()

    assert launch(data, tmp_path, command_launcher="later", test_envs=0) == 1
    said()
    assert status(tmp_path) == 1 and "absent_on_the_node" in said()


def test_a_launchers_attributes_are_typed_flags_and_keywords(data, tmp_path, own_registries, said):
    launchers = []

    @register_launcher("noting")
    class Noting(Launcher):
        TRAINS = False

        niceness: int = 10
        verbose: bool = True
        pool: Literal["small", "large"] = option("small", "The pool of machines.")

        def launch(self, jobs):
            launchers.append(self)

    assert launch(data, tmp_path, command_launcher="noting", niceness=3, no_verbose=True, jobs_per_gpu=2) == 0
    assert "--jobs_per_gpu has no effect" in said()
    sweep_from_python(data, tmp_path, command_launcher="noting", pool="large")
    assert launchers == [Noting(3, False, "small"), Noting(10, True, "large")]
    with pytest.raises(UserError, match="niceness"):
        sweep_from_python(data, tmp_path, command_launcher="noting", niceness="high")
    with pytest.raises(SystemExit):
        command("sweep", "--help")
    shown = said()
    assert "--niceness" in shown and "The pool of machines." in shown
