"""The Slurm launcher. These tests use the one-node Slurm that .ci/slurm starts, and never a real cluster."""

import os
import shutil
import subprocess

import pytest

from domainbed_ext import command_launchers
from domainbed_ext.sweeping import claims
from tests.support.helpers import assert_same_weights, command, launch, records, run_folders, untimed, wait_for, weights


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=60).stdout


def is_running():
    return (
        "SLURM_CONF" in os.environ
        and shutil.which("scontrol")
        and "domainbed_ext_test" in slurm("scontrol", "show", "config")
    )


pytestmark = pytest.mark.skipif(not is_running(), reason="the test cluster is not running; .ci/run starts it")
CLUSTER = {"command_launcher": "slurm", "slurm_partition": "test", "slurm_gpus": 0, "slurm_cpus": 1, "parallel_jobs": 1}


def in_queue(sweep, *filters):
    """Returns the sweep's jobs in the queue, which may also hold those of another test."""
    listed = slurm("squeue", "--noheader", "--array", "--format=%i", *filters).split()
    return set(listed) & set(claims.slurm_ids(sweep).values())


def test_a_sweep_is_split_into_arrays_survives_a_requeue_and_is_submitted_once(data, tmp_path, said):
    work = {"algorithms": "CMCL", "steps": 900, "checkpoint_freq": 150}
    sweep = tmp_path / "on slurm"
    assert launch(data, sweep, **work, **CLUSTER | {"slurm_partition": "absent"}) == 2 and "Slurm refused" in said()
    assert launch(data, sweep, **work, **CLUSTER, slurm_minutes=10) == 0
    output = said()
    assert "Submitted 2 jobs" in output and "Submitted 1 job " in output

    wait_for(lambda: run_folders(sweep))
    (job,) = in_queue(sweep, "--states=RUNNING")
    (requeued,) = run_folders(sweep)
    # The signal that Slurm sends ahead of pre-emption or the time limit.
    slurm("scancel", "--signal=USR2", job)
    assert launch(data, sweep, **work, **CLUSTER) == 0
    assert command("sweep", "delete_incomplete", output_dir=sweep, skip_confirmation=True) == 0
    output = said()
    assert "About to launch 0 jobs" in output and "Submitted" not in output and "About to delete 0 jobs" in output

    wait_for(lambda: not in_queue(sweep), seconds=400)
    assert command("sweep", "status", output_dir=sweep) == 0 and "3 jobs: 3 done." in said()
    assert "Resuming after step" in (requeued / "out.txt").read_text()
    assert launch(data, tmp_path / "here", **work, test_envs=records(requeued)[0]["args"]["test_envs"]) == 0
    (unbroken,) = run_folders(tmp_path / "here")
    assert untimed(requeued) == untimed(unbroken)
    assert_same_weights(weights(requeued), weights(unbroken))


def test_jobs_that_die_on_the_node_show_as_failed_with_the_cause(data, tmp_path, said, monkeypatch):
    # The node's Python lacks a package for the first job, and the second is killed as if out of memory.
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('SLURM_ARRAY_TASK_ID') == '1': os.kill(os.getpid(), 9)\n"
        "raise SystemExit('No module named torch')\n"
    )
    sweep, work = tmp_path / "sweep", {"test_envs": 0, "n_trials": 2}
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        launch(data, sweep, **work, **CLUSTER)
    wait_for(lambda: not in_queue(sweep), seconds=400)
    said()
    assert command("sweep", "status", output_dir=sweep) == 1
    output = said()
    assert "2 jobs: 2 failed." in output and "No module named torch" in output and "Killed" in output

    monkeypatch.setitem(command_launchers.REGISTRY, "idle", lambda commands: None)
    launch(data, sweep, test_envs=0, command_launcher="idle")
    assert command("sweep", "status", output_dir=sweep) == 1 and "2 jobs: 1 failed, 1 not started." in said()
    assert command("sweep", "delete_incomplete", output_dir=sweep, skip_confirmation=True) == 0
    assert command("sweep", "status", output_dir=sweep) == 0 and "2 jobs: 2 not started." in said()


CAPPED_SBATCH = """#!/bin/sh
# Refuses as a cluster with MaxSubmitJobs=1 does. This one has no accounting database to keep such a limit in.
if [ -e "$0.taken" ] || grep -q -e '--array=0-[1-9]' "$1"; then
    echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
    exit 1
fi
touch "$0.taken"
exec {sbatch} "$@"
"""


def test_a_launch_submits_what_the_cap_allows_with_any_option_of_sbatch(data, tmp_path, said, monkeypatch):
    capped, sweep = tmp_path / "bin" / "sbatch", tmp_path / "sweep"
    capped.parent.mkdir()
    capped.write_text(CAPPED_SBATCH.format(sbatch=shutil.which("sbatch")))
    capped.chmod(0o755)
    monkeypatch.setenv("PATH", f"{capped.parent}{os.pathsep}{os.environ['PATH']}")
    flags = CLUSTER | {"slurm_options": "hold comment='two words' --cpus-per-task 2"}
    for queued in (1, 2):
        assert launch(data, sweep, **flags) == 0
        output = said()
        assert f"Slurm took 1 of {4 - queued} jobs" in output and f"{queued} queued" in output
        assert launch(data, sweep, **flags) == 0 and "Slurm took 0 of" in said()
        capped.with_suffix(".taken").unlink()
    jobs = in_queue(sweep)
    shown = [slurm("squeue", "--noheader", f"--job={job}", "--format=%k|%C|%r").strip() for job in jobs]
    slurm("scancel", *jobs)
    assert len(shown) == 2 and all(line.startswith("two words|2|JobHeld") for line in shown)


def test_a_derived_job_waits_in_the_queue_for_its_parents(data, tmp_path, said):
    (tmp_path / "mine.toml").write_text(
        'n_trials = 1\nn_hparams = 2\nsteps = 2\n[[tables]]\ndataset = "ImageFolder"\n'
        '[[rows]]\nalgorithm = "ERM"\n[[rows]]\nensemble_of = "ERM"\n'
    )
    sweep, unset = tmp_path / "sweep", dict.fromkeys(["algorithms", "n_hparams", "single_test_envs"])
    flags = CLUSTER | unset | {"parallel_jobs": None}
    assert launch(data, sweep, recipe=tmp_path / "mine.toml", test_envs=0, **flags) == 0
    wait_for(lambda: not in_queue(sweep), seconds=400)
    assert command("sweep", "status", output_dir=sweep) == 0 and "3 jobs: 3 done." in said()
