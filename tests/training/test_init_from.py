"""Runs that start from another run's model."""

import shutil

import pytest
import torch

import domainbed_ext
from domainbed_ext.training.checkpoint import torch_files
from tests.support.helpers import (
    ROOT,
    SMALL_RESNET,
    command,
    interrupted_after,
    main_tables,
    make_folder,
    records,
    train,
    untimed,
    write_picture,
)

# With these settings a run leaves the weights as they are.
STILL = {"lr": 0.0, "batch_size": 4}


def continue_from(data, parent, output, hparams=STILL, **flags):
    flags = {"dataset": "ImageFolder", "steps": 1} | flags
    return command("train", data_dir=data, init_from=parent, output_dir=output, hparams=hparams, **flags)


@pytest.fixture(scope="module")
def parent(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent") / "first"
    assert train(data, folder, hparams={"averaging": "ema"}) == 0
    return folder


@pytest.mark.parametrize(
    ("algorithm", "hparams"),
    [
        ("ERM", {"nonlinear_classifier": True}),
        ("CMCL", SMALL_RESNET),
        ("VAUE", SMALL_RESNET | {"train_last_blocks": 1}),
    ],
)
def test_a_run_that_does_not_move_predicts_as_its_parent(algorithm, hparams, data, tmp_path):
    assert train(data, tmp_path / "parent", algorithm=algorithm, hparams=hparams) == 0
    assert continue_from(data, tmp_path / "parent", tmp_path / "child", algorithm=algorithm, seed=5) == 0
    first, second = (domainbed_ext.load_model(tmp_path / name) for name in ("parent", "child/model.pkl"))
    x = torch.rand(3, *first.input_shape)
    torch.testing.assert_close(second(x), first(x))


def test_classes_are_matched_by_name_and_new_ones_are_added(parent, tmp_path):
    rows = [(f"{name}{n}.png", name) for name in ("ant", "Fox") for n in range(5)]
    for path, _ in rows:
        write_picture(tmp_path / path)
    (tmp_path / "first_labels.csv").write_text("path,label\n" + "".join(f"{path},{name}\n" for path, name in rows))
    shutil.copytree(parent, tmp_path / "parent")
    assert (
        continue_from(tmp_path / "first_labels.csv", tmp_path / "parent", tmp_path / "child", dataset="Manifest") == 0
    )
    shutil.rmtree(tmp_path / "parent")
    first, second = domainbed_ext.load_model(parent), domainbed_ext.load_model(tmp_path / "child/model.pkl")
    x = torch.rand(3, 3, 16, 16)
    assert second.class_names == ["cat", "dog", "fox", "ant"]
    torch.testing.assert_close(second(x)[:, :3], first(x))
    assert set(first.seen_images["trained"]) < set(second.seen_images["trained"])
    scores = domainbed_ext.evaluate(tmp_path / "child/model.pkl")["first_labels (source validation)"]
    assert set(scores["confusion"]) <= {"fox", "ant"}


def test_the_parent_is_part_of_the_run_and_its_sources_are_marked(parent, data, tmp_path, said):
    assert continue_from(data, parent, tmp_path / "sweep/art", test_envs="art") == 0
    (table,) = main_tables(tmp_path / "sweep")
    assert "trained on photo, sketch" in table.notes_text and "unseen domain" not in table.notes_text
    assert train(data, tmp_path / "other", seed=1, hparams={"averaging": "ema"}) == 0
    assert (
        continue_from(data, tmp_path / "other", tmp_path / "sweep/art") == 2
        and "holds another run: now backbone" in said()
    )


def seen(run, use):
    return set(torch_files.load_model(run / "model.pkl")["seen_images"][use].tolist())


def with_more_images(data, folder, domains, count=1):
    shutil.copytree(data, folder)
    for domain in domains:
        for number in range(count):
            write_picture(folder / domain / "cat" / f"-{number}.png", f"{folder.name}{domain}{number}")
    return folder


def test_an_image_keeps_its_side_through_a_chain_of_parents(parent, data, tmp_path):
    more = with_more_images(data, tmp_path / "more", ["photo", "sketch"])
    elsewhere = make_folder(tmp_path / "elsewhere", domains=("x", "y"))
    assert continue_from(elsewhere, parent, tmp_path / "child") == 0
    assert continue_from(more, tmp_path / "child/model.pkl", tmp_path / "last", trial_seed=3) == 0
    assert seen(parent, "trained") < seen(tmp_path / "last", "trained")
    assert not seen(tmp_path / "last", "trained") & seen(tmp_path / "last", "validated")
    assert records(tmp_path / "last")[0]["run"]["acting"] == ["inherit_split"]
    assert continue_from(more, parent, tmp_path / "anew", STILL | {"inherit_split": False}, trial_seed=3) == 0
    assert seen(parent, "trained") & seen(tmp_path / "anew", "validated")


def start(way, data, parent, output, **flags):
    if way == "init_from":
        return continue_from(data, parent, output, **flags)
    weights = shutil.copy(parent / "model_best.pkl", output.with_suffix(".pth"))
    return train(data, output, hparams={"weights": str(weights), "keep_head": way == "keep_head"}, steps=1, **flags)


@pytest.mark.parametrize("way", ["init_from", "weights", "keep_head"])
def test_a_target_is_tested_only_on_images_that_the_parent_has_not_seen(way, parent, data, tmp_path, said):
    renamed = make_folder(tmp_path / "data", domains=("a",))
    shutil.copytree(data / "photo", renamed / "b")
    assert start(way, renamed, parent, tmp_path / "refused", test_envs="b") == 2 and "--test_envs" in said()
    assert start(way, renamed, parent, tmp_path / "refused", test_envs=[]) == 0
    more = with_more_images(renamed, tmp_path / "more", ["b"], count=10)
    assert start(way, more, parent, tmp_path / "child", test_envs="b") == 0
    info = records(tmp_path / "child")[0]["run"]
    assert info["inner_counts"][1] <= 10 and info["inner_counts"][1] + info["init_from"]["seen_targets"]["b"] == 20
    scores = domainbed_ext.evaluate(tmp_path / "child/model.pkl")["b (target)"]
    assert scores["images"] == info["inner_counts"][1]


def test_a_parent_that_lists_no_images_is_known_by_its_data_or_by_names(tmp_path, monkeypatch, said):
    shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("sweep"))
    monkeypatch.chdir(tmp_path)
    assert continue_from("animals", "model", "first", trial_seed=4) == 0
    assert records(tmp_path / "first")[0]["run"]["acting"] == ["inherit_split"]
    shutil.move("animals", "moved")
    assert continue_from("moved", "model", "second", test_envs="photo") == 2
    assert continue_from("moved", "model", "second", trial_seed=4) == 0
    write_picture(tmp_path / "moved/photo/cat/added.png")
    assert continue_from("moved", "model", "third", without_parent_data=True) == 2 and "inherit_split" in said()
    assert continue_from("moved", "model", "third", STILL | {"inherit_split": False}, without_parent_data=True) == 0


