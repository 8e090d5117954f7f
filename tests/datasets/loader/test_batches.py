"""A run's training and evaluation batches."""

import numpy as np
import pytest
import torch
from PIL import Image

from domainbed_ext import hparam
from domainbed_ext.datasets.loader import image_cache
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training.start import run_dataset
from domainbed_ext.training.start.config import RunConfig
from tests.support.helpers import TINY, index_of, make_folder, records, train, write_picture


def open_cache(root):
    return image_cache.open_domains("ImageFolder", index_of("ImageFolder", root).domains, 16)


def run_data(root, **overrides):
    args = TrainArgs(str(root), "ImageFolder", hparams=hparam.format_overrides(TINY | overrides))
    hparams = RunConfig.checked(args).hparams
    dataset, splits = run_dataset.load_dataset(args, hparams)
    return dataset, RunData(dataset, splits, hparams, torch.device("cpu"))


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_bad_file_stops_the_run_unless_skipped_and_a_truncated_one_is_named(tmp_path, said):
    root = make_folder(tmp_path / "data")
    cut_in_half(write_picture(root / "art" / "cat" / "cut.jpg", size=(200, 200)))
    intact = run_data(root)[1].splits[1]
    (root / "photo" / "dog" / "3.png").write_text("not a picture")
    assert train(root, tmp_path / "run") == 2
    output = said()
    assert "photo/dog/3.png (not an image)" in output and "truncated" in output and "cut.jpg" in output
    assert not (tmp_path / "run" / "results.jsonl").exists()

    assert train(root, tmp_path / "run", hparams={"skip_bad_files": True}) == 0
    assert records(tmp_path / "run")[0]["run"]["counts"] == [16, 14, 15]
    skipping = run_data(root, skip_bad_files=True)[1].splits[1]
    assert skipping.inner.tolist() == [position for position in intact.inner if position != 8]


@pytest.mark.parametrize("extra", [{}, {"cache_size": 20, "class_balanced": True}])
def test_streamed_resident_and_resumed_batches_are_the_same(data, extra):
    resident, streamed = (
        run_data(data, data_placement=place, data_augmentation=True, **extra)[1] for place in ("device", "stream")
    )
    expected = list(resident.training_batches([1, 2], 7, range(8)))
    torch.testing.assert_close(list(streamed.training_batches([1, 2], 7, range(8))), expected, rtol=0, atol=0)
    torch.testing.assert_close(list(streamed.training_batches([1, 2], 7, range(5, 8))), expected[5:], rtol=0, atol=0)
    assert expected[0].inputs.shape[1] == extra.get("cache_size", 16)
    assert len({tuple(row.tolist()) for batch in expected for row in batch.draws}) == 8 * 8


def test_training_draws_all_of_the_training_split_and_nothing_else(data):
    run = run_data(data)[1]
    drawn = {row.numpy().tobytes() for batch in run.training_batches([1], 0, range(60)) for row in batch.inputs}
    assert drawn == {row.tobytes() for row in open_cache(data)[1].read(run.splits[1].inner)}


def test_evaluation_batches_are_domainbeds_evaluation_transform(data):
    dataset, run = run_data(data, data_augmentation=True)
    ((x, y),) = run.evaluation_batches(0, np.arange(15), 64)
    torch.testing.assert_close(x, torch.stack([dataset[0][position][0] for position in range(15)]))
    assert y.tolist() == [dataset[0][position][1] for position in range(15)]
    assert not torch.allclose(next(run.evaluation_batches(0, np.arange(15), 64, augment_seed=(0, 0)))[0], x)


def test_imbalanced_sources_are_sampled_evenly_by_default_whatever_the_target_holds(tmp_path):
    def share_of_dogs(**overrides):
        (batch,) = run_data(tmp_path, batch_size=2000, **overrides)[1].training_batches([1, 2], 0, range(1))
        return pytest.approx(batch.labels.float().mean().item(), abs=0.06)

    make_folder(make_folder(tmp_path, classes=["cat", "dog"], per_class=10), classes=["cat"], per_class=30)
    make_folder(tmp_path, domains=["art"], classes=["cat"], per_class=90)
    assert share_of_dogs() == 0.25 and share_of_dogs(class_balanced=True) == 0.5
    make_folder(tmp_path, classes=["cat"], per_class=90)
    assert share_of_dogs() == 0.5 and share_of_dogs(class_balanced=False) == 0.1


@pytest.mark.parametrize("preset", [{}, {"aug_preset": "domainbed"}])
def test_own_data_keeps_its_direction_and_colour_by_default_in_both_loaders(preset, tmp_path):
    pixels = np.zeros((20, 20, 3), np.uint8)
    pixels[:, :10, 0] = 200
    for path in make_folder(tmp_path).rglob("*.png"):
        Image.fromarray(pixels + np.asarray(Image.open(path)) // 8).save(path)
    dataset, run = run_data(tmp_path, data_augmentation=True, batch_size=60, **preset)
    (batch,) = run.training_batches([1], 0, range(1))
    torch.manual_seed(0)
    for images in (run.prepare(batch.inputs, batch.draws), torch.stack([dataset[1][0][0] for _ in range(60)])):
        left, right = images[..., :4].mean((2, 3)), images[..., -4:].mean((2, 3))
        is_kept = ((left - right)[:, 0] > 2) & ((left - right)[:, 1:].abs() < 1).all(1)
        assert is_kept.all() == (not preset) and len(images.flatten(1).unique(dim=0)) == 60
