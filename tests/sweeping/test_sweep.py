"""Launching a sweep, its status, and deleting its unfinished jobs."""

import json
import os
import shlex
import shutil
import signal

import psutil
import pytest
import torch
from filelock import FileLock

import domainbed_ext
from domainbed_ext import algorithms
from domainbed_ext.errors import UserError
from domainbed_ext.sweeping import claims
from tests.support.helpers import (
    TINY,
    command,
    launch,
    make_folder,
    python,
    records,
    run_folders,
    spawn,
    sweep_flags,
    wait_for,
    words,
)
from tests.sweeping.support import status, sweep_from_python


def test_a_users_folder_is_swept_and_tabulated_and_a_second_launch_runs_nothing(data, tmp_path, said):
    flags = {"algorithms": ["ERM", "CMCL"], "single_test_envs": None}
    assert launch(data, tmp_path, **flags) == 0
    output = said()
    assert "CMCL needs 2 source domains" in output and "9 jobs: 9 done." in output

    respelled = json.dumps(dict(reversed(TINY.items())), indent=1)
    assert launch(f"{data}/", tmp_path, hparams=respelled, **flags) == 0
    assert "About to launch 0 jobs" in said() and len(run_folders(tmp_path)) == 9
    assert launch(data, tmp_path, n_trials=2, algorithms="CMCL") == 0 and "About to launch 3 jobs" in said()
    assert command("collect_results", input_dir=tmp_path) == 0
    output = said()
    assert "ImageFolder (animals)" in output and "CMCL cannot fill this table" in output


def test_another_folder_of_images_is_another_job(data, tmp_path):
    assert launch(data, tmp_path / "sweep", test_envs=0) == 0
    assert launch(make_folder(tmp_path / "animals", per_class=6), tmp_path / "sweep", test_envs=0) == 0
    assert len(run_folders(tmp_path / "sweep")) == 2


def test_planning_writes_nothing(data, tmp_path, said, monkeypatch):
    assert launch(data, tmp_path / "sweep", command_launcher="dummy", n_trials=2, n_hparams=3) == 0
    output = said()
    assert "18 jobs: 18 not started" in output and output.count("Dummy launcher") == 18
    monkeypatch.setattr("builtins.input", lambda prompt: "n")
    assert launch(data, tmp_path / "sweep", skip_confirmation=None) == 0
    assert not (tmp_path / "sweep").exists()


def test_each_command_works_from_python_and_does_not_ask(data, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("Python asked for confirmation."))
    launched = sweep_from_python(data, tmp_path, skip_confirmation=None)
    assert list(launched.states.values()) == ["done"] * 3 and len(domainbed_ext.collect(launched)) > 0

    broken = run_folders(tmp_path)[0]
    (broken / "done").rename(broken / "failed")
    shown = domainbed_ext.sweep(tmp_path, command="status")
    assert shown.failed and shown.states[broken.name] == "failed" and "1 failed" in str(shown)
    cleaned = domainbed_ext.sweep(tmp_path, command="delete_incomplete")
    assert cleaned.states[broken.name] == "not started" and not broken.exists() and len(run_folders(tmp_path)) == 2
    with pytest.raises(UserError, match="'status'"):
        domainbed_ext.sweep(tmp_path, command="stats")


def test_help_and_status_do_not_load_torch(data, tmp_path):
    assert launch(data, tmp_path, test_envs=0) == 0
    code = """
import contextlib, sys
from domainbed_ext.scripts import sweep
with contextlib.suppress(SystemExit):
    sweep.main(["--help"])
assert sweep.main(["status", "--output_dir", sys.argv[1]]) == 0 and "torch" not in sys.modules
"""
    assert "--slurm_options" in python(code, tmp_path)


