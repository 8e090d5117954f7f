"""Sizes past their limits, and every kind of stored file cut off."""

import random
import shutil
import subprocess
import sys

import pytest
import torch

import domainbed_ext
from domainbed_ext import files, limits
from domainbed_ext.cache_dir import cache_dir
from domainbed_ext.errors import UserError
from domainbed_ext.inference import predicting
from domainbed_ext.sweeping import claims
from tests.helpers import (
    ROOT,
    TINY,
    assert_same_weights,
    command,
    fill_the_disk_at_write,
    launch,
    main_tables,
    make_folder,
    run_folders,
    spawn,
    sweep_flags,
    train,
    train_flags,
    untimed,
    weights,
    words,
)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ({"n_hparams": 10**8}, limits.DRAWS),
        ({"n_trials": 10**9}, limits.TRIALS),
        ({"n_trials": 1000, "n_hparams": 1000}, limits.JOBS),
        ({"steps": 10**20}, limits.STEPS),
        ({"steps": 10**7, "checkpoint_freq": 1}, limits.CHECKPOINTS),
        ({"algorithms": "CMCL", "hparams": {"n_b": 10**9}}, limits.STAGE_STEPS),
        ({"algorithms": "CMCL", "hparams": {"n_outer": 10**9}, "steps": None}, limits.STEPS),
        ({"hparams": {"batch_size": 100_000}}, limits.BATCH_SIZE),
        ({"hparams": {"batch_size": 10**400}}, limits.BATCH_SIZE),
        ({"hparams": {"image_size": 10**5}}, limits.IMAGE_SIDE),
        ({"command_launcher": "local", "parallel_jobs": 10**9}, limits.PARALLEL_JOBS),
    ],
)
def test_a_size_past_its_limit_is_refused_with_the_limit(flags, limit, data, tmp_path, said):
    assert launch(data, tmp_path / "sweep", **flags) == 2
    assert f"{limit:,}" in said() and not (tmp_path / "sweep").exists()
    assert f"{limit:,}" in (ROOT / "docs/limits.md").read_text()


CAPPED = """
import resource, sys, psutil
from domainbed_ext.scripts import train
from domainbed_ext.training import session
import torch._dynamo
cap = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
sys.exit(train.main())
"""


def test_a_batch_that_memory_cannot_hold_gets_advice(data, tmp_path, said):
    assert train(data, tmp_path / "huge", hparams={"batch_size": 60_000, "image_size": 2048}) == 2
    assert 'lower "batch_size" or "image_size"' in said()
    flags = train_flags(data, tmp_path / "capped", hparams={"image_size": 512, "batch_size": 8})
    done = subprocess.run([sys.executable, "-c", CAPPED, *words(flags)], capture_output=True, text=True)
    assert done.returncode == 2 and "too little memory" in done.stderr and "Traceback" not in done.stderr


def no_memory(*_, **__):
    raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 67108864 bytes")


def test_memory_that_ends_while_the_network_is_built_is_not_blamed_on_the_images(data, tmp_path, monkeypatch, said):
    monkeypatch.setattr(torch.nn.functional, "conv2d", no_memory)
    assert train(data, tmp_path) == 2
    assert 'lower "batch_size" or "image_size"' in said()


def test_memory_that_ends_while_a_file_is_read_is_not_blamed_on_the_file(data, tmp_path, monkeypatch, said):
    assert train(data, tmp_path / "run") == 0
    monkeypatch.setattr(torch.serialization, "_load", no_memory)
    assert command("evaluate", model=tmp_path / "run") == 1
    assert train(data, tmp_path / "next", hparams={"weights": str(tmp_path / "run/model.pkl")}) == 2
    output = said()
    assert output.count("too little memory") == 2 and "cut off" not in output


def test_predict_keeps_no_more_than_a_batch(data, tmp_path, monkeypatch):
    assert train(data, tmp_path) == 0
    monkeypatch.setattr(predicting.optimize, "evaluation_batch_size", lambda *_: 4)
    real, written = predicting.combine, []

    def watched(models, scores):
        written.append(len(scores[0]))
        return real(models, scores)

    batches_read, real_line = [], predicting.csv_line
    monkeypatch.setattr(predicting, "combine", watched)
    monkeypatch.setattr(predicting, "csv_line", lambda cells: batches_read.append(len(written)) or real_line(cells))
    assert command("predict", model=tmp_path, images=data, output=tmp_path / "out.csv") == 0
    assert batches_read[1:] == [1 + row // 4 for row in range(45)]
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 46


def cuts(path, seed, count=4):
    """Empty, at the end of a line, and at random bytes."""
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
    right, file = main_tables(tmp_path / "whole")[0].rows[0].cells, min((tmp_path / "whole").glob(pattern))
    for number, content in enumerate(cuts(file, 1)):
        sweep = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        (sweep / file.relative_to(tmp_path / "whole")).write_bytes(content)
        said()
        codes = [command("collect_results", input_dir=sweep), command("sweep", "status", output_dir=sweep)]
        cells = main_tables(sweep)[0].rows[0].cells
        assert all(cell in (None, usual) for cell, usual in zip(cells, right, strict=True))
        codes.append(launch(data, sweep, **flags))
        output = said()
        assert codes == [0, 0, 0] or (set(codes) == {0, 2} and file.name in output and "delete it" in output)
        assert cells == right or (f"{file.parent.name} (results.jsonl" in output and "Delete their folders" in output)


def test_two_writers_of_one_file_leave_the_later_ones_whole(tmp_path):
    with files.atomic_file(tmp_path / "shared") as slower:
        slower.write(b"slow")
        files.write_text(tmp_path / "shared", "the quicker one")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("shared", "slow")]


def test_a_cut_model_is_named(data, tmp_path):
    assert train(data, tmp_path) == 0
    for content in cuts(tmp_path / "model_best.pkl", 2, 12):
        (tmp_path / "model_best.pkl").write_bytes(content)
        with pytest.raises(UserError, match=r"model_best.pkl is cut off.*run its train command again"):
            domainbed_ext.load_model(tmp_path)


@pytest.mark.parametrize("pattern", ["images_v2/*/*.json", "images_v2/*/*.u8", "digests_v2/*"])
def test_a_cut_in_the_cache_is_mended(pattern, tmp_path, monkeypatch):
    monkeypatch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path / "cache"))
    root = make_folder(tmp_path / "data")
    assert train(root, tmp_path / "whole", steps=2) == 0
    file = min(cache_dir().glob(pattern))
    for number, content in enumerate(cuts(file, 3, 2)):
        file.write_bytes(content)
        assert train(root, tmp_path / str(number), steps=2) == 0
        assert untimed(tmp_path / str(number)) == untimed(tmp_path / "whole")


def test_a_sweep_goes_on_when_nobody_reads_its_output(data, tmp_path):
    process = spawn("sweep", "launch", **sweep_flags(data, tmp_path, command_launcher="local", hparams=TINY))
    process.stdout.readline()
    process.stdout.close()
    assert process.wait() == 0 and len(list(tmp_path.glob("*/done"))) == 3
