"""The dataset of a user's own images that are sorted into folders."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.base import ImageDataset, data_folder
from domainbed_ext.datasets.index import Domain, Index, Part, name_key
from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.utils.text import visible

_LAYOUT = "<domain>/<class>/<image> or <domain>/{train,val}/<class>/<image>"


class ImageFolder(ImageDataset):
    """Reads the domains in `--data_dir` itself. They are numbered in the order of their names."""

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        super().__init__(root, test_envs, hparams)
        self.ENVIRONMENTS = [visible(domain.name) for domain in self.index.domains]
        if _has_split(self.index):
            self.OFFICIAL_FALLBACK_HOLDOUT = 0.2

    def stand_in_pool(self, domain: Domain) -> np.ndarray:
        return np.flatnonzero(np.isin(domain.parts, (Part.TRAIN, Part.NONE)))

    @classmethod
    def environments(cls, root: str | None) -> list[str]:
        return [visible(folder.name) for folder in _domain_folders(root)]

    @classmethod
    def title(cls, root: str | None) -> str:
        return f"ImageFolder ({visible(Path(root or '').expanduser().resolve().name)})"

    @classmethod
    def check_output_dir(cls, root: str | None, output_dir: Path) -> None:
        if output_dir.resolve().is_relative_to(data_folder(root, "ImageFolder").resolve()):
            raise UserError(
                f"--output_dir {output_dir} is inside --data_dir {root}, where it would be read as a domain or a "
                "class. Choose one outside it."
            )

    @classmethod
    def build_index(cls, root: str | None, hparams: Hparams) -> Index:
        index = folders.index_folders([(folder.name, folder) for folder in _domain_folders(root)])
        if len({*index.classes, *(hparams.get("class_order") or ())}) < 2:
            raise UserError(f"{root} has one class, {index.classes[0]!r}. ImageFolder reads {_LAYOUT}.")
        stray_images = _stray_images(data_folder(root, "ImageFolder"))
        if stray_images:
            index.notes.append(f"Ignored images in no domain folder: {examples(stray_images)}.")
        if hparams.get("split") == "official":
            test_count = index.count(Part.TEST)
            if test_count:
                index.notes.append(
                    f"The {test_count:,} images of test folders are used only where their domain is the target."
                )
        elif _has_split(index):
            index.split_passed_over = True
            index.notes.append(
                "The folders' own split into train and the rest is ignored: their images are pooled and split anew. "
                "If train holds several copies of a photo, as after augmentation, validation then flatters the "
                "model. --split official keeps the folders' split."
            )
        return index


def _has_split(index: Index) -> bool:
    return index.count(Part.TRAIN) > 0 and index.count(Part.VAL) + index.count(Part.TEST) > 0


def _stray_images(folder: Path) -> list[str]:
    names = sorted(file.name for file in folder.iterdir())
    return [name for name in names if folders.is_image(name) and not folders.is_clutter(name)]


def _domain_folders(root: str | None) -> list[Path]:
    domains = folders.subfolders(data_folder(root, "ImageFolder"))
    names = [folder.name for folder in domains]
    if len(domains) < 2:
        raise UserError(
            f"ImageFolder needs two domains or more, as {_LAYOUT}. {root} has {names or 'no folders'}. "
            "For one site, list its images in a CSV file, with --dataset Manifest."
        )
    if all(name_key(name) in folders.SPLIT_FOLDERS for name in names):
        raise UserError(
            f"The folders in {root} ({examples(names)}) are splits, not domains. ImageFolder reads {_LAYOUT}."
        )
    return domains
