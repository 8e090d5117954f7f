"""Runs that DomainBed or one of its forks wrote."""

import itertools
import json
import random

import pytest

from domainbed_ext.reporting.collect import build_report
from domainbed_ext.runs import run
from domainbed_ext.runs.formats import foreign
from tests.support.helpers import command, main_tables, records
from tests.support.written_runs import flat, write_run


def rewrite(folder, change):
    """Applies a function that changes a record in place to each of a run's records."""
    changed = records(folder)
    for record in changed:
        change(record)
    (folder / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in changed))


def test_domainbeds_run_has_a_header_that_says_what_is_unknown(tmp_path):
    header = run.load(write_run(tmp_path, [1], flat(0.5, 3)))[0].header
    info = header.info
    assert header.is_foreign and header.sources == [0, 2, 3]
    assert (info.domains, info.steps, info.backbone) == (["0", "1", "2", "3"], 3, "resnet50.tv_in1k")
    assert info.precision == info.device == info.package_version == foreign.UNKNOWN
    assert (info.counts, info.inner_counts, info.fingerprint) == ([], [None] * 4, None)


@pytest.mark.parametrize("args", [{"task": "single_source"}, {"keep_models": 3}, {"log_to": "neptune"}])
def test_a_forks_own_value_for_an_argument_of_ours_counts_as_a_row_of_its_own(args, tmp_path):
    for env in range(4):
        write_run(tmp_path, [env], flat(0.5))
        write_run(tmp_path, [env], flat(0.7), **args)
    ((name, value),) = args.items()
    means = {row.label: row.cells[-1].mean for row in main_tables(tmp_path)[0].rows}
    assert means == pytest.approx({"ERM": 50, f"ERM ({name}={value})": 70})
    assert not build_report(tmp_path).left_out


def test_a_forks_hyperparameter_does_not_take_the_meaning_of_ours(tmp_path):
    hparams = {"validation": "pooled", "swad_final": True, "split": "official", "train_last_blocks": 1}
    best_first = [([0.9] * 4, [0.6] * 4), ([0.1] * 4, [0.2] * 4)]
    header = run.load(write_run(tmp_path, [0], best_first, hparams=hparams))[0].header
    assert header.protocol == "domainbed" and header.trained_part is None
    assert main_tables(tmp_path)[0].rows[0].cells[0].mean == pytest.approx(60)


def test_arguments_that_name_a_run_or_a_machine_are_no_settings(tmp_path):
    first, second = (run.load(write_run(tmp_path, [0], flat(0.5), gpu=gpu, alpha=1))[0] for gpu in (0, 1))
    assert first.header.ignored_args == ["gpu"] and first.setting.values["alpha"] == 1
    assert first.setting.differences(second.setting) == []


def test_what_a_search_drew_is_inferred_from_its_samples(tmp_path):
    for env in (0, 1):
        for sample in (0, 1, 2):
            write_run(tmp_path, [env], flat(0.5), hparams={"lr": 0.1**sample}, hparams_seed=sample)
    runs = [run.load(folder)[0] for folder in sorted(tmp_path.iterdir())]
    run.infer_drawn(runs)
    assert [each.setting.drawn for each in runs] == [set(), {"lr"}, {"lr"}] * 2


@pytest.mark.parametrize("default_is_drawn_too", [False, True])
def test_runs_of_one_command_are_one_row_although_a_fork_draws_unseeded(default_is_drawn_too, tmp_path):
    chance = random.Random(0)
    for trial, sample, env, penalty in itertools.product(range(2), range(3), range(4), (1, 2)):
        hparams = {"lr": 0.1**sample, "noise": chance.random() if sample or default_is_drawn_too else 0.5}
        accuracies = [([0.9 if sample == 1 else 0.5] * 4, [0.1 * sample + 0.1 * penalty] * 4)]
        write_run(tmp_path, [env], accuracies, hparams=hparams, hparams_seed=sample, trial_seed=trial, penalty=penalty)
    means = {row.label: row.cells[-1].mean for row in main_tables(tmp_path)[0].rows}
    assert means == pytest.approx({"ERM (penalty=1)": 20, "ERM (penalty=2)": 30})
    assert not build_report(tmp_path).left_out


def test_runs_before_and_after_a_fork_changed_a_default_are_two_rows(tmp_path):
    for env, noise in itertools.product(range(4), (0.2, 0.4)):
        write_run(tmp_path, [env], flat(noise), hparams={"noise": noise})
    assert [row.cells[-1].mean for row in main_tables(tmp_path)[0].rows] == pytest.approx([20, 40])


@pytest.mark.parametrize("steps", [1000, None])
def test_domainbeds_runs_from_before_2021_count(steps, tmp_path):
    for env in range(4):
        folder = write_run(tmp_path, [env], flat(0.5, 10))
        rewrite(folder, lambda r: r.update(step=100 * r["step"], args=r["args"] | {"steps": steps}))
    assert not build_report(tmp_path).left_out and main_tables(tmp_path)[0].rows[0].cells[-1].mean == 50


def test_deleting_is_never_advised_for_runs_that_we_did_not_write(tmp_path, said):
    cut, swad = (write_run(tmp_path, [env], flat(0.5, 3)) for env in (0, 1))
    (cut / "results.jsonl").write_text((cut / "results.jsonl").read_text()[:-30])
    rewrite(swad, lambda record: record["args"].update(test_envs=[[0], [1]]))
    (swad / "done").unlink()
    assert command("collect_results", input_dir=tmp_path) == 0 and command("sweep", "status", output_dir=tmp_path) == 1
    output = said()
    assert "2 unreadable runs" in output and "at `$.test_envs[0]`" in output and "elete" not in output


def test_no_record_gives_a_traceback(tmp_path, said):
    chance = random.Random(0)
    odd_values = [None, "x", -1, 9, 0.5, True, [], [[0]], [7], {}, {"a": 1}, float("nan"), "drop"]
    for number in range(150):
        sweep = tmp_path / str(number)
        sweep.mkdir()
        # Every third sweep is ours, and the others are DomainBed's.
        info = {} if number % 3 == 0 else None
        folder = write_run(sweep, [0], flat(0.5, 2), info)
        write_run(sweep, [1], flat(0.5, 2), info)
        section, value = chance.choice([None, None, "args", "args", "hparams", "run"]), chance.choice(odd_values)
        name = chance.choice(sorted(records(folder)[0].get(section, records(folder)[0])))

        def change(record, section=section, name=name, value=value):
            owner = record.get(section, record)
            if value == "drop":
                del owner[name]
            else:
                owner[name] = value

        rewrite(folder, change)
        assert command("collect_results", input_dir=sweep) in (0, 2), (section, name, value)
        assert command("sweep", "status", output_dir=sweep) in (0, 1, 2, 3), (section, name, value)
