"""Nothing that trained a model also validates or tests it: no image, copy or group, also through a parent."""

import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from domainbed_ext.datasets import seen_images
from domainbed_ext.datasets.splits import are_equal, make_splits
from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training.start.config import RunConfig
from tests.support import layouts
from tests.support.helpers import make_folder, picture, records, train, write_picture

SITES = ["east", "north", "west"]


class Run:
    """A run's splits, with the paths of the images on each side."""

    def __init__(self, data, hparams=None, parent=None, **arguments):
        name = arguments.pop("dataset", "Manifest" if data.is_file() else "ImageFolder")
        args = TrainArgs(str(data), name, hparams=json.dumps({"image_size": 16} | (hparams or {})), **arguments)
        config = RunConfig.of(args)
        dataset = config.dataset_class(args.data_dir, args.test_envs, config.hparams)
        self.splits = make_splits(dataset, args, config.hparams, parent and parent.seen)
        self.seen = seen_images.record(dataset, args, config.hparams, self.splits, parent and parent.seen)
        self.trained, self.validated, self.tested = set(), set(), set()
        for env, (domain, split) in enumerate(zip(dataset.index.domains, self.splits, strict=True)):
            if env in args.test_envs:
                self.tested.update(map(domain.file, split.inner))
                self.trained.update(map(domain.file, split.unlabeled))
            else:
                self.trained.update(map(domain.file, split.inner))
                self.validated.update(map(domain.file, split.out))


