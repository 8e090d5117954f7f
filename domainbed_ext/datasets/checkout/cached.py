"""Indexes the files of a checkout's dataset of image folders, so that training reads them through the cache."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

from domainbed_ext import hparam
from domainbed_ext.datasets import folders
from domainbed_ext.datasets.benchmarks.base import Benchmark
from domainbed_ext.datasets.checkout import classes, transforms
from domainbed_ext.datasets.checkout.transforms import Untranslatable
from domainbed_ext.datasets.images.transform import Augmentation
from domainbed_ext.datasets.index import Entry, Index, Part, make_domain
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams, Space


class CachedFolders(Benchmark):
    """Has the files that the checkout's class lists, in its order."""

    THEIR_CLASS: type

    @classmethod
    def domain_names(cls, root: str | None) -> list[str]:
        return cls.environments(root)

    @classmethod
    def count_notes(cls, counts: list[int]) -> list[str]:
        return []

    @classmethod
    def hparam_space(cls) -> Space:
        is_spawrious = classes.descends_from(cls.THEIR_CLASS, classes.SPAWRIOUS)
        no_crop = {"aug_crop_area": 1.0, "aug_stretch": False} if is_spawrious else {}
        space = super().hparam_space()
        return space | hparam.with_defaults(space, **no_crop)

    @classmethod
    def implied_hparams(cls, root: str | None) -> Hparams:
        """Returns the settings in which a fork's transform differs from DomainBed's."""
        defaults = hparam.defaults(cls.hparam_space())
        defaults |= {f"aug_{part}": value for part, value in Augmentation.of(defaults)._asdict().items()}
        # A sweep may be planned without the data. Indexing raises the same errors.
        with suppress(UserError, Untranslatable):
            return {name: value for name, value in _settings(cls.THEIR_CLASS, root).items() if value != defaults[name]}
        return {}

    @classmethod
    def read_index(cls, root: Path, hparams: Hparams) -> Index:
        built = _build(cls.THEIR_CLASS, str(root))
        with _refusing_own_code(cls.__name__):
            _settings_of(built)
            samples = [list(_samples(domain, built)) for domain in built.datasets]
        folder = classes.data_root(cls.THEIR_CLASS, str(root))
        index = Index(sorted({class_name for domain in samples for _, class_name, _ in domain}), [])
        label_of = {class_name: label for label, class_name in enumerate(index.classes)}
        for name, domain in zip(cls.ENVIRONMENTS, samples, strict=True):
            if not domain:
                raise UserError(f"The domain {name} of {cls.__name__} has no images in {folder}.")
            files, class_names, _ = zip(*domain, strict=True)
            entries = [
                Entry("", "", "", os.path.relpath(file, folder), Part.NONE, *(marks or folders.BROKEN_LINK))
                for file, marks in zip(files, folders.marks_of_files(files), strict=True)
            ]
            index.domains.append(make_domain(name, folder, entries, np.array([label_of[each] for each in class_names])))
            # Spawrious's six datasets have one folder, and the same names for their domains.
            index.domains[-1].listed_in = cls.__name__
        return index


def _build(their_class: type, root: str | None) -> Any:
    return classes.build(their_class, root, [], {"data_augmentation": True})


@functools.cache
def _settings(their_class: type, root: str | None) -> Hparams:
    return _settings_of(_build(their_class, root))


def _settings_of(built: Any) -> Hparams:
    """Returns the settings of the training transform. SWAD's family has none here, since its loop adds DomainBed's."""
    # Spawrious never augments its first domain.
    sources = built.datasets[1:] if classes.descends_from(type(built), classes.SPAWRIOUS) else built.datasets
    distinct = {id(transform): transform for domain in sources for _, _, transform in _samples(domain, built)}
    settings = [{} if transform is None else transforms.settings_of(transform) for transform in distinct.values()]
    if any(each != settings[0] for each in settings):
        raise Untranslatable("transforms that differ by domain")
    return settings[0] if settings else {}


def _samples(domain: Any, built: Any) -> Iterator[tuple[str, str, Any]]:
    """Yields the file, the class and the transform of each of a domain's items."""
    if type(domain) is ConcatDataset:
        for part in domain.datasets:
            yield from _samples(part, built)
    elif type(domain) is Subset:
        whole = list(_samples(domain.dataset, built))
        yield from (whole[position] for position in domain.indices)
    elif type(domain) is ImageFolder and domain.target_transform is None:
        for file, label in domain.samples:
            if f"{os.sep}{domain.classes[label]}{os.sep}" not in file:
                raise Untranslatable("labels that are not its folders")
            yield file, domain.classes[label], domain.transform
    elif type(domain).__name__ == "CustomImageFolder" and hasattr(built, "class_list"):
        yield from ((file, built.class_list[domain.class_index], domain.transform) for file in domain.image_paths)
    else:
        raise Untranslatable(f"its own way to read images or labels, in {type(domain).__name__}")


@contextmanager
def _refusing_own_code(dataset: str) -> Iterator[None]:
    try:
        yield
    except Untranslatable as part:
        raise UserError(
            f"The checkout's {dataset} has {part}, which our cache cannot reproduce. Add `USES_CACHE = False` to that "
            "class, and its own code reads its images."
        ) from None