def test_a_sweep_goes_on_from_its_records_alone_on_a_machine_with_another_precision(data, tmp_path, said):
    first, second = tmp_path / "first", tmp_path / "second"
    sweep_from_python(data, first, hparams=TINY | {"precision": "bf16"}, test_envs=0, keep_models="best")
    shutil.copytree(first, second, ignore=shutil.ignore_patterns("*.pkl", "*.txt", ".*"))
    (earlier,) = run_folders(second)
    before = records(earlier)
    said()
    assert launch(data, second, hparams=TINY | {"precision": "fp32"}, keep_models="best") == 0
    assert "About to launch 2 jobs" in said() and records(earlier) == before
    cells = domainbed_ext.collect(second)
    assert set(cells.row) == {"ERM"} and cells.accuracy[cells.column == "Avg"].notna().any()


def test_hparams_reach_the_algorithms_that_have_them(data, tmp_path):
    assert launch(data, tmp_path, algorithms=["ERM", "VAUE"], test_envs=0, hparams=TINY | {"tau": 0.7}) == 0
    taus = {
        records(folder)[0]["args"]["algorithm"]: records(folder)[0]["hparams"].get("tau")
        for folder in run_folders(tmp_path)
    }
    assert taus == {"ERM": None, "VAUE": 0.7}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"hparams": {"tau": 1}}, "Unknown hyperparameter 'tau'"),
        ({"algorithms": ["ERM", "VAU"]}, "Did you mean 'VAUE'"),
        ({"command_launcher": "slurn"}, "Did you mean 'slurm'"),
        ({"command_launcher": "multi_gpu"}, "finds no GPU"),
        ({"datasets": "VLCS"}, "VLCS is not in"),
        ({"hparams": {"backbone": "resnet18", "weights": "absent.pth"}}, "no weights file"),
        ({"split": "official"}, "{train,val}"),
        ({"n_hparams_from": 1}, "must exceed"),
        ({"algorithms": "CMCL", "test_envs": [1, 2]}, "CMCL needs 2 source domains"),
    ],
)
def test_a_mistake_stops_the_launch_before_any_job(flags, message, data, tmp_path, said, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert launch(data, tmp_path / "sweep", **flags) == 2
    assert message in said() and not (tmp_path / "sweep").exists()


def test_when_every_job_fails_the_sweep_says_why_and_a_later_launch_mends_it(data, tmp_path, said):
    def refuse(*_):
        raise UserError("the licence server is down")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(algorithms.ERM, "step", refuse)
        assert launch(data, tmp_path / "sweep") == 1
    said()
    assert status(tmp_path / "sweep") == 1
    output = said()
    assert "3 jobs: 3 failed." in output and "3 jobs failed: the licence server is down" in output
    assert launch(data, tmp_path / "sweep") == status(tmp_path / "sweep") == 0


def test_diverged_jobs_are_shown_and_not_repeated(data, tmp_path, said):
    for _ in range(2):
        assert launch(data, tmp_path, steps=4, test_envs=0, hparams=TINY | {"optimizer": "sgd", "lr": 1e12}) == 3
    output = said()
    assert "About to launch 0 jobs" in output and "1 job diverged:" in output


def test_nothing_live_is_launched_again_or_deleted(data, tmp_path, said):
    assert launch(data, tmp_path, n_trials=2, steps=4) == 0
    running, queued, interrupted, theirs_alive, theirs_dead, finished = run_folders(tmp_path)
    for folder in (running, queued, interrupted, theirs_alive, theirs_dead):
        (folder / "done").unlink()
    for folder in (theirs_alive, theirs_dead):
        (folder / "out.txt").write_text("Environment:\n")
    os.utime(theirs_dead / "out.txt", (0, 0))
    claim = claims.Claim(tmp_path, [queued.name])
    with FileLock(running / ".lock"):
        said()
        assert status(tmp_path) == 0
        output = said()
        assert "6 jobs: 1 done, 2 running, 1 queued, 1 interrupted, 1 left unfinished by DomainBed." in output
        assert "Time left: about" in output
        assert launch(data, tmp_path, n_trials=2, steps=4, command_launcher="dummy") == 0
        assert [interrupted.name in line for line in said().splitlines() if line.startswith("Dummy")] == [True]
        assert command("sweep", "delete_incomplete", **sweep_flags(data, tmp_path, n_trials=2, steps=4)) == 0
        assert run_folders(tmp_path) == [running, queued, theirs_alive, finished]
    claim.release()
    assert command("sweep", "delete_incomplete", output_dir=tmp_path, skip_confirmation=True) == 0
    assert run_folders(tmp_path) == [theirs_alive, finished]


def test_ctrl_c_stops_the_children_and_the_next_launch_resumes(data, tmp_path, said):
    flags = {"steps": 600, "checkpoint_freq": 50, "algorithms": ["ERM", "CORAL"], "test_envs": 0}
    process = spawn("sweep", "launch", **sweep_flags(data, tmp_path, command_launcher="local", **flags))
    try:
        wait_for(lambda: run_folders(tmp_path) or process.poll() is not None)
        children = psutil.Process(process.pid).children(recursive=True)
        for child in children:  # held still, so that it cannot finish first
            child.suspend()
        assert launch(data, tmp_path, **flags) == 0
        assert "2 jobs: 1 running, 1 queued.\nAbout to launch 0 jobs" in said()
        os.killpg(process.pid, signal.SIGINT)
        for child in children:
            child.resume()
        assert "Traceback" not in process.communicate(timeout=60)[0]
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 130 and children
    wait_for(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children), 10)
    assert launch(data, tmp_path, **flags) == 0
    assert "Resuming after step" in said()
    assert [len(records(folder)) for folder in run_folders(tmp_path)] == [13, 13]


