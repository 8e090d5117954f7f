"""Stored files that are cut off or damaged."""

import random
import shutil

import pandas as pd
import pytest
import torch

import domainbed_ext
from domainbed_ext.errors import UserError
from domainbed_ext.sweeping import claims
from tests.support.helpers import (
    assert_same_weights,
    command,
    fill_the_disk_at_write,
    launch,
    main_tables,
    make_folder,
    run_folders,
    train,
    untimed,
    weights,
)


def cuts(path, seed, count=4):
    """Returns the file's content cut off at its start, after its first line, and at random bytes."""
    whole = path.read_bytes()
    places = [0, whole.find(b"\n") + 1, *random.Random(f"{seed}{path.name}").sample(range(len(whole)), count)]
    return [whole[:place] for place in dict.fromkeys(places) if place < len(whole)]


@pytest.mark.parametrize("pattern", ["resume.pkl", "candidate_step*.pkl", "results.jsonl"])
def test_an_unfinished_run_recovers_from_any_cut(pattern, data, tmp_path, monkeypatch):
    assert train(data, tmp_path / "whole") == 0
    with monkeypatch.context() as patch:
        fill_the_disk_at_write(patch, 7)
        assert train(data, tmp_path / "stopped") == 1
    for file in (tmp_path / "stopped").glob(pattern):
        for number, content in enumerate(cuts(file, 0)):
            run = shutil.copytree(tmp_path / "stopped", tmp_path / f"{file.name}{number}")
            (run / file.name).write_bytes(content)
            assert train(data, run) == 0
            assert untimed(run) == untimed(tmp_path / "whole")
            assert_same_weights(weights(run, "model_best.pkl"), weights(tmp_path / "whole", "model_best.pkl"))
    assert list(tmp_path.glob(f"{pattern}0"))


@pytest.mark.parametrize("pattern", ["*/results.jsonl", "plans/*.json", "*/done", ".claims/*.json"])
def test_a_cut_in_a_sweep_never_gives_a_traceback_or_a_wrong_cell(pattern, data, tmp_path, said):
    flags = {"steps": 5, "checkpoint_freq": 2, "skip_model_save": True}
    assert launch(data, tmp_path / "whole", **flags) == 0
    claim = claims.Claim(tmp_path / "whole", [])
    claim.hand_to_slurm({run_folders(tmp_path / "whole")[0].name: "1_0"})
    claim.release()
    right = main_tables(tmp_path / "whole")[0].rows[0].cells
    file = min((tmp_path / "whole").glob(pattern))
    for number, content in enumerate(cuts(file, 1)):
        sweep = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        (sweep / file.relative_to(tmp_path / "whole")).write_bytes(content)
        said()
        codes = [command("collect_results", input_dir=sweep), command("sweep", "status", output_dir=sweep)]
        cells = main_tables(sweep)[0].rows[0].cells
        assert all(cell in (None, usual) for cell, usual in zip(cells, right, strict=True))
        codes.append(launch(data, sweep, **flags))
        output = said()
        assert codes == [0, 0, 0] or (set(codes) in ({0, 1}, {0, 2}) and file.name in output and "delete it" in output)
        assert cells == right or (f"{file.parent.name} (results.jsonl" in output and "Delete their folders" in output)


def test_a_cut_model_is_named(data, tmp_path):
    assert train(data, tmp_path) == 0
    for content in cuts(tmp_path / "model_best.pkl", 2, 12):
        (tmp_path / "model_best.pkl").write_bytes(content)
        with pytest.raises(UserError, match=r"model_best.pkl is cut off.*run its train command again"):
            domainbed_ext.load_model(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("trained")
    images = sorted(make_folder(home / "data", per_class=10).glob("*/*/*"))
    rows = [{"path": file.relative_to(home), "label": file.parent.name, "domain": file.parts[-3]} for file in images]
    pd.DataFrame(rows).to_csv(home / "labels.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for name, flags in {"run": {}, "sample": {"seed": 1, "hparams_seed": 1}, "trial": {"trial_seed": 1}}.items():
            assert train("labels.csv", name, dataset="Manifest", steps=2, keep_models="best", **flags) == 0
        assert command("calibrate", model="run") == 0
        assert command("calibrate", model="run", images="data/art", output="art.json") == 0
    return home


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    """Changes into a copy of the trained runs. Their paths are relative, so they refer to the copy."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))
    return tmp_path / "copy"


def overwrite(path, byte, length):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes([byte]) * min(length, path.stat().st_size // 2))


@pytest.mark.parametrize("message", ["cut off or damaged", "not all finite"])
def test_a_damaged_model_gives_no_answers(message, here, said):
    path = here / "trial/model_best.pkl"
    if "finite" in message:
        saved = torch.load(path, weights_only=True)
        saved["model_dict"]["classifier.bias"][1] = torch.nan
        torch.save(saved, path)
    else:
        overwrite(path, 0, 65536)
    for name, images in [("predict", "data"), ("evaluate", None), ("calibrate", None), ("export", None)]:
        assert command(name, model="trial", images=images, output="out") == 2 and message in said()
    assert not (here / "out").exists()
    with pytest.raises(UserError, match=message):
        domainbed_ext.load_model("trial").predict(torch.rand(1, 3, 16, 16))


def test_the_advice_for_a_damaged_model_works(data, tmp_path, said):
    assert train(data, tmp_path) == 0
    whole = (tmp_path / "model_best.pkl").read_bytes()
    (tmp_path / "model_best.pkl").write_bytes(whole[:5000])
    assert command("evaluate", model=tmp_path) == 2 and "run its train command again" in said()
    assert train(data, tmp_path) == command("evaluate", model=tmp_path) == 0 and "already done" not in said()