def test_the_parents_settings_hold_unless_others_are_given(data, tmp_path):
    given = {"data_augmentation": False, "lr": 0.02, "weight_decay": 0.1, "averaging": "ema", "ema_rate": 0.5}
    assert train(data, tmp_path / "parent", hparams=SMALL_RESNET | given, metric="macro_f1", steps=1) == 0
    for name, flags in {"same": {}, "other": {"algorithm": "CORAL"}, "chained": {}}.items():
        parent = tmp_path / ("same/model.pkl" if name == "chained" else "parent")
        assert continue_from(data, parent, tmp_path / name, {"lr": 0.5} if name != "chained" else {}, **flags) == 0
        record = records(tmp_path / name)[0]
        assert record["hparams"].items() >= (given | {"lr": 0.5, "batch_size": 4}).items()
        assert record["args"]["metric"] == "macro_f1"
    assert continue_from(data, tmp_path / "parent", tmp_path / "plain", {"averaging": "none"}) == 0
    assert records(tmp_path / "plain")[0]["hparams"]["averaging"] == "none"


def test_another_sheet_takes_the_parents_group_column_if_it_has_it(tmp_path):
    def sheet(name, heading):
        rows = [f"{write_picture(tmp_path / f'{name}{n}.png').name},{'ab'[n % 2]},{n // 2}\n" for n in range(20)]
        (tmp_path / f"{name}.csv").write_text(f"path,label,{heading}\n" + "".join(rows))
        return tmp_path / f"{name}.csv"

    flags, alone = {"dataset": "Manifest", "steps": 1}, {"without_parent_data": True}
    assert train(sheet("old", "litter"), tmp_path / "parent", hparams={"group_column": "litter"}, **flags) == 0
    for heading in ("litter", "remark"):
        assert continue_from(sheet(heading, heading), tmp_path / "parent", tmp_path / heading, **flags | alone) == 0
        assert bool(records(tmp_path / heading)[0]["run"]["grouped"]) == (heading == "litter")


def test_it_resumes_exactly(parent, data, tmp_path):
    flags = {"hparams": {"batch_size": 4, "averaging": "ema"}, "steps": 6, "checkpoint_freq": 2}
    assert continue_from(data, parent, tmp_path / "whole", **flags) == 0
    with interrupted_after(4):
        assert continue_from(data, parent, tmp_path / "broken", **flags) != 0
    assert continue_from(data, parent, tmp_path / "broken", **flags) == 0
    assert untimed(tmp_path / "broken") == untimed(tmp_path / "whole")


@pytest.mark.parametrize(
    ("hparams", "message"),
    [({"backbone": "resnet18"}, 'has "backbone": convnet'), ({"head_init": "linear_probe"}, "gives the head")],
)
def test_settings_that_contradict_the_parent_are_named(hparams, message, parent, data, tmp_path, said):
    assert continue_from(data, parent, tmp_path / "child", hparams) == 2 and message in said()
    assert not (tmp_path / "child").exists()