def save_photo(path, photo):
    """Writes the same photo for the same number. A JPEG is a re-encoded copy, and a BMP an enlarged one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = picture(str(photo), size=(8, 8)).resize((64, 64), Image.Resampling.BICUBIC)
    (image.resize((80, 80)) if path.suffix == ".bmp" else image).save(path, quality=80)


def random_data(folder, random, photos, is_sheet, has_groups, has_split):
    """Returns the data's path, and a row for each file. Some of the photos and patients recur, also at other sites."""
    rows = []
    for number in range(90):
        site, photo = SITES[number % 3], random.choice(photos)
        patient = photo // 2 if has_groups else photo
        # A sheet must give a patient one split within a site. Folders may put copies anywhere.
        draw = patient + number % 3 if is_sheet else random.integers(6)
        split = ["train", "train", "val", "train", "train", "test"][draw % 6] if has_split else ""
        label = "ab"[number // 3 % 2]
        path = folder / site / split / label / f"{number}{random.choice(['.png', '.png', '.jpg', '.bmp'])}"
        save_photo(path, photo)
        rows.append({"path": path, "label": label, "domain": site, "split": split, "group": patient})
    frame = pd.DataFrame(rows)
    if is_sheet:
        unused = [column for column, is_used in (("split", has_split), ("group", has_groups)) if not is_used]
        frame.drop(columns=unused).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv" if is_sheet else folder, frame.set_index("path")


@pytest.mark.parametrize("seed", range(8))
def test_no_image_copy_or_group_is_on_two_sides_along_a_chain_of_runs(seed, tmp_path):
    random = np.random.default_rng(seed)
    is_sheet, has_groups, has_split = seed % 3 > 0, seed % 3 == 2, seed % 2 == 1
    parent, ever_trained, ever_validated = None, set(), set()
    for generation in range(3):
        photos = np.arange(60 * generation, 60 * generation + 200)
        data, frame = random_data(tmp_path / str(generation), random, photos, is_sheet, has_groups, has_split)
        targets = random.permutation(3)[: random.integers(3)].tolist()
        adapts = {"task": "domain_adaptation", "uda_holdout_fraction": 0.3} if targets and seed % 4 == 0 else {}
        run = Run(data, parent=parent, test_envs=targets, trial_seed=int(random.integers(9)), **adapts)
        shutil.rmtree(tmp_path / str(generation))

        trained, validated, tested = (set(frame.group[list(side)]) for side in (run.trained, run.validated, run.tested))
        assert trained and validated and bool(tested) == bool(targets)
        assert not trained & ever_validated
        ever_trained |= trained
        ever_validated |= validated
        assert not ever_trained & (validated | tested) and not ever_validated & tested

        # No image is lost without a cause.
        at_targets = frame.domain.isin([SITES[env] for env in targets])
        held_out = set(frame.group[at_targets | frame.split.isin(["val", "test"])])
        lost = frame[~at_targets & ~frame.index.isin(run.trained | run.validated)]
        assert set(lost.group) <= held_out
        if not parent:
            assert not any(frame.split[list(run.trained)][~at_targets].isin(["val", "test"]))
        parent = run


def split_folders(root, others=("valid", "test")):
    for site, split, label, number in itertools.product(SITES, ["train", *others], "ab", range(5)):
        write_picture(root / site / split / label / f"{number}.png", f"{site}{split}{label}{number}")
    return root


def test_the_folders_own_split_is_kept_unless_it_is_to_be_pooled(tmp_path):
    data = split_folders(tmp_path)
    kept, pooled = Run(data), Run(data, {"split": "domainbed"})
    assert kept.trained == set(data.glob("[nw]*/train/*/*")) and kept.validated == set(data.glob("[nw]*/valid/*/*"))
    assert kept.tested == set(data.glob("east/*/*/*"))
    assert {path.parent.parent.name for path in pooled.trained} == {"train", "valid", "test"}


def test_without_a_validation_folder_some_training_images_validate(tmp_path):
    run = Run(split_folders(tmp_path, ["test"]))
    assert len(run.validated) == 4 and run.trained | run.validated == set(tmp_path.glob("[nw]*/train/*/*"))


def test_a_training_folder_that_only_repeats_the_others_can_be_split_anew(tmp_path):
    data = split_folders(tmp_path)
    shutil.copytree(data / "west/valid", data / "west/train", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"west.*--split domainbed"):
        Run(data)
    assert Run(data, {"split": "domainbed"}).validated


@pytest.mark.parametrize("lists", ["lists", "images/lists"])
def test_lists_that_are_named_as_those_of_pacs_split_a_folder(lists, tmp_path, caplog):
    home = layouts.build(tmp_path, "PACS", "dassl") / "pacs"
    (home / "splits").rename(home / lists)
    run = Run(home / "images", {"split_dir": str(home / lists)})
    assert run.validated == set(home.glob("images/[cps]*/*/*_2.png")) and len(run.trained) == 36
    assert not caplog.records


def test_data_without_copies_keeps_its_split_and_a_benchmark_keeps_its_copies(tmp_path):
    data = make_folder(tmp_path / "own")
    assert are_equal(Run(data).splits, Run(data, {"find_copies": False}).splits)
    root = layouts.build(tmp_path / "benchmark", "PACS", "domainbed")
    before = Run(root, dataset="PACS")
    for file in root.glob("PACS/*/dog/*"):
        write_picture(file, "the same")
    assert are_equal(Run(root, dataset="PACS").splits, before.splits)


def test_images_that_are_there_three_times_validate_in_the_usual_share(tmp_path):
    for site, photo, copy in itertools.product(SITES, range(20), "xyz"):
        write_picture(tmp_path / site / "ab"[photo % 2] / f"{photo}_{copy}.png", f"{site}{photo}")
    run = Run(tmp_path)
    assert [len(split.out) for split in run.splits] == [12, 12, 12]
    assert len({(path.parent, path.name[:-6]) for path in run.validated}) == 8


def test_copies_of_the_target_are_left_out_of_the_sources_and_counted(tmp_path):
    data = make_folder(tmp_path / "data")
    save_photo(data / "art/cat/photo.png", 0)
    save_photo(data / "photo/cat/photo.jpg", 0)
    shutil.copy(data / "art/dog/0.png", data / "sketch/fox/copy.png")
    assert train(data, tmp_path / "run") == 0
    info = records(tmp_path / "run")[0]["run"]
    assert info["left_out_of_sources"] == 2 and not any(info["copied_counts"])


@pytest.mark.parametrize("targets", [[0], []])
def test_images_that_are_all_equal_are_refused_unless_copies_are_not_looked_for(targets, tmp_path):
    for file in make_folder(tmp_path).rglob("*.png"):
        write_picture(file, "the same")
    with pytest.raises(UserError, match='"find_copies": false'):
        Run(tmp_path, test_envs=targets)
    assert len(Run(tmp_path, {"find_copies": False}).trained) == 24


def test_a_black_frame_that_all_patients_have_does_not_make_them_one(tmp_path):
    rows = [(f"{number}.png", "ab"[number % 2], SITES[number // 20], number // 4) for number in range(60)]
    for number, (path, *_) in enumerate(rows):
        (picture(path) if number % 4 else Image.new("RGB", (20, 20))).save(tmp_path / path)
    pd.DataFrame(rows, columns=["path", "label", "domain", "group"]).to_csv(tmp_path / "labels.csv", index=False)
    run = Run(tmp_path / "labels.csv")
    assert (len(run.trained), len(run.validated)) == (32, 8)


@pytest.mark.parametrize("dataset", ["ImageFolder", "PACS"])
def test_an_image_keeps_the_side_that_it_had_for_the_parent(dataset, tmp_path):
    data = layouts.build(tmp_path, "PACS", "domainbed") / "PACS"
    parent = Run(data, dataset=dataset)
    for site in layouts.PACS:
        write_picture(data / site / "dog/added.png", site)
    child = Run(data, parent=parent, dataset=dataset, trial_seed=1)
    assert child.trained >= parent.trained and child.validated >= parent.validated


def test_a_target_is_tested_only_on_what_the_parent_has_not_seen(tmp_path):
    data = make_folder(tmp_path)
    parent = Run(data, test_envs=[])
    with pytest.raises(UserError, match=r"target art.*--test_envs"):
        Run(data, parent=parent)
    assert Run(data, parent=parent, test_envs=[]).validated == parent.validated
    added = {write_picture(data / f"art/cat/new{number}.png") for number in range(10)}
    child = Run(data, parent=parent)
    assert child.tested <= added and len(child.tested) + child.splits[0].seen_by_parent == 20


def test_a_rare_class_is_on_both_sides_in_every_trial(tmp_path):
    for site, number in itertools.product(SITES[:2], range(30)):
        write_picture(tmp_path / site / ("rare" if number < 2 else "usual") / f"{number}.png", f"{site}{number}")
    for trial in range(6):
        run = Run(tmp_path, trial_seed=trial)
        assert len(run.validated) == 6 and sum(path.parent.name == "rare" for path in run.validated) == 1
