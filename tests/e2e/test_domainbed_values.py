"""Splits, draws, job folders and tables that were computed with DomainBed."""

import json
import re

import numpy as np

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.datasets.domain_split import split_domain
from domainbed_ext.sweeping.planning.planner import make_plans
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.utils.seeding import seed_hash
from tests.support.helpers import ROOT, SHARED, command, needs_shared, unpack_shared


def expected(section):
    return json.loads((ROOT / "tests/fixtures/domainbed_values.json").read_text())[section]


def test_splits():
    for case in expected("splits"):
        dataset = datasets.MultipleDomainDataset()
        dataset.datasets = [range(case["size"])] * 4
        split = split_domain(dataset, case["env"], False, "domainbed", case["trial_seed"], case["holdout_fraction"])
        assert seed_hash(case["trial_seed"], case["env"]) == case["seed"]
        assert (len(split.out), split.out[:8].tolist()) == (case["out_size"], case["out_first_8"])
        assert np.array_equal(np.sort(np.concatenate([split.inner, split.out])), np.arange(case["size"]))


def test_draws():
    for case in expected("hparams"):
        ours = hparams_registry.resolve(
            case["algorithm"], case["dataset"], case["hparams_seed"], case["trial_seed"], {}
        )
        assert {name: ours[name] for name in case["values"]} == case["values"]


def test_job_folders():
    request = Request.of({"datasets": ["PACS"], "algorithms": ["ERM"], "data_dir": "data", "n_hparams": 1})
    (plan,), _ = make_plans(request)
    cases = expected("jobs")
    assert 0 < len(cases) <= len(plan.jobs) == 30
    for job, case in zip(plan.jobs, cases, strict=False):
        assert job.folder == case["folder"]
        assert {name: getattr(job.args, name) for name in case["args"]} == case["args"]


@needs_shared
def test_every_cell_of_a_real_sweep(tmp_path, said):
    assert command("collect_results", input_dir=unpack_shared("vlcs_sweep.tar.gz", tmp_path) / "vlcs_sweep") == 0

    def table_lines(text):
        return [line.split() for line in text.splitlines() if re.match("Total|-----|Algorithm|ERM", line)]

    printed = said()
    assert table_lines(printed) == table_lines((SHARED / "vlcs_sweep_expected.txt").read_text())
    assert (tmp_path / "vlcs_sweep" / "results.txt").read_text() == printed