def test_jobs_see_a_users_plugin_and_one_that_dies_does_not_stop_the_rest(tmp_path):
    flags = sweep_flags(None, tmp_path, datasets="Stripes", algorithms=["Watchful", "ERM"], command_launcher="local")
    flags |= {"hparams": {"die": True, "batch_size": 2}, "test_envs": "dim"}
    # Registered by import alone: the launch itself must tell its jobs about the module.
    code = "import tests.support.example_plugin; from domainbed_ext.scripts import sweep; print('exit', sweep.main())"
    output = python(code, "launch", *words(flags))
    assert "2 jobs: 1 done, 1 failed." in output and "ended by SIGKILL" in output and "exit 1" in output


def test_a_users_launcher_runs_commands_whose_odd_paths_stay_text(data, tmp_path):
    root = shutil.copytree(data, tmp_path / "it's $(touch made); R&D")
    flags = sweep_flags(root, tmp_path / "a b", algorithms="Watchful", command_launcher="shell", test_envs=0)
    flags |= {"plugins": "tests.support.example_plugin", "task": "domain_adaptation", "uda_holdout_fraction": 0.5}
    process = spawn("sweep", "launch", **flags)
    assert "1 job: 1 done." in process.communicate()[0] and not os.path.exists("made")
    last = records(run_folders(tmp_path / "a b")[0])[-1]
    assert (last["calls"], last["unlabeled"]) == (2, 4) and "env0_uda_acc" in last


def test_a_sweep_goes_on_when_nobody_reads_its_output(data, tmp_path):
    process = spawn("sweep", "launch", **sweep_flags(data, tmp_path, command_launcher="local", hparams=TINY))
    process.stdout.readline()
    process.stdout.close()
    assert process.wait() == 0 and len(list(tmp_path.glob("*/done"))) == 3


def test_a_launch_ends_without_a_word_of_leaked_semaphores(data, tmp_path):
    process = spawn("sweep", "launch", **sweep_flags(data, tmp_path, command_launcher="local", test_envs=0))
    assert "semaphore" not in process.communicate()[0] and process.returncode == 0


def test_printed_commands_run_on_sites_that_are_named_by_numbers(tmp_path, said):
    root, sweep = make_folder(tmp_path / "data", ["1", "2", "3"]), tmp_path / "sweep"
    assert launch(root, sweep, test_envs="name:2", command_launcher="dummy") == 0
    (words,) = [shlex.split(line)[5:] for line in said().splitlines() if line.startswith("Dummy")]
    assert command("train", *words) == 0
    assert records(run_folders(sweep)[0])[0]["args"]["test_envs"] == [1]
