"""The commands of this area, on the command line and as functions."""

import collections
import json
import shlex
import shutil

import pandas as pd
import pytest

import domainbed_ext
from domainbed_ext.api import tables as api
from domainbed_ext.errors import UserError
from domainbed_ext.runs import selection
from tests.reporting.helpers import copy_of_results, first_table
from tests.support.helpers import (
    TINY,
    command,
    launch,
    python,
    untimed,
)
from tests.support.written_runs import flat, write_row, write_run


def test_an_earlier_table_is_never_emptied(tmp_path, said):
    (tmp_path / "results.txt").write_text("Total records: 1")
    assert command("collect_results", input_dir=tmp_path) == 2 and "holds no runs" in said()
    assert command("collect_results", input_dir=tmp_path, auto_lr=True) == 2 and "--auto_lr" in said()
    assert (tmp_path / "results.txt").read_text() == "Total records: 1"


def test_list_top_hparams_gives_the_winner_and_the_command_that_repeats_it(data, tmp_path, said):
    assert launch(data, tmp_path / "sweep", test_envs=1, n_hparams=3, steps=6, checkpoint_freq=2) == 0
    winner = first_table(tmp_path / "sweep").rows[0].rankings[1][0][0]
    said()
    assert (
        command(
            "list_top_hparams", input_dir=tmp_path / "sweep", dataset="ImageFolder", algorithm="ERM", test_env="photo"
        )
        == 0
    )
    _, choice, settings, folder, again, *_ = said().splitlines()
    assert (
        f"step {winner.step}:" in choice
        and f"lr={winner.run.header.hparams['lr']}" in settings
        and str(winner.run.folder) in folder
    )
    assert command("train", *shlex.split(again)[5:], output_dir=tmp_path / "again") == 0
    assert untimed(tmp_path / "again") == untimed(winner.run.folder)
    assert (
        command("list_top_hparams", input_dir=tmp_path / "sweep", dataset="ImageFolder", algorithm="ERM", test_env=7)
        == 2
    )


def test_reporting_does_not_import_torch(data, tmp_path):
    assert launch(data, tmp_path, hparams=TINY, test_envs=0) == 0
    code = """if True:
        import sys
        from domainbed_ext.scripts import collect_results, list_top_hparams, sweep
        assert collect_results.main(["--input_dir", sys.argv[1], "--html", "--latex"]) == 0
        assert sweep.main(["status", "--output_dir", sys.argv[1]]) == 0
        print("torch" in sys.modules)"""
    assert python(code, tmp_path).endswith("False\n")


def test_collect_writes_only_what_is_asked_for_and_collect_results_writes_its_text(tmp_path):
    write_row(tmp_path, 0.5)

    def written():
        return sorted(path.name for path in tmp_path.glob("results*"))

    cells = domainbed_ext.collect(tmp_path)
    assert cells.accuracy[0] == 50 and written() == []
    pd.testing.assert_frame_equal(domainbed_ext.collect(tmp_path, latex=True), cells)
    assert written() == ["results.tex"]
    from_python = (tmp_path / "results.tex").read_text()
    assert command("collect_results", input_dir=tmp_path, latex=True) == 0
    assert (tmp_path / "results.tex").read_text() == from_python
    pd.testing.assert_frame_equal(api.collect_results(tmp_path), cells)
    assert written() == ["results.tex", "results.txt"]


def test_list_top_hparams_returns_the_samples_in_order(tmp_path):
    for sample, validation in enumerate([0.5, 0.9, 0.7]):
        write_run(tmp_path, [0], [([validation] * 4, [0.1 * sample] * 4)], hparams={"lr": sample}, hparams_seed=sample)
    options = {"dataset": "PACS", "algorithm": "ERM", "test_env": 0}
    samples = api.list_top_hparams(tmp_path, top=2, **options)
    best = samples[samples.selection == selection.TRAINING_DOMAIN.name]
    assert best["sample"].tolist() == [1, 2] and best.test.tolist() == pytest.approx([10, 20])
    assert [hparams["lr"] for hparams in best.hparams] == [1, 2]
    with pytest.raises(UserError, match="top"):
        api.list_top_hparams(tmp_path, top=0, **options)


@pytest.mark.parametrize(("figure", "at_fault"), [("curves", "runs"), ("lambdas", "input_dir"), ("pie", "pie")])
def test_plot_names_what_it_lacks(figure, at_fault):
    with pytest.raises(UserError, match=at_fault):
        domainbed_ext.plot(figure)


@pytest.mark.parametrize("has_plans", [True, False])
def test_each_run_and_plan_is_read_once_for_all_formats(has_plans, tmp_path):
    sweep = copy_of_results("pacs_cpu", tmp_path)
    if not has_plans:
        shutil.rmtree(sweep / "plans")
    # An audit hook cannot be removed, so it gets a process of its own.
    code = """if True:
        import json, sys
        import domainbed_ext
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
        domainbed_ext.collect(sys.argv[1], text=True, latex=True, markdown=True, csv=True, html=True)
        print(json.dumps(opened))"""
    opened = collections.Counter(json.loads(python(code, sweep)))
    stored = [*sweep.glob("*/results.jsonl"), *sweep.glob("plans/*.json")]
    assert len(stored) >= 12 and {opened[str(path)] for path in stored} == {1}


def test_the_page_shows_no_absolute_path(tmp_path):
    sweep = tmp_path / "my private sweep" / "runs"
    sweep.mkdir(parents=True)
    for fingerprint in "fg":
        write_run(sweep, [0], flat(0.5), {"fingerprint": fingerprint}, data_dir=str(tmp_path / "my private data/pacs"))
    (write_run(sweep, [1], flat(0.5), {}, done=False) / "failed").write_text(f"{tmp_path}/weights.pt is missing.")
    domainbed_ext.collect(sweep, html=True, text=True)
    page, text = ((sweep / name).read_text() for name in ("results.html", "results.txt"))
    assert str(tmp_path) in text and "weights.pt" in page
    assert tmp_path.name not in page and "private" not in page


def test_tables_and_figures_are_not_written_over_the_users_files(tmp_path):
    write_run(tmp_path, [0], flat(0.5), {}, data_dir=str(tmp_path / "results.csv"))
    for name in ("results.csv", "paper.pdf"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=r"results\.csv"):
        domainbed_ext.collect(tmp_path, csv=True)
    with pytest.raises(UserError, match=r"paper\.pdf"):
        domainbed_ext.plot("lambdas", input_dir=tmp_path, output=tmp_path / "paper.png")
    assert (tmp_path / "results.csv").read_text() == (tmp_path / "paper.pdf").read_text() == "mine"
