"""Published methods run as their authors' code runs them."""

import json

import pytest
import torch

from domainbed_ext import hparams_registry
from domainbed_ext.sweeping.planning.planner import make_plans
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.training.start.config import RunConfig
from tests.support.helpers import SMALL_RESNET, launch, main_tables, make_algorithm, open_run, records, train, weights


def test_swad_reports_its_last_average_and_a_stored_run_keeps_its_selected_step(data, tmp_path):
    assert launch(data, tmp_path, algorithms="SWAD", test_envs=0, steps=5, checkpoint_freq=2) == 0
    (run,) = main_tables(tmp_path)[0].rows[0].runs
    assert torch.load(run.folder / "model_best.pkl", weights_only=True)["step"] == 4

    def selected_step(change):
        lines = records(run.folder)
        for record in lines:
            record["env1_out_acc"] = record["env2_out_acc"] = float(record["step"] == 2)
            change(record["hparams"])
        (run.folder / "results.jsonl").write_text("".join(json.dumps(line, sort_keys=True) + "\n" for line in lines))
        return main_tables(tmp_path)[0].rows[0].rankings[0][0][0].step

    assert selected_step(dict.keys) == 4
    assert selected_step(lambda hparams: hparams.pop("swad_final")) == 2


def test_swad_estimates_live_batch_norm_again_for_its_last_average(data, tmp_path):
    hparams = SMALL_RESNET | {"freeze_bn": False, "precision": "fp32", "data_augmentation": False}
    assert train(data, tmp_path, algorithm="SWAD", hparams=hparams) == 0
    run = open_run(data, "SWAD", **hparams)
    run.algorithm.load_state_dict(weights(tmp_path))
    # The input of any later batch norm depends on which statistics the earlier ones use.
    first_convolution, first_norm = run.algorithm.average.model[0].network.conv1[:2]
    batches = run.data.training_batches(run.sources, 0, range(5))
    means = [first_convolution(run.data.prepare(batch.inputs, batch.draws)).mean((0, 2, 3)) for batch in batches]
    torch.testing.assert_close(first_norm.running_mean, torch.stack(means).mean(0))


@pytest.mark.parametrize(
    ("name", "dataset", "expected"),
    [
        ("SAGM", "PACS", {"optimizer": "adam", "lr": 3e-5, "weight_decay": 1e-4, "resnet_dropout": 0.5}),
        ("SAGM", "OfficeHome", {"lr": 1e-5, "sagm_alpha": 0.0005}),
        (
            "FACT",
            "PACS",
            {"optimizer": "nesterov", "lr": 1e-3, "weight_decay": 5e-4, "freeze_bn": False, "lr_step_at": [0.8]},
        ),
    ],
)
def test_fact_and_sagm_have_their_authors_settings_on_a_pretrained_resnet_alone(name, dataset, expected):
    assert expected.items() <= hparams_registry.resolve(name, dataset, 0, 0, {"resnet18": True}).items()
    for other in ({"backbone": "convnet"}, {"resnet18": True, "weights": "random"}, {"train_last_blocks": 1}):
        erm, ours = (hparams_registry.resolve(algorithm, dataset, 0, 0, other) for algorithm in ("ERM", name))
        assert erm.items() <= ours.items()


def test_nesterov_is_sgd_with_its_momentum():
    (group,) = make_algorithm("FACT", optimizer="nesterov").optimizer.param_groups
    assert group["nesterov"] and group["momentum"] == 0.9


@pytest.mark.parametrize(
    ("hparams", "is_mild"),
    [("", True), ("mild_search = false", False), ("train_last_blocks = 1", False), ('backbone = "convnet"', False)],
)
def test_the_parents_of_a_soup_of_whole_networks_search_mild_ranges(hparams, is_mild, tmp_path):
    (tmp_path / "mine.toml").write_text(
        f'n_trials = 1\nn_hparams = 12\n[hparams]\nhead_init = "linear_probe"\n{hparams}\n'
        '[[tables]]\ndataset = "PACS"\n'
        '[[rows]]\nalgorithm = "ERM"\n[[rows]]\nalgorithm = "VAUE"\n[[rows]]\nsoup_of = "VAUE"\n'
    )
    (plan,), _ = make_plans(Request.of({"recipe": [str(tmp_path / "mine.toml")], "data_dir": "d", "test_envs": [0]}))
    erm, vaue, _ = ({RunConfig.of(plan.jobs[n].args).hparams.get("lr") for n in r.jobs} for r in plan.tables[0].rows)
    assert (vaue == {1e-5, 3e-5, 5e-5}) == is_mild and len(erm) == 12
