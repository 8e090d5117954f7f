"""The base classes of datasets: DomainBed's contract, and its form for image files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_ext import hparam
from domainbed_ext.datasets import balance
from domainbed_ext.datasets.images import reading, transform
from domainbed_ext.datasets.index import Domain, Index
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparam, Hparams, Needs, Space
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn_once

AUGMENTS = Needs('"data_augmentation"', lambda hparams: hparams["data_augmentation"])


class MultipleDomainDataset:
    """Holds a torch dataset of (x, y) for each domain. A subclass sets the three attributes.

    Args:
        root: The value of `--data_dir`.
        test_envs: The numbers of the held-out domains, which get no augmentation.
        hparams: The run's hyperparameters.

    Attributes:
        datasets: One torch dataset for each of `ENVIRONMENTS`.
        input_shape: The shape of one x.
        num_classes: The number of classes. The labels y count from 0.
    """

    N_STEPS = 5001
    CHECKPOINT_FREQ = 100
    N_WORKERS = 8  # read by DomainBed's own train
    ENVIRONMENTS: list[str] = []
    INPUT_SHAPE: tuple[int, ...] = (3, 224, 224)

    datasets: list[Any]
    input_shape: tuple[int, ...]
    num_classes: int
    # The same domains without augmentation, for scoring. Without them, `datasets` are scored as they are.
    plain_datasets: Sequence[Any] = ()

    def __init__(self, root: str | None = None, test_envs: Sequence[int] = (), hparams: Hparams | None = None) -> None:
        pass

    def __getitem__(self, index: int) -> Any:
        return self.datasets[index]

    def __len__(self) -> int:
        return len(self.datasets)

    @classmethod
    def hparam_space(cls) -> Space:
        """Returns the hyperparameters that the dataset reads."""
        return {}

    @classmethod
    def configured(cls, hparams: Hparams) -> type["MultipleDomainDataset"]:
        """Returns the class to ask about the domains. It is another one only if finding them takes a setting."""
        return cls

    @classmethod
    def implied_hparams(cls, root: str | None) -> Hparams:
        """Returns the defaults that follow from the data itself."""
        return {}

    @classmethod
    def environments(cls, root: str | None) -> list[str]:
        """Returns the domains' names as tables show them."""
        return list(cls.ENVIRONMENTS)

    @classmethod
    def why_one_domain(cls, root: str | None) -> str:
        """Returns advice for data with one domain, in case the user meant it to have several."""
        return ""

    @classmethod
    def title(cls, root: str | None) -> str:
        """Returns the name that tables give the data."""
        return cls.__name__

    def fingerprint(self, root: str | None) -> str | None:
        """Returns text that changes when the data does. If it is None, a sample of the items is hashed instead."""
        return None

    @classmethod
    def check_output_dir(cls, root: str | None, output_dir: Path) -> None:
        """Raises if writing a command's output there would change the data."""

    @property
    def class_names(self) -> list[str]:
        return [str(label) for label in range(self.num_classes)]


class ImageDataset(MultipleDomainDataset):
    """A dataset of image files. A subclass writes `build_index`, and training reads the files through the cache."""

    CHECKPOINT_FREQ = 300
    # The number of images in each domain, if the literature gives it.
    PUBLISHED_COUNTS: list[int] = []
    # Where to get the official split.
    OFFICIAL_SPLIT_ADVICE = "It needs <domain>/{train,val}/<class>/ folders."
    # The validation share of a seeded split that stands in for a missing official one. With 0, none does.
    OFFICIAL_FALLBACK_HOLDOUT = 0.0
    # Whether the official protocol tests a target on its validation images alone.
    OFFICIAL_TEST_IS_VAL = False
    # Follows "all of the target" in a table's notes.
    OFFICIAL_TEST_REMARK = ""
    # The path endings of files that are broken in public copies. They are skipped if they cannot be read.
    KNOWN_BAD_FILES: tuple[str, ...] = ()
    # Whether a split by group moves groups, so that each class is on both sides.
    stratifies_groups = False

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        from domainbed_ext.datasets.images.torch_dataset import ImageFiles  # imports torch

        self.hparams = hparam.defaults(self.hparam_space()) | hparams
        self.index = self.build_index(root, self.hparams)
        if self.hparams.get("class_order"):
            self.index.put_first(self.hparams["class_order"])
        for note in self.index.notes:
            warn_once(note)
        self.input_shape = (3, self.hparams["image_size"], self.hparams["image_size"])
        self.num_classes = len(self.index.classes)
        augments = self.hparams.get("data_augmentation", True)
        self.datasets = [
            ImageFiles(domain, self.hparams, augment=augments and env not in test_envs)
            for env, domain in enumerate(self.index.domains)
        ]

    @classmethod
    def build_index(cls, root: str | None, hparams: Hparams) -> Index:
        """Returns the index of the images under `root`."""
        raise NotImplementedError

    @classmethod
    def hparam_space(cls) -> Space:
        return {
            "image_size": Hparam(cls.INPUT_SHAPE[-1], low=16, high=limits.IMAGE_SIDE),
            "cache_size": Hparam(None, kind=int, low=16, high=limits.IMAGE_SIDE, needs=AUGMENTS),
            **reading.SPACE,
            **transform.SPACE,
            "pixel_mean": Hparam([0.485, 0.456, 0.406]),
            "pixel_std": Hparam([0.229, 0.224, 0.225], low=1e-6),
            "augment_validation": Hparam(False, needs=AUGMENTS),
            "class_order": Hparam(None, kind=list, item=""),
            "skip_bad_files": Hparam(False),
            "allow_missing_files": Hparam(False),
            "split_dir": Hparam(None, kind=str, needs=Needs("a split that comes from lists", cls.reads_lists)),
        }

    @classmethod
    def reads_lists(cls, hparams: Hparams) -> bool:
        """Says whether the split comes from list files, so that `split_dir` has an effect. A plugin's split may."""
        return cls.__module__.partition(".")[0] != "domainbed_ext"

    def stand_in_pool(self, domain: Domain) -> np.ndarray:
        """Returns the positions of the images that a seeded split divides, where the official one is missing."""
        return np.arange(len(domain))

    def is_known_bad(self, described_file: str) -> bool:
        """Says whether a text that holds a file's path refers to one of `KNOWN_BAD_FILES`."""
        return any(f"/{ending}" in described_file for ending in self.KNOWN_BAD_FILES)

    @property
    def class_names(self) -> list[str]:
        return self.index.classes


def digits_space() -> Space:
    """Returns the defaults for digits, which are not augmented, and are scaled to [-1, 1]."""
    return {
        "data_augmentation": Hparam(False),
        "pixel_mean": Hparam([0.5, 0.5, 0.5]),
        "pixel_std": Hparam([0.5, 0.5, 0.5], low=1e-6),
    }


def own_data_space() -> Space:
    """Returns the settings in which a user's own data differs from the benchmarks, which stay as published."""
    return {"find_copies": Hparam(True)} | transform.OWN_DATA_SPACE | balance.OWN_DATA_SPACE


def data_folder(root: str | None, dataset: str) -> Path:
    """Returns `--data_dir` as a path, and raises if it is no folder."""
    if root is None:
        raise UserError(f"{dataset} needs --data_dir.")
    folder = Path(root).expanduser()
    if folder.is_file():
        raise UserError(f"--data_dir {folder} is not a folder. A label sheet needs the dataset Manifest.")
    if not folder.is_dir():
        raise UserError(f"--data_dir {folder} is not a folder.")
    return folder
