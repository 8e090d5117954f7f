"""Runs that DomainBed or one of its forks wrote."""

import json
import random

import pytest

from domainbed_ext.reporting.collect import collect
from tests.support.helpers import (
    command,
    main_tables,
    records,
)
from tests.support.written_runs import flat, write_run


def rewrite(folder, change):
    lines = [json.dumps(change(record) or record) + "\n" for record in records(folder)]
    (folder / "results.jsonl").write_text("".join(lines))


@pytest.mark.parametrize("steps", [1000, None])
def test_domainbeds_runs_from_before_2021_count(steps, tmp_path):
    for env in range(4):
        folder = write_run(tmp_path, [env], flat(0.5, 10))
        rewrite(folder, lambda r: r.update(step=100 * r["step"], args=r["args"] | {"steps": steps}))
    assert not collect(tmp_path).left_out and main_tables(tmp_path)[0].rows[0].cells[-1].mean == 50


def test_deleting_is_never_advised_for_runs_that_we_did_not_write(tmp_path, said):
    cut, swad = (write_run(tmp_path, [env], flat(0.5, 3)) for env in (0, 1))
    (cut / "results.jsonl").write_text((cut / "results.jsonl").read_text()[:-30])
    rewrite(swad, lambda record: record["args"].update(test_envs=[[0], [1]]))
    (swad / "done").unlink()
    assert command("collect_results", input_dir=tmp_path) == command("sweep", "status", output_dir=tmp_path) == 0
    output = said()
    assert "2 unreadable runs" in output and "at `$.test_envs[0]`" in output and "elete" not in output


def test_no_record_gives_a_traceback(tmp_path, said):
    chance, odd = random.Random(0), [None, "x", -1, 9, 0.5, True, [], [[0]], [7], {}, {"a": 1}, float("nan"), "drop"]
    for number in range(150):
        (sweep := tmp_path / str(number)).mkdir()
        folder, _ = (write_run(sweep, [env], flat(0.5, 2), {} if number % 3 == 0 else None) for env in (0, 1))
        section, value = chance.choice([None, None, "args", "args", "hparams", "run"]), chance.choice(odd)
        name = chance.choice(sorted(records(folder)[0].get(section, records(folder)[0])))

        def change(record, section=section, name=name, value=value):
            owner = record.get(section, record)
            owner.pop(name) if value == "drop" else owner.update({name: value})

        rewrite(folder, change)
        assert command("collect_results", input_dir=sweep) in (0, 2), (section, name, value)
        assert command("sweep", "status", output_dir=sweep) in (0, 2), (section, name, value)
