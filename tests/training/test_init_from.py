"""Runs that start from another run's model."""

import shutil

import pytest
import torch

import domainbed_ext
from tests.support.helpers import (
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
    first, second = (domainbed_ext.load_model(tmp_path / name) for name in ("parent", "child"))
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
    first, second = domainbed_ext.load_model(parent), domainbed_ext.load_model(tmp_path / "child")
    x = torch.rand(3, 3, 16, 16)
    assert second.class_names == ["cat", "dog", "fox", "ant"]
    torch.testing.assert_close(second(x)[:, :3], first(x))
    assert set(first.seen_images["trained"]) < set(second.seen_images["trained"])
    (scores,) = domainbed_ext.evaluate(tmp_path / "child").values()
    assert set(scores["confusion"]) <= {"fox", "ant"}


def test_the_parent_is_part_of_the_run_and_its_sources_are_marked(parent, data, tmp_path, said):
    assert continue_from(data, parent, tmp_path / "sweep/art", test_envs="art") == 0
    (table,) = main_tables(tmp_path / "sweep")
    assert "trained on photo, sketch" in table.notes_text and "unseen domain" not in table.notes_text
    assert continue_from(data, parent, tmp_path / "sweep/photo", test_envs="photo") == 0
    assert "unseen domain" in main_tables(tmp_path / "sweep")[0].notes_text
    assert records(tmp_path / "sweep/photo")[0]["run"]["init_from"]["seen_targets"] == {"photo": 12}
    assert train(data, tmp_path / "other", seed=1, hparams={"averaging": "ema"}) == 0
    assert (
        continue_from(data, tmp_path / "other", tmp_path / "sweep/art") == 2
        and "holds another run: now backbone" in said()
    )


def test_a_renamed_source_is_known_by_its_images(parent, data, tmp_path, said):
    renamed = make_folder(tmp_path / "data", domains=("a",))
    shutil.copytree(data / "photo", renamed / "b")
    assert continue_from(renamed, parent, tmp_path / "child", test_envs="b") == 0 and "was trained on b, so" in said()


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
