"""Random searches with different ranges are different rows."""

import shutil

import pytest

from domainbed_ext import algorithms
from domainbed_ext.hparam import Hparam, log_uniform, one_of
from domainbed_ext.reporting.collect import collect
from domainbed_ext.reporting.render import figures
from tests.support.helpers import (
    TINY,
    command,
    launch,
    main_tables,
)

RECIPE = (
    'steps = 1\nn_trials = 2\n{top}\n[[tables]]\ndataset = "ImageFolder"\n[[rows]]\nalgorithm = "ERM"\n[[rows]]\n{row}'
)


def launch_recipe(home, data, top, row, **flags):
    (home / "mine.toml").write_text(RECIPE.format(top=top, row=row))
    flags |= {"hparams": TINY, "skip_confirmation": True, "command_launcher": "in_process", "keep_models": "none"}
    assert command("sweep", "launch", recipe=home / "mine.toml", data_dir=data, output_dir=home / "sweep", **flags) == 0
    return home / "sweep"


@pytest.mark.parametrize("with_plans", [True, False])
def test_another_search_range_is_another_row(with_plans, data, tmp_path, own_registries):
    def searched(draw, samples):
        class Ranged(algorithms.ERM):
            @classmethod
            def hparam_space(cls, context):
                return super().hparam_space(context) | {"gain": Hparam(1.0, draw)}

        algorithms.register_algorithm(Ranged)
        assert launch(data, tmp_path, algorithms="Ranged", n_hparams=samples, test_envs=0, steps=1) == 0

    searched(log_uniform(-2, -1), 4)
    if not with_plans:  # as after an earlier release
        shutil.rmtree(tmp_path / "plans")
    searched(one_of(5.0, 6.0), 3)
    rows = {row.label: sorted(run.header.hparams["gain"] for run in row.runs) for row in main_tables(tmp_path)[0].rows}
    latest = rows.pop("Ranged (the latest search) [3 samples]")
    ((label, earlier),) = rows.items()
    assert label.startswith("Ranged (search ") and not collect(tmp_path).left_out
    assert (latest[0], min(latest[1:]) >= 5, earlier[-1], len(earlier)) == (1, True, 1, 4)


def test_a_value_that_was_searched_is_labelled_so(data, tmp_path):
    for typed in ({}, {"lr": 0.01}):
        assert launch(data, tmp_path, n_hparams=2, test_envs=0, steps=1, hparams=TINY | typed) == 0
    assert {row.label for row in main_tables(tmp_path)[0].rows} == {"ERM (lr searched)", "ERM (lr=0.01)"}


def test_the_sensitivity_figure_shows_the_cells_and_its_legend_only_what_is_drawn(data, tmp_path):
    sweep = launch_recipe(
        tmp_path, data, "", 'algorithm = "CORAL"\nvary = { mmd_gamma = [0.1, 10] }', test_envs="photo"
    )
    (panel,) = figures.sensitivity(sweep).axes
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["photo"]
    cells = [row.cells[1].mean for row in main_tables(sweep)[0].rows[1:]]
    assert panel.containers[0].lines[0].get_xydata().tolist() == [[0.1, cells[0]], [10, cells[1]]]
