"""Updates, which train on their parent's sources too, and keep the parent unless they beat it."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import domainbed_ext
from domainbed_ext.datasets.images.digests import digests_of_files
from domainbed_ext.errors import UserError
from domainbed_ext.runs import metrics, parent
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.training.checkpoint import torch_files
from tests.support.helpers import ROOT, TINY, interrupted_after, make_folder, picture, records, untimed, write_picture

CLASSES = ("cat", "dog", "fox")
STILL = {"hparams": {"lr": 0.0}, "steps": 1}


def train(data, output, **options):
    options = {"dataset": "ImageFolder", "steps": 1, "hparams": TINY} | options
    return domainbed_ext.train(data_dir=data, output_dir=output, **options)


def update(model, data, output, **options):
    return domainbed_ext.train(init_from=model, data_dir=data, output_dir=output, **options)


def write_sheet(path, count=10, classes=CLASSES[:2], more=()):
    """A sheet of new images with `path,label` alone, and then the files in `more`."""
    rows = [(file, file.parent.name) for file in more]
    for number in range(count):
        label = number % len(classes)
        rows.append((write_picture(path.parent / f"{path.stem}{number}.png", label=label), classes[label]))
    pd.DataFrame(rows, columns=["path", "label"]).to_csv(path, index=False)
    return path


def sizes(run):
    info = records(run)[0]["run"]
    return dict(zip(info["domains"], info["counts"], strict=True))


def seen(run, use, name="model.pkl"):
    return set(torch_files.load_model(run.folder / name)["seen_images"][use].tolist())


def write_violet_site(folder):
    """A site whose dogs are violet, so that a model of red cats, green dogs and blue foxes gets them wrong."""
    rows = []
    for number in range(30):
        pixels = np.array(picture(f"violet{number}", 0))
        if number % 2:
            pixels[..., 2] += 110
        Image.fromarray(pixels).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{CLASSES[number % 2]}\n")
    (folder / "site.csv").write_text("path,label\n" + "".join(rows))
    return folder / "site.csv"


@pytest.fixture(scope="module")
def vaue(data, tmp_path_factory):
    """It has trained on photo and sketch, and held out art."""
    hparams = TINY | {"batch_size": 6, "ema_rate": 0.5}
    return train(data, tmp_path_factory.mktemp("vaue"), algorithm="VAUE", steps=16, checkpoint_freq=15, hparams=hparams)


def test_a_useful_update_is_kept_with_its_parents_algorithm_and_sources(vaue, tmp_path):
    child = update(vaue, write_violet_site(tmp_path), tmp_path / "child", steps=41, checkpoint_freq=20)
    assert not child.kept_parent and records(child)[0]["args"]["algorithm"] == "VAUE"
    assert sizes(child) == {"site": 30, "photo": 15, "sketch": 15}
    assert all(seen(vaue, use) < seen(child, use) for use in ("trained", "validated"))
    assert not seen(child, "trained") & seen(child, "validated")
    assert child.recalls["new"]["dog"]["before"] == 0 and child.recalls["new"]["dog"]["after"] == 1
    assert all(recall["after"] >= recall["before"] for recall in child.recalls["old"].values())
    assert [sum(recall["images"] for recall in child.recalls[side].values()) for side in ("old", "new")] == [6, 6]
    assert str(update(vaue, tmp_path / "site.csv", child.folder, steps=41, checkpoint_freq=20)) == str(child)

    assert len(domainbed_ext.evaluate(child)) == 3
    shutil.copytree(vaue.folder, tmp_path / "calibrated")
    domainbed_ext.calibrate(tmp_path / "calibrated")
    shutil.copy(tmp_path / "calibrated/model_best.calibration.json", child.folder)
    with pytest.raises(UserError, match="calibration"):
        domainbed_ext.load_model(child)

    grandchild = update(child, write_sheet(tmp_path / "third.csv"), tmp_path / "grandchild", **STILL)
    assert sizes(grandchild) == {"third": 10} | sizes(child)
    assert all(seen(child, use) < seen(grandchild, use) for use in ("trained", "validated"))
    # The same sheet, once it has grown.
    write_sheet(tmp_path / "site.csv", 5)
    with pytest.raises(UserError, match=r"30 images.*site"):
        update(child, tmp_path / "site.csv", tmp_path / "grown", **STILL)
    added = (tmp_path / "site.csv").read_text().partition("\n")[2]
    with write_violet_site(tmp_path).open("a") as sheet:
        sheet.write(added)
    assert sizes(update(child, tmp_path / "site.csv", tmp_path / "grown", **STILL)) == sizes(child) | {"site": 35}


@pytest.mark.parametrize("options", [{}, {"algorithm": "ERM", "hparams": {"lr": 0.3, "pixel_mean": [0, 0, 0]}}])
def test_a_parent_that_nothing_beats_is_kept_exactly(options, vaue, tmp_path):
    child = update(vaue, write_sheet(tmp_path / "site.csv"), tmp_path / "child", **STILL | options)
    assert child.kept_parent
    x = torch.rand(3, 3, 16, 16)
    assert torch.equal(domainbed_ext.load_model(child)(x), domainbed_ext.load_model(vaue)(x))
    old = child.recalls["old"].values()
    assert sum(recall["images"] * recall["before"] for recall in old) / 6 == pytest.approx(vaue.validation)
    # It was killed after it had written its models.
    (child.folder / "done").unlink()
    assert update(vaue, tmp_path / "site.csv", child.folder, **STILL | options).kept_parent


@pytest.mark.parametrize(("algorithm", "heads"), [("VAUE", "classifier.heads"), ("CMCL", "domain_heads")])
def test_each_old_site_keeps_its_head_and_the_new_one_gets_their_mean(algorithm, heads, data, tmp_path):
    first = train(data, tmp_path / "parent", algorithm=algorithm, hparams=TINY | {"averaging": "none"})
    sheet = write_sheet(tmp_path / "site.csv", classes=("cat", "ant"))
    child = update(first, sheet, tmp_path / "child", hparams={"lr": 0.0} | ({"head_lr": 0.0} if "_" in heads else {}))
    before, after = (torch_files.load_model(run.folder / "model.pkl")["model_dict"] for run in (first, child))
    old = [before[f"{heads}.{number}.weight"] for number in range(2)]
    for number, expected in enumerate([(old[0] + old[1]) / 2, *old]):
        torch.testing.assert_close(after[f"{heads}.{number}.weight"][:3], expected)


def test_nothing_counts_twice_and_the_target_is_never_brought_in(vaue, data, tmp_path):
    flat = write_sheet(tmp_path / "all.csv", more=sorted(data.glob("[ps]*/*/*")))
    assert sizes(update(vaue, flat, tmp_path / "flat", **STILL)) == {"all": 10, "photo": 15, "sketch": 15}
    same = update(vaue, None, tmp_path / "same", **STILL)
    assert sizes(same) == sizes(vaue) and list(same.scores) == ["art"]
    other = make_folder(tmp_path / "other", domains=("a", "b", "c"))
    (other / "a").rename(other / "Sketch")
    (other / "b").rename(other / "photo")
    child = update(vaue, other, tmp_path / "child", test_envs="Sketch", **STILL)
    assert sizes(child) == {"Sketch": 15, "c": 15, "photo": 30}


@pytest.mark.parametrize("kind", ["folders", "sheet", "frame"])
def test_sources_that_have_moved_or_changed_stop_the_run_with_advice_that_works(kind, tmp_path, monkeypatch):
    home = tmp_path / "project"
    files = sorted(make_folder(home / "data", domains=("a", "b")).glob("*/*/*"))
    frame = pd.DataFrame([(str(file.relative_to(home)), *file.parts[-3:-1]) for file in files])
    frame.columns = ["path", "domain", "label"]
    frame.to_csv(home / "labels.csv", index=False)
    monkeypatch.chdir(home)
    source = {"folders": "data", "sheet": "labels.csv", "frame": frame}[kind]
    dataset = "ImageFolder" if kind == "folders" else "Manifest"
    train(source, "runs/first", dataset=dataset, test_envs=[], algorithm="CMCL")
    monkeypatch.chdir(tmp_path)
    (home / "runs").rename(home / "models")
    first, sheet, whole = home / "models/first", write_sheet(tmp_path / "site.csv"), {"site": 10, "a": 15, "b": 15}
    assert sizes(update(first, sheet, "elsewhere", **STILL)) == whole

    (home / "data").rename("moved")
    with pytest.raises(UserError, match=r"--parent_data.*--without_parent_data --algorithm ERM"):
        update(first, sheet, "child", **STILL)
    assert sizes(update(first, sheet, "child", parent_data="moved", **STILL)) == whole
    (tmp_path / "moved").rename(home / "data")
    (home / "data/a/cat/0.png").rename(home / "data/a/dog/5.png")
    with pytest.raises(UserError, match=r"1 image of the parent's sources a .*those that are left"):
        update(first, sheet, "rest", **STILL)
    assert sizes(update(first, sheet, "rest", parent_data=home / "data", **STILL)) == whole | {"a": 14}
    assert len(domainbed_ext.evaluate("rest/model.pkl")) == 3
    shutil.rmtree(home / "data/b")
    with pytest.raises(UserError, match="Put them back"):
        domainbed_ext.evaluate("rest/model.pkl")
    with pytest.raises(UserError, match="--without_parent_data"):
        update(first, sheet, "alone", parent_data=home / "data", **STILL)
    assert sizes(update(first, sheet, "alone", without_parent_data=True, algorithm="ERM", **STILL)) == {"site": 10}


def test_a_benchmarks_model_brings_its_sources_and_knows_their_copies(tmp_path):
    pacs = make_folder(tmp_path / "PACS", domains=("art_painting", "cartoon", "photo", "sketch"))
    first = train(tmp_path, tmp_path / "parent", dataset="PACS", test_envs="sketch")
    child = update(first, write_sheet(tmp_path / "site.csv"), tmp_path / "child", **STILL)
    assert sizes(child) == {"site": 10, "art_painting": 15, "cartoon": 15, "photo": 15}
    copies = make_folder(tmp_path / "copies", domains=("a",))
    trained, trained_copies = seen(first, "trained"), []
    for file in pacs.glob("photo/*/*"):
        copy = copies / "b" / file.parent.name / f"{file.stem}.bmp"
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(file).save(copy)
        if digests_of_files([file]).view(np.int64)[0] in trained:
            trained_copies.append(copy)
    shutil.rmtree(pacs)
    with pytest.raises(UserError, match="trained"):
        domainbed_ext.evaluate(first, images=write_sheet(tmp_path / "b.csv", 0, more=trained_copies))
    with pytest.raises(UserError, match="has seen all test images"):
        update(first, copies, tmp_path / "copied", dataset="ImageFolder", test_envs="b", without_parent_data=True)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_model_of_an_earlier_format_brings_its_sources(version, tmp_path, monkeypatch):
    for folder, name in (("v1/animals", "moved"), (f"{version}/model", "model")):
        shutil.copytree(ROOT / "tests/fixtures" / folder, tmp_path / name, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)
    sheet = write_sheet(tmp_path / "site.csv")
    with pytest.raises(UserError, match="--parent_data"):
        update("model", sheet, "child", **STILL)
    child = update("model", sheet, "child", parent_data="moved", **STILL)
    header = run_folder.read_header(tmp_path / "model")
    assert records(child)[0]["run"]["validation_counts"][1:] == [
        header.info.validation_counts[e] for e in header.sources
    ]
    x = torch.rand(3, *domainbed_ext.load_model(child).input_shape)
    assert child.kept_parent
    assert torch.equal(domainbed_ext.load_model(child)(x), domainbed_ext.load_model("model")(x))
    # The parent's folder has grown since. Only a model that lists its images can tell them from the others.
    write_picture(tmp_path / "moved/photo/cat/added.png")
    if version == "v3":
        assert sizes(update("model", sheet, "grown", parent_data="moved", **STILL)) == sizes(child)


def write_patients(path, patients):
    """A sheet with two new images of each patient."""
    rows = [
        (write_picture(path.parent / f"{path.stem}{patient}_{label}.png", label=label), CLASSES[label], patient)
        for patient in patients
        for label in range(2)
    ]
    pd.DataFrame(rows, columns=["path", "label", "patient_id"]).to_csv(path, index=False)
    return path


def test_a_model_file_tells_nothing_of_patients_ids_and_still_no_patient_changes_sides(tmp_path, caplog):
    old, later = (
        write_patients(tmp_path / "old.csv", range(10, 25)),
        write_patients(tmp_path / "new.csv", range(10, 25)),
    )
    first = train(old, tmp_path / "parent", dataset="Manifest")
    # Under other ids, which make the same split, the model lists exactly the same.
    ids = old.read_text()
    pd.read_csv(old).eval("patient_id = patient_id + 100").to_csv(old, index=False)
    renamed = train(old, tmp_path / "renamed", dataset="Manifest")
    old.write_text(ids)
    lists = [torch.load(run.folder / "model_best.pkl", weights_only=True)["seen_images"] for run in (first, renamed)]
    torch.testing.assert_close(*lists, rtol=0, atol=0)

    def validated(run, sheet):
        frame = pd.read_csv(sheet)
        return set(frame.patient_id[np.isin(digests_of_files(frame.path).view(np.int64), list(seen(run, "validated")))])

    expected, alone = validated(first, old), {"without_parent_data": True, "trial_seed": 1} | STILL
    lone = shutil.copy(first.folder / "model_best.pkl", tmp_path / "lone.pkl")
    assert validated(update(lone, later, tmp_path / "by_its_data", **alone), later) == expected
    write_patients(old, range(11, 25))
    assert validated(update(lone, later, tmp_path / "rest", parent_data=old, **STILL), later) - {10} == expected - {10}
    old.unlink()
    kept = update(first, later, tmp_path / "by_its_folder", **alone)
    assert kept.kept_parent and validated(kept, later) == expected
    assert validated(update(kept, later, tmp_path / "second", **alone), later) == expected
    for run in (kept.folder / "model.pkl", kept.folder / "model_best.pkl"):
        saved = torch.load(run, weights_only=True)
        assert not any("groups" in key for key in saved["seen_images"] | saved["inherited_images"])
    assert "cannot be checked" not in caplog.text
    update(lone, later, tmp_path / "unknown", **alone)
    assert "cannot be checked" in caplog.text


def test_an_update_resumes_exactly(vaue, tmp_path):
    sheet, options = write_violet_site(tmp_path), {"steps": 5, "checkpoint_freq": 2}
    whole = update(vaue, sheet, tmp_path / "whole", **options)
    with interrupted_after(3), pytest.raises(OSError, match="space"):
        update(vaue, sheet, tmp_path / "broken", **options)
    assert update(vaue, sheet, tmp_path / "broken", **options).step == whole.step
    assert untimed(tmp_path / "broken") == untimed(tmp_path / "whole")


def test_a_run_that_began_before_there_were_updates_keeps_its_behaviour(vaue, tmp_path):
    sheet, folder = write_sheet(tmp_path / "site.csv"), tmp_path / "child"
    options = {"dataset": "Manifest", "steps": 3, "checkpoint_freq": 1}
    with pytest.MonkeyPatch.context() as patch, interrupted_after(2), pytest.raises(OSError, match="space"):
        patch.setattr("domainbed_ext.runs.older_runs.is_update", lambda args: False)
        update(vaue, sheet, folder, **options)
    child = update(vaue, sheet, folder, **options)
    assert sizes(child) == {"site": 10} and records(child)[-1]["args"]["algorithm"] == "ERM" and not child.recalls


def counts(cat=100, dog=4, new=3, trained=12, sites=None, score=0.5):
    values = {"old_by_class": {"cat": cat, "dog": dog}, "old_by_site": sites or {"a": 50, "b": cat + dog - 50}}
    return values | {"new_by_class": {"cat": new}, "new_trained": trained, "scores": [{"accuracy": score}]}


@pytest.mark.parametrize(
    ("new_images", "checkpoints", "expected"),
    [
        # Six images do not rank the checkpoints, and do not keep out an update that is better on the new images.
        (6, [counts(new=6, trained=24), counts(new=2, trained=24)], 1),
        (6, [counts(), counts(trained=11, cat=120)], -1),
        # The old sites may lose one point in all, and no class or site may lose more than chance explains.
        (6, [counts(trained=24, cat=98), counts(trained=24, cat=97)], 0),
        (6, [counts(trained=24, dog=3), counts(trained=24, cat=110, dog=2)], 0),
        (6, [counts(trained=24, sites={"a": 42, "b": 62})], -1),
        # To learn the new training images by heart is no gain if the other new images are lost.
        (6, [counts(new=1, trained=24)], -1),
        (30, [counts(score=0.7), counts(score=0.9, cat=90), counts(score=0.6)], 0),
        (30, [counts(score=0.5, trained=24)], -1),
    ],
)
def test_the_rule(new_images, checkpoints, expected):
    first = {"parent": {"update": counts()}, "update_images": counts(cat=195, dog=5, new=new_images, trained=24)}
    candidates = [{"step": step, "update": each} for step, each in enumerate(checkpoints)]
    assert parent.kept_record(first, candidates, metrics.get_metric("accuracy"))["step"] == expected
