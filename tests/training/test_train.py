"""The command `train`: its files, its refusals, and how a run ends."""

import json
import shutil

import pytest
import torch
from filelock import FileLock

import domainbed_ext
from domainbed_ext.errors import UserError
from domainbed_ext.reporting.collect import build_report
from tests.support.helpers import (
    METHODS,
    assert_same_weights,
    command,
    fill_the_disk_at_write,
    make_folder,
    records,
    train,
    train_flags,
    untimed,
    weights,
)


@pytest.mark.parametrize("name", METHODS)
def test_a_run_has_domainbeds_files_and_repeats_bit_for_bit(name, data, tmp_path, said):
    flags = {
        "algorithm": name,
        "steps": 6,
        "checkpoint_freq": 4,
        "test_env": "photo",
        "hparams": {"data_augmentation": True},
    }
    for folder, seed in (("a", 0), ("b", 0), ("c", 1)):
        assert train(data, tmp_path / folder, seed=seed, **flags) == 0
    assert untimed(tmp_path / "a") == untimed(tmp_path / "b") != untimed(tmp_path / "c")
    assert_same_weights(weights(tmp_path / "a"), weights(tmp_path / "b"))

    present = {path.name for path in (tmp_path / "a").iterdir()} - {".lock"}
    assert present == {"results.jsonl", "out.txt", "err.txt", "model.pkl", "model_best.pkl", "done"}
    stored = records(tmp_path / "a")
    keys = {"step", "epoch", "step_time", "mem_gb", "loss", "args", "hparams"}
    assert keys | {f"env{env}_{part}_acc" for env in range(3) for part in ("in", "out")} <= stored[0].keys()
    assert [record["step"] for record in stored] == [0, 4, 5]
    assert ("online_env0_out_acc" in stored[0]) == (name in ("CMCL", "VAUE"))
    saved = torch.load(tmp_path / "a" / "model.pkl", weights_only=True)
    domainbeds = {"args", "model_input_shape", "model_num_classes", "model_num_domains", "model_hparams", "model_dict"}
    assert domainbeds <= saved.keys()

    best = max(stored, key=lambda record: record["env0_out_acc"] + record["env2_out_acc"])
    validation = (best["env0_out_acc"] + best["env2_out_acc"]) / 2
    assert (
        f"Selected step {best['step']}: source validation accuracy {validation:.1%}.\n"
        f"Target domain photo: test accuracy {best['env1_in_acc']:.1%}.\n"
    ) in (tmp_path / "a" / "out.txt").read_text()


