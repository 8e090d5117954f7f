"""The batched augmentation, against torchvision's."""

import hashlib
import itertools

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from sklearn.datasets import load_sample_images
from torchvision import transforms
from torchvision.transforms import functional as TF

from domainbed_ext.datasets.images.transform import DOMAINBED, Augmentation
from domainbed_ext.datasets.loader import augment

JITTERS = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]


def by_torchvision(image, size, row, side):
    left, top, width, height = (row[augment.BOX] * np.tile(size, 2)).round().astype(int).tolist()
    image = TF.resized_crop(image, top, left, height, width, [side, side], antialias=True)
    image = TF.hflip(image) if row[augment.FLIP] else image
    for operation in row[augment.ORDER].argsort():
        image = JITTERS[operation](image, float(row[augment.FACTORS][operation]))
    return TF.rgb_to_grayscale(image, 3) if row[augment.GRAYSCALE] else image


@pytest.mark.parametrize(("cached", "side"), [(32, 32), (60, 24), (20, 40), (100, 96), (250, 96), (60, 100)])
def test_the_batch_matches_torchvision_for_the_same_draws_in_all_24_orders(cached, side):
    random = np.random.default_rng(0)
    pixels = torch.from_numpy(random.integers(256, size=(48, cached, cached, 3), dtype=np.uint8))
    pixels[0], pixels[1], pixels[2] = 0, 255, pixels[2, :, :, :1].clone()  # no hue at all
    draws = augment.draw(random, np.full((48, 2), cached), DOMAINBED)
    draws[:, augment.ORDER] = 2 * list(itertools.permutations(range(4)))
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    ours = augment.Preprocessor(side, mean, std)(pixels, torch.from_numpy(draws))
    theirs = [
        by_torchvision(p.permute(2, 0, 1) / 255, (cached, cached), row, side)
        for p, row in zip(pixels, draws, strict=True)
    ]
    torch.testing.assert_close(ours, TF.normalize(torch.stack(theirs), mean, std), atol=2e-4, rtol=0)


def test_a_crop_of_a_large_oblong_photo_shows_what_torchvision_crops_from_the_original():
    photo = TF.to_pil_image(load_sample_images().images[1].copy())
    draws = augment.draw(np.random.default_rng(0), np.array([photo.size] * 6), DOMAINBED)
    cached = TF.pil_to_tensor(TF.resize(photo, [224, 224])).permute(1, 2, 0).expand(6, -1, -1, -1)
    for ours, row in zip(augment.augment(cached, torch.from_numpy(draws), 224), draws, strict=True):
        assert (ours - by_torchvision(TF.to_tensor(photo), photo.size, row, 224)).abs().mean() < 0.01


@pytest.mark.parametrize("size", [(227, 227), (1024, 747), (300, 500), (1000, 200), (16, 16)])
def test_boxes_are_distributed_as_torchvisions_in_the_originals_coordinates(size):
    torch.manual_seed(0)
    image = torch.empty(1, size[1], size[0])
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.7, 1.0), (3 / 4, 4 / 3)) for _ in range(1500)])
    draws = augment.draw(np.random.default_rng(0), np.array([size] * 5000), DOMAINBED)
    ours = (draws[:, augment.BOX] * np.tile(size, 2)).round()
    for our_column, their_column in enumerate([1, 0, 3, 2]):
        assert ks_2samp(ours[:, our_column], theirs[:, their_column], method="asymp").statistic < 0.05


def test_each_image_has_its_own_draws_in_domainbeds_ranges():
    draws = augment.draw(np.random.default_rng(0), np.full((20_000, 2), 100), DOMAINBED)
    assert draws[:, augment.FLIP].mean() == pytest.approx(0.5, abs=0.02)
    assert draws[:, augment.GRAYSCALE].mean() == pytest.approx(0.1, abs=0.01)
    assert draws[:, augment.FACTORS].min(0) == pytest.approx([0.7, 0.7, 0.7, -0.3], abs=0.001)
    assert draws[:, augment.FACTORS].max(0) == pytest.approx([1.3, 1.3, 1.3, 0.3], abs=0.001)
    orders = np.unique(draws[:, augment.ORDER], axis=0, return_counts=True)[1]
    assert len(orders) == 24 and orders.min() > 700


def test_domainbeds_preset_draws_what_stored_runs_drew():
    draws = augment.draw(np.random.default_rng(0), np.array([[227, 227], [1000, 200]] * 50), Augmentation.of({}))
    assert hashlib.sha256(draws.tobytes()).hexdigest()[:16] == "2100befb8459d79c"


def test_the_mild_preset_keeps_an_images_shape_and_all_but_its_margin():
    draws = augment.draw(
        np.random.default_rng(0), np.array([[1000, 200]] * 500), Augmentation.of({"aug_preset": "mild"})
    )
    _, _, widths, heights = draws[:, augment.BOX].T
    assert widths == pytest.approx(heights, abs=0.005) and 0.94 < widths.min() < 0.96


@pytest.mark.parametrize(
    ("setting", "columns"),
    [
        ({"aug_crop_area": 0.5}, range(4)),
        ({"aug_stretch": False}, range(4)),
        ({"aug_flip": False}, [augment.FLIP]),
        ({"aug_brightness": 0}, [5]),
        ({"aug_contrast": 0}, [6]),
        ({"aug_saturation": 0}, [7]),
        ({"aug_hue": 0}, [8]),
        ({"aug_grayscale": 0}, [augment.GRAYSCALE]),
    ],
)
def test_each_setting_changes_its_own_part_alone(setting, columns):
    usual, changed = (
        augment.draw(np.random.default_rng(0), np.full((100, 2), 50), Augmentation.of(hparams))
        for hparams in ({}, setting)
    )
    assert np.flatnonzero((usual != changed).any(0)).tolist() == list(columns)
