"""Users' launchers."""

import pytest

from domainbed_ext.command_launchers import Launcher, register_launcher
from domainbed_ext.errors import UserError
from domainbed_ext.sweeping import slurm_queue
from tests.support.helpers import command, launch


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
    assert queue.pop().run() == command("sweep", "status", output_dir=tmp_path) == 0 and "1 done, 2 queued" in said()
    queue.pop()
    Later.queued = lambda self, jobs: [job for job in jobs if job.folder in [own.folder for own in queue]]
    assert launch(data, tmp_path, command_launcher="later") == 0 and submitted == [3, 1]
    assert launch(data, tmp_path, command_launcher="later", resubmit=True) == 0 and submitted == [3, 1, 2]
