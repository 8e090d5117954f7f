"""Unpacked files to a dataset's final layout."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from domainbed_ext.datasets import Benchmark, TerraIncognita, folders
from domainbed_ext.errors import UserError

TERRA_CLASSES = ("bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel")
_LIST_FOLDERS = ["splits", "splits_mini"]
_SEARCH_DEPTH = 4


def arrange(dataset: type[Benchmark], unpacked: Path, home: Path) -> None:
    """Moves the domains and split lists that are anywhere near the top of `unpacked` into `home`."""
    home.mkdir(parents=True, exist_ok=True)
    if dataset is TerraIncognita and (annotations := sorted(unpacked.rglob("[!.]*annotations.json"))):
        _select_camera_traps(annotations, unpacked, home)
        return
    wanted = [*dataset.DOMAINS, *([name] for name in _LIST_FOLDERS)]
    for folder in _breadth_first(unpacked):
        for spellings in wanted:
            for found in folders.named(folder, spellings)[:1]:
                if not (home / spellings[0]).exists():
                    found.rename(home / spellings[0])


def _breadth_first(top: Path) -> Iterator[Path]:
    """Lists each folder only after the caller has taken what it wants from it."""
    level = [top] if top.is_dir() else []
    for _ in range(_SEARCH_DEPTH):
        yield from level
        level = [sub for folder in level for sub in folders.subfolders(folder)]


def _select_camera_traps(annotations: list[Path], unpacked: Path, home: Path) -> None:
    """DomainBed's selection: four locations and ten classes. An image with two animals is in both classes."""
    pictures = {path.name: path for path in unpacked.rglob("*.jpg")}
    locations = {spellings[0] for spellings in TerraIncognita.DOMAINS}
    for path in annotations:
        content = json.loads(path.read_bytes())
        class_of = {category["id"]: category["name"] for category in content["categories"]}
        images = {image["id"]: image for image in content["images"]}
        for annotation in content["annotations"]:
            image, class_name = images[annotation["image_id"]], class_of[annotation["category_id"]]
            location, name = f"location_{image['location']}", Path(image["file_name"]).name
            if location in locations and class_name in TERRA_CLASSES:
                if name not in pictures:
                    raise UserError(f"{path.name} names {name}, which is not there. Both archives are needed.")
                (home / location / class_name).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(pictures[name], home / location / class_name / name)
