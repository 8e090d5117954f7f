"""Translates between a checkout's torchvision transforms and our settings."""

import copy
from typing import Any

from torchvision import transforms

from domainbed_ext.datasets.images.transform import CROP_RATIO, Augmentation
from domainbed_ext.hparam import Hparams

_NO_AUGMENTATION = Augmentation(1.0, False, False, 0.0, 0.0, 0.0, 0.0, 0.0)


class Untranslatable(Exception):
    """The cache cannot give what the checkout's own code would. The message names the part at fault."""


def settings_of(transform: Any) -> Hparams:
    """Returns the hyperparameters under which our training transform does what this one does."""
    parts: dict[str, Any] = {}
    settings: Hparams = {"pixel_mean": [0.0] * 3, "pixel_std": [1.0] * 3}
    for step in getattr(transform, "transforms", [transform]):
        kind = type(step)
        if kind is transforms.Resize and _is_square(step):
            settings["image_size"] = step.size[0]
        elif kind is transforms.RandomResizedCrop and _is_square(step) and _has_our_boxes(step):
            settings["image_size"] = step.size[0]
            parts |= {"crop_area": step.scale[0], "stretch": True}
        elif kind is transforms.RandomHorizontalFlip and step.p == 0.5:
            parts["flip"] = True
        elif kind is transforms.ColorJitter:
            for part in ("brightness", "contrast", "saturation", "hue"):
                low, high = getattr(step, part) or (0, 0)
                parts[part] = round((high - low) / 2, 6)
        elif kind is transforms.RandomGrayscale:
            parts["grayscale"] = step.p
        elif kind is transforms.Normalize and len(step.mean) == len(step.std) == 3:
            settings |= {"pixel_mean": list(step.mean), "pixel_std": list(step.std)}
        elif kind is not transforms.ToTensor:
            raise Untranslatable(f"the transform {step!r}")
    return settings | {f"aug_{part}": value for part, value in _NO_AUGMENTATION._replace(**parts)._asdict().items()}


def _is_square(step: Any) -> bool:
    is_bilinear = step.interpolation is transforms.InterpolationMode.BILINEAR
    return is_bilinear and not isinstance(step.size, int) and tuple(step.size) == (step.size[0],) * 2


def _has_our_boxes(crop: Any) -> bool:
    return crop.scale[1] == 1 and tuple(crop.ratio) == CROP_RATIO


def for_backbone(transform: Any, hparams: Hparams, augment: bool) -> Any:
    """Returns a copy of a transform with the run's size and normalisation. Its random steps stay only to augment."""
    steps = []
    for step in map(copy.copy, transform.transforms):
        if isinstance(step, transforms.Resize | transforms.RandomResizedCrop):
            step.size = (hparams["image_size"],) * 2
        elif isinstance(step, transforms.Normalize):
            step.mean, step.std = hparams["pixel_mean"], hparams["pixel_std"]
        if augment or isinstance(step, transforms.Resize | transforms.ToTensor | transforms.Normalize):
            steps.append(step)
    return transforms.Compose(steps)
