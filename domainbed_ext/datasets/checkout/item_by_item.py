"""Wraps the datasets of a checkout whose own code reads each item."""

import copy
import functools
import hashlib
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from PIL import ImageFile

from domainbed_ext import hparam
from domainbed_ext.datasets.base import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.checkout import classes, transforms
from domainbed_ext.hparam import Hparams, Space

_IMAGES_IN_A_FINGERPRINT = 64


class ItemByItem(MultipleDomainDataset):
    """Has the domains of the checkout's class as they are."""

    THEIR_CLASS: type

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        ImageFile.LOAD_TRUNCATED_IMAGES = True  # as in DomainBed
        built = classes.build(self.THEIR_CLASS, root, test_envs, hparams)
        self.datasets = list(built.datasets)
        self.input_shape, self.num_classes = tuple(built.input_shape), int(built.num_classes)


class Wilds(ItemByItem):
    """Gives a dataset of WILDS the backbone's size and normalisation, and validates it without augmentation."""

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        hparams = hparam.defaults(self.hparam_space()) | hparams
        # Some of FMoW's times have fractions of a second, on which wilds 2.0 fails with pandas 2 and later.
        with mock.patch.object(pd, "to_datetime", functools.partial(pd.to_datetime, format="ISO8601")):
            super().__init__(root, test_envs, hparams)
        self.input_shape = (3, hparams["image_size"], hparams["image_size"])
        if not hparams["augment_validation"]:
            self.plain_datasets = [_transformed(domain, hparams, augment=False) for domain in self.datasets]
        self.datasets = [_transformed(domain, hparams, augment=True) for domain in self.datasets]

    @classmethod
    def hparam_space(cls) -> Space:
        space = ImageDataset.hparam_space()
        return {name: space[name] for name in ("image_size", "pixel_mean", "pixel_std", "augment_validation")}

    @property
    def class_names(self) -> list[str]:
        return list(getattr(self.datasets[0].dataset, "category_to_idx", super().class_names))

    def fingerprint(self, root: str | None) -> str:
        """Returns a hash of all labels and of some images, which does not depend on the transform."""
        digest = hashlib.sha256()
        for domain in self.datasets:
            digest.update(np.asarray(domain.dataset.y_array[domain.indices], "<i8").tobytes())
            for position in domain.indices[:: len(domain) // _IMAGES_IN_A_FINGERPRINT + 1]:
                digest.update(np.asarray(domain.dataset.get_input(position)).tobytes())
        return digest.hexdigest()[:12]


def _transformed(domain: Any, hparams: Hparams, augment: bool) -> Any:
    domain = copy.copy(domain)
    domain.transform = transforms.for_backbone(domain.transform, hparams, augment)
    return domain
