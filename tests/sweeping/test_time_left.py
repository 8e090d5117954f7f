"""The estimate of the time that a sweep's jobs still need."""

import re

from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.time_left import TimeLeft
from tests.support.helpers import launch


def job(folder, algorithm="ERM", title="PACS", **arguments):
    return Job(TrainArgs(algorithm=algorithm, **arguments), folder, title, steps=60)


def records_at(seconds_per_step, last_step):
    """Returns the records of a run whose first step also took an hour to fill the caches."""
    return [{"step": step, "elapsed": 3600 + step * seconds_per_step} for step in (0, last_step)]


def test_a_job_gets_the_pace_of_its_algorithm_or_else_of_its_dataset():
    estimate = TimeLeft()
    assert estimate.describe([job("new")], 1) is None
    estimate.observe(job("done"), records_at(1, 59))
    estimate.observe(job("half", "CMCL"), records_at(3, 29))
    assert estimate.describe([job("new")], 1) == "about 01:00"
    assert estimate.describe([job("half", "CMCL")], 1) == "about 01:30"
    assert estimate.describe([job("new", "VAUE")], 1) == "about 02:00"
    assert estimate.describe([job("new", stop_after=9)], 1) == "about 00:10"
    assert re.match("about 01:00, plus 1 job", estimate.describe([job("new"), job("other", title="VLCS")], 1))


def test_jobs_side_by_side_share_the_time_but_take_as_long_as_the_longest():
    estimate = TimeLeft()
    estimate.observe(job("done"), records_at(1, 59))
    jobs = [job(str(number)) for number in range(4)]
    assert [estimate.describe(jobs, at_once) for at_once in (1, 2, 8)] == ["about 04:00", "about 02:00", "about 01:00"]


def test_the_local_launcher_gives_the_time_left_after_each_job_but_the_last(data, tmp_path, said):
    assert launch(data, tmp_path, command_launcher="local") == 0
    lines = re.findall(r"== Job (\d) of 3 is done(; time left)?", said())
    assert [(number, bool(estimate)) for number, estimate in lines] == [("1", True), ("2", True), ("3", False)]
