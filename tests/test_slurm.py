"""Against the one-node Slurm that .ci/slurm starts, and never against a real cluster."""

import os
import shutil
import subprocess

import pytest

from tests.helpers import assert_same_weights, command, launch, records, run_folders, untimed, wait_for, weights


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=60).stdout


def is_running():
    return (
        "SLURM_CONF" in os.environ
        and shutil.which("scontrol")
        and "domainbed_ext_test" in slurm("scontrol", "show", "config")
    )


@pytest.mark.skipif(not is_running(), reason="the test cluster is not running; .ci/run starts it")
def test_a_sweep_is_split_into_arrays_survives_a_requeue_and_is_submitted_once(data, tmp_path, said):
    work = {"algorithms": "CMCL", "steps": 1500, "checkpoint_freq": 250}
    cluster = {
        "command_launcher": "slurm",
        "slurm_partition": "test",
        "slurm_gpus": 0,
        "slurm_cpus": 1,
        "parallel_jobs": 1,
    }
    sweep = tmp_path / "on slurm"
    assert launch(data, sweep, **work, **cluster | {"slurm_partition": "absent"}) == 2 and "Slurm refused" in said()
    assert launch(data, sweep, **work, **cluster, slurm_minutes=10) == 0
    output = said()
    assert "Submitted 2 jobs" in output and "Submitted 1 job " in output

    wait_for(lambda: run_folders(sweep))
    (job,) = slurm("squeue", "--noheader", "--states=RUNNING", "--format=%i").split()
    (requeued,) = run_folders(sweep)
    # The signal that Slurm sends ahead of pre-emption or the time limit.
    slurm("scancel", "--signal=USR2", job)
    assert launch(data, sweep, **work, **cluster) == 0
    assert command("sweep", "delete_incomplete", output_dir=sweep, skip_confirmation=True) == 0
    output = said()
    assert "About to launch 0 jobs" in output and "Submitted" not in output and "About to delete 0 jobs" in output

    wait_for(lambda: not slurm("squeue", "--noheader").strip(), seconds=400)
    assert command("sweep", "status", output_dir=sweep) == 0 and "3 jobs: 3 done." in said()
    assert "Resuming after step" in (requeued / "out.txt").read_text()
    assert launch(data, tmp_path / "here", **work, test_envs=records(requeued)[0]["args"]["test_envs"]) == 0
    (unbroken,) = run_folders(tmp_path / "here")
    assert untimed(requeued) == untimed(unbroken)
    assert_same_weights(weights(requeued), weights(unbroken))
