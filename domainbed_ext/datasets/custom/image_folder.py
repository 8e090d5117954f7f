"""The dataset of a user's own images that are sorted into folders."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.base import ImageDataset, data_folder, own_data_space
from domainbed_ext.datasets.benchmarks import split_lists
from domainbed_ext.datasets.images import other_types
from domainbed_ext.datasets.index import Domain, Index, Part, name_key
from domainbed_ext.datasets.names import LIST_ENDINGS
from domainbed_ext.datasets.sheets import file_types
from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams, Space
from domainbed_ext.utils.text import visible

_LAYOUT = "<domain>/<class>/<image> or <domain>/{train,val}/<class>/<image>"


class ImageFolder(ImageDataset):
    """Reads the domains in `--data_dir` itself. They are numbered in the order of their names."""

    # The value of `split_dir`. That folder is no domain, even if it stands beside them.
    SPLIT_DIR: str | None = None
    stratifies_groups = True

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        super().__init__(root, test_envs, hparams)
        self.ENVIRONMENTS = [visible(domain.name) for domain in self.index.domains]
        if self.index.count(Part.VAL) or self.index.count(Part.TEST):
            self.OFFICIAL_FALLBACK_HOLDOUT = 0.2

    def stand_in_pool(self, domain: Domain) -> np.ndarray:
        return np.flatnonzero(np.isin(domain.parts, (Part.TRAIN, Part.NONE)))

    @classmethod
    def hparam_space(cls) -> Space:
        return super().hparam_space() | own_data_space()

    @classmethod
    def reads_lists(cls, hparams: Hparams) -> bool:
        return hparams["split"] == "official"

    @classmethod
    def configured(cls, hparams: Hparams) -> type["ImageFolder"]:
        split_dir = hparams.get("split_dir")
        return type(cls.__name__, (cls,), {"SPLIT_DIR": str(split_dir)}) if split_dir else cls

    @classmethod
    def implied_hparams(cls, root: str | None) -> Hparams:
        return {"split": "official"} if cls.SPLIT_DIR or _has_held_out_folder(root) else {}

    @classmethod
    def environments(cls, root: str | None) -> list[str]:
        return [visible(folder.name) for folder in _domain_folders(root, cls.SPLIT_DIR)]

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
        split_dir = hparams.get("split_dir")
        index = folders.index_folders([(folder.name, folder) for folder in _domain_folders(root, split_dir)])
        if len({*index.classes, *(hparams.get("class_order") or ())}) < 2:
            other_types.refuse(index.unread)
            raise UserError(f"{root} has one class, {index.classes[0]!r}. ImageFolder reads {_LAYOUT}.")
        stray_images = _stray_images(data_folder(root, "ImageFolder"))
        if stray_images:
            index.notes.append(f"Ignored images in no domain folder: {examples(stray_images)}.")
        if split_dir and cls.reads_lists(hparams):
            _assign_listed_parts(index, Path(split_dir).expanduser(), hparams["allow_missing_files"])
        return index


def _has_held_out_folder(root: str | None) -> bool:
    """Says whether a domain has a folder of validation or test images. A sweep may be planned without the data."""
    if root is None or not Path(root).expanduser().is_dir():
        return False
    return any(
        part in (Part.VAL, Part.TEST) and folders.holds_images(domain / name)
        for domain in folders.subfolders(Path(root).expanduser())
        for name, part in folders.split_folders(domain).items()
    )


def _assign_listed_parts(index: Index, list_folder: Path, allow_missing_files: bool) -> None:
    """Takes the split from lists that are named as PACS's, in place of any that the folders have."""
    for domain in index.domains:
        lists = split_lists.find_lists([list_folder], domain.name, LIST_ENDINGS["PACS"], "Each domain needs both.")
        domain.parts[:] = Part.NONE
        split_lists.assign_parts(index, domain, lists)
    split_lists.check_absent_files(index, allow_missing_files)


def _stray_images(folder: Path) -> list[str]:
    names = sorted(file.name for file in folder.iterdir())
    return [name for name in names if folders.is_image(name) and not folders.is_clutter(name)]


def _domain_folders(root: str | None, split_dir: str | None) -> list[Path]:
    home = data_folder(root, "ImageFolder")
    domains = folders.subfolders(home)
    if not (domains and folders.holds_images(domains[0])) and file_types.is_sheet(home):
        raise UserError(f"{root} holds Parquet files, and no images. Read it with --dataset Manifest.")
    if split_dir:
        list_folder = Path(split_dir).expanduser().resolve()
        domains = [folder for folder in domains if folder.resolve() != list_folder or folders.holds_images(folder)]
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