@pytest.mark.parametrize("name", METHODS)
def test_the_target_changes_neither_the_weights_nor_the_chosen_step(name, data, tmp_path):
    permuted = shutil.copytree(data, tmp_path / "permuted")
    for old, new in (("cat", "x"), ("dog", "cat"), ("fox", "dog"), ("x", "fox")):
        (permuted / "art" / old).rename(permuted / "art" / new)
    (permuted / "art" / "cat" / "0.png").unlink()
    for root in (data, permuted):
        hparams = {"data_augmentation": True, "class_balanced": True}
        assert train(root, tmp_path / f"run_{root.name}", algorithm=name, steps=12, hparams=hparams) == 0
    runs = tmp_path / "run_animals", tmp_path / "run_permuted"
    for file in ("model.pkl", "model_best.pkl"):
        assert_same_weights(*(weights(run, file) for run in runs))
    assert len({torch.load(run / "model_best.pkl", weights_only=True)["step"] for run in runs}) == 1
    assert [r["env0_in_acc"] for r in records(runs[0])] != [r["env0_in_acc"] for r in records(runs[1])]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"hparams": {"learning_rate": 1, "lr": 1}}, "'learning_rate'"),
        ({"hparams": {"batchsize": 1}}, "Did you mean 'batch_size'"),
        ({"hparams": {"lr": "1e-3"}}, '"1e-3"'),
        ({"hparams": {"lr": -1}}, "lr must"),
        ({"hparams": {"lr": float("nan")}}, "lr must"),
        ({"hparams": {"freeze_bn": "false"}}, "freeze_bn"),
        ({"hparams": {"image_size": "32"}}, "image_size"),
        ({"hparams": {"pixel_mean": [0.5]}}, "pixel_mean"),
        ({"hparams": {"optimizer": "adamx"}}, "Did you mean 'adam"),
        ({"hparams": {"backbone": "resnet18.a1_in1"}}, "Did you mean 'resnet18.a1_in1k'"),
        ({"hparams": {"resnet18": True}}, "resnet18"),
        ({"algorithm": "CORAL", "hparams": {"batch_size": 1}}, "at least 2"),
        ({"algorithm": "cmcl"}, "Did you mean 'CMCL'"),
        ({"dataset": "pacs"}, "Did you mean 'PACS'"),
        ({"test_envs": 3}, "0 (art), 1 (photo), 2 (sketch)"),
        ({"test_envs": -1}, "-1"),
        ({"test_envs": "skech"}, "Did you mean 'sketch'"),
        ({"test_envs": [0, "art"]}, "--test_envs"),
        ({"test_envs": [0, 1, 2]}, "--test_envs"),
        ({"test_envs": [1, 2], "algorithm": "VAUE"}, "at least 2 source domains"),
        ({"steps": 0}, "--steps"),
        ({"seed": -1}, "--seed"),
        ({"holdout_fraction": 1}, "--holdout_fraction"),
        ({"task": "domain_adaptation"}, "uda_holdout_fraction"),
        ({"skip_model_save": True, "keep_models": "best"}, "--keep_models best"),
        ({"device": "tpu"}, "'tpu'"),
        ({"metric": "acuracy"}, "'accuracy'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(flags, message, data, tmp_path, said):
    assert train(data, tmp_path / "run", **flags) == 2
    assert message in said() and not (tmp_path / "run").exists()


@pytest.mark.parametrize("option", ["task", "keep_models", "log_to"])
def test_a_value_outside_an_options_choices_is_refused_in_python_too(option, data, tmp_path):
    with pytest.raises(UserError, match=f"{option}.*'other'"):
        domainbed_ext.train(**train_flags(data, tmp_path / "run", **{option: "other"}))
    assert not (tmp_path / "run").exists()


def test_hparams_that_are_not_json(tmp_path, said):
    assert command("train", dataset="Debug28", output_dir=tmp_path, hparams="{'lr': 0.1}") == 2
    assert "not valid JSON" in said()


@pytest.mark.parametrize("name", METHODS)
def test_random_draws_survive_json_and_safe_loading(name, tmp_path):
    flags = {"dataset": "Debug28", "algorithm": name, "hparams_seed": 3, "hparams": {"batch_size": 2}}
    assert command("train", **flags, steps=1, output_dir=tmp_path) == 0
    saved = torch.load(tmp_path / "model.pkl", weights_only=True)["model_hparams"]
    assert saved == records(tmp_path)[0]["hparams"] and saved["lr"] != 1e-3


def test_debug224_trains_a_resnet(tmp_path):
    hparams = {"resnet18": True, "weights": "random", "batch_size": 1, "score_train_splits": False}
    flags = {"dataset": "Debug224", "steps": 1, "hparams": hparams, "skip_model_save": True}
    assert command("train", output_dir=tmp_path, **flags) == 0
    (record,) = records(tmp_path)
    assert record["run"]["backbone"] == "resnet18 with random weights"
    assert "env0_in_acc" in record and "env1_in_acc" not in record and not list(tmp_path.glob("*.pkl"))


def test_a_nan_loss_ends_as_diverged(data, tmp_path, said):
    assert train(data, tmp_path, hparams={"optimizer": "sgd", "lr": 1e12}) == 3
    assert "diverged" in said() and "nan" in (tmp_path / "diverged").read_text()
    assert not (tmp_path / "done").exists() and not list(tmp_path.glob("*.pkl"))


def test_domains_smaller_than_a_batch_or_than_a_validation_split_train(tmp_path, said):
    root = make_folder(make_folder(tmp_path / "data"), domains=["tiny"], per_class=1)
    assert train(root, tmp_path / "run", hparams={"batch_size": 32}) == 0
    assert "left out of model selection: tiny" in said()
    assert build_report(tmp_path / "run").tables[0].rows[0].cells[0].trials == 1


def test_one_source_gives_a_figure_per_target_and_none_held_out_trains_on_all(data, tmp_path, said):
    assert train(data, tmp_path / "one", test_envs=[1, 2]) == 0
    output = said()
    assert "Target domain photo" in output and "Target domain sketch" in output
    (table,) = build_report(tmp_path / "one").tables
    assert table.rows[0].label == "ERM, trained on art"
    assert [bool(cell) for cell in table.rows[0].cells] == [False, True, True, True]
    assert train(data, tmp_path / "all", test_envs=[], algorithm="VAUE") == 0
    assert "No domain was held out" in said()
    assert torch.load(tmp_path / "all" / "model_best.pkl", weights_only=True)["model_num_domains"] == 3


def test_validation_can_be_augmented_and_nothing_else_changes(data, tmp_path):
    for name, augmented in (("plain", False), ("augmented", True)):
        assert train(data, tmp_path / name, hparams={"data_augmentation": True, "augment_validation": augmented}) == 0
    plain, augmented = (records(tmp_path / name)[-1] for name in ("plain", "augmented"))
    same = [
        plain[f"env{env}_out_calibration_error"] == augmented[f"env{env}_out_calibration_error"] for env in range(3)
    ]
    assert same == [True, False, False]
    assert_same_weights(weights(tmp_path / "plain"), weights(tmp_path / "augmented"))


def test_every_checkpoint_can_be_saved(data, tmp_path):
    assert train(data, tmp_path, save_model_every_checkpoint=True) == 0
    assert sorted(path.name for path in tmp_path.glob("model_step*")) == [f"model_step{step}.pkl" for step in (0, 2, 4)]
    assert_same_weights(weights(tmp_path, "model_step4.pkl"), weights(tmp_path))


def test_a_folder_keeps_its_run(data, tmp_path, said):
    assert train(data, tmp_path) == 0
    before = (tmp_path / "results.jsonl").read_text()
    assert train(f"{data}/", tmp_path) == 0 and "already done" in said()
    assert train(data, tmp_path, algorithm="CORAL") == 2 and "holds another run" in said()
    with FileLock(tmp_path / ".lock"):
        assert train(data, tmp_path) == 2 and "Another process" in said()
    assert (tmp_path / "results.jsonl").read_text() == before


def test_a_full_disk_at_any_write_loses_nothing(data, tmp_path, monkeypatch, said):
    assert train(data, tmp_path / "whole", algorithm="CMCL") == 0
    for number in range(1, 30):
        folder = tmp_path / str(number)
        with monkeypatch.context() as patch:
            fill_the_disk_at_write(patch, number)
            if train(data, folder, algorithm="CMCL") == 0:
                break
        assert "No space left" in said() and not (folder / "done").exists()
        assert train(data, folder, algorithm="CMCL") == 0
        assert untimed(folder) == untimed(tmp_path / "whole") and not (folder / "failed").exists()
        assert_same_weights(weights(folder, "model_best.pkl"), weights(tmp_path / "whole", "model_best.pkl"))
    assert 10 < number < 29


def test_a_run_does_not_resume_on_other_data(tmp_path, monkeypatch, said):
    root = make_folder(tmp_path / "data")
    assert train(root, tmp_path / "warm_cache") == 0
    with monkeypatch.context() as patch:
        fill_the_disk_at_write(patch, 5)
        assert train(root, tmp_path / "run") == 1
    (root / "photo" / "cat" / "1.png").unlink()
    assert train(root, tmp_path / "run") == 2 and "the data has changed (fingerprint" in said()


def test_a_later_format_is_refused_by_name(data, tmp_path, said):
    assert train(data, tmp_path / "run") == 0
    lines = [json.dumps(r | {"run": r["run"] | {"format_version": 99}}) + "\n" for r in records(tmp_path / "run")]
    (tmp_path / "run" / "results.jsonl").write_text("".join(lines))
    torch.save({"format_version": 99}, tmp_path / "run" / "model_best.pkl")
    assert command("collect_results", input_dir=tmp_path) == command("evaluate", model=tmp_path / "run") == 2
    assert said().count("format version 99") == 2
