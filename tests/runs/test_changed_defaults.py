"""A run of format 3 resumes as it began, and is trained again only if today's defaults change it."""

import json
import shutil

import pytest

from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import changed_defaults
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.training.start.config import RunConfig
from tests.support.helpers import (
    TINY,
    interrupted_after,
    launch,
    make_folder,
    records,
    run_folders,
    train,
    untimed,
    write_picture,
)

FORMER = {"class_balanced": False, "aug_preset": "domainbed", "find_copies": False, "split": "domainbed"}
NEW_FIELDS = ("acting", "older_defaults", "balances_selection", "majority")


def as_format_3_stored_it(folder):
    """Rewrites the records of a run that was given the former values, as if they had been its defaults."""
    lines = []
    for record in records(folder):
        args, info = record["args"], record["run"]
        args["hparams"] = json.dumps({k: v for k, v in json.loads(args["hparams"]).items() if k not in FORMER})
        args.pop("metric", None)
        record["hparams"] = {k: v for k, v in record["hparams"].items() if k not in changed_defaults.ADDED}
        record["run"] = {name: value for name, value in info.items() if name not in NEW_FIELDS}
        record["run"] |= {"format_version": 3, "chosen": [name for name in info["chosen"] if name not in FORMER]}
        lines.append(json.dumps(record, sort_keys=True) + "\n")
    (folder / "results.jsonl").write_text("".join(lines))


def add_copies(root):
    for path in list(root.glob("photo/*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))


def add_cats(root):
    for number in range(30):
        write_picture(root / "photo/cat" / f"more{number}.png")


def add_split(root):
    for path in list(root.glob("*/*/*.png")):
        folder = path.parents[1] / ("val" if path.stem == "0" else "train") / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)
    for folder in list(root.glob("*/*")):
        if folder.name not in ("train", "val"):
            folder.rmdir()


@pytest.mark.parametrize(
    ("change", "hparams", "reason"),
    [
        (None, {}, None),
        (None, {"data_augmentation": True}, "aug_preset"),
        (add_copies, {}, "find_copies"),
        (add_cats, {}, "class_balanced"),
        (add_split, {}, "split is official"),
    ],
)
def test_a_finished_run_is_launched_again_only_if_it_changes(change, hparams, reason, tmp_path, said):
    root, sweep = make_folder(tmp_path / "data"), tmp_path / "sweep"
    if change:
        change(root)
    assert launch(root, sweep, test_envs="art", hparams=TINY | hparams | FORMER) == 0
    (folder,) = run_folders(sweep)
    as_format_3_stored_it(folder)
    shutil.rmtree(sweep / "plans")
    said()
    assert launch(root, sweep, test_envs="art", hparams=TINY | hparams | FORMER) == 0
    assert len(run_folders(sweep)) == 1
    said()
    assert launch(root, sweep, test_envs="art", hparams=TINY | hparams) == 0
    assert len(run_folders(sweep)) == (2 if reason else 1) and (reason or "") in said()

    seed = records(folder)[0]["args"]["seed"]
    assert train(root, folder, steps=2, checkpoint_freq=None, seed=seed, hparams=hparams) == 0
    output = said()
    assert reason in output if reason else "Warning" not in output


def test_an_interrupted_run_resumes_with_its_settings_and_split_however_often(tmp_path):
    root = make_folder(tmp_path / "data")
    for change in (add_copies, add_cats, add_split):
        change(root)
    flags, hparams = {"steps": 8, "keep_models": "none"}, {"data_augmentation": True}
    assert train(root, tmp_path / "whole", hparams=hparams | FORMER, metric="accuracy", **flags) == 0
    with interrupted_after(3):
        assert train(root, tmp_path / "run", hparams=hparams | FORMER, metric="accuracy", **flags) != 0
    as_format_3_stored_it(tmp_path / "run")
    with interrupted_after(3):
        assert train(root, tmp_path / "run", hparams=hparams, **flags) != 0
    assert train(root, tmp_path / "run", hparams=hparams, **flags) == 0
    whole, resumed = ([(r["loss"], r["env1_out_acc"]) for r in untimed(tmp_path / name)] for name in ("whole", "run"))
    assert resumed == whole and run_folder.read_header(tmp_path / "run").metric == "accuracy"


def test_no_change_shows_in_the_text_by_which_a_benchmarks_runs_are_known():
    values = json.loads(RunConfig.of(TrainArgs(dataset="PACS")).setting.canonical_text)
    assert values["data_augmentation"] and values["class_balanced"] is False
    assert not values.keys() & changed_defaults.ADDED.keys()
