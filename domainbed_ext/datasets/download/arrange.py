"""Unpacked files to a dataset's final layout."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from domainbed_ext.datasets import Benchmark, TerraIncognita, folders, names
from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.utils.log import warn

TERRA_CLASSES = ("bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel")
_SEARCH_DEPTH = 8


def arrange(dataset: type[Benchmark], unpacked: Path, home: Path, chosen: str | None = None) -> None:
    """Moves the domains and split lists in `unpacked` into `home`. `chosen` is the folder of one of several copies."""
    home.mkdir(parents=True, exist_ok=True)
    if dataset is TerraIncognita and (annotations := sorted(unpacked.rglob("[!.]*annotations.json"))):
        _select_camera_traps(annotations, unpacked, home)
        return
    if not unpacked.is_dir():
        return
    top = unpacked / (chosen or "").replace("\\", "/").strip("/")
    if not (top.is_dir() and top.resolve().is_relative_to(unpacked.resolve())):
        raise UserError(f"The archive has no folder {chosen}.")
    found = defaultdict(list)
    for name, folder in _domain_folders(dataset, top, _SEARCH_DEPTH):
        if not folders.subfolders_named(home, next(spellings for spellings in dataset.DOMAINS if spellings[0] == name)):
            found[name].append(folder)
    if repeated := next((places for places in found.values() if len(places) > 1), None):
        copies = [str(place.parent.relative_to(unpacked)) for place in repeated]
        raise UserError(
            f"The archive holds {len(copies)} copies of {dataset.__name__}, which may differ: {' and '.join(copies)}. "
            f"Choose one with --archive FILE --archive_folder FOLDER."
        )
    for name, (folder,) in found.items():
        folder.rename(home / name)
    _move_lists(dataset, unpacked, home)
    _name_the_rest(unpacked)


def _domain_folders(dataset: type[Benchmark], folder: Path, depth: int) -> Iterator[tuple[str, Path]]:
    by_key = {name_key(spelling): spellings[0] for spellings in dataset.DOMAINS for spelling in spellings}
    for sub in folders.subfolders(folder) if depth else []:
        name = by_key.get(name_key(sub.name))
        # An archive of one domain may wrap it in a folder of the same name.
        if name and not folders.subfolders_named(sub, [sub.name]):
            if any(folders.is_image(file.name) for _, file in folders.files_below(sub)):
                yield name, sub
        else:
            yield from _domain_folders(dataset, sub, depth - 1)


def _move_lists(dataset: type[Benchmark], unpacked: Path, home: Path) -> None:
    """The first folder that has all of them. miniDomainNet's count too for DomainNet, whose folder it shares."""
    name = "miniDomainNet" if dataset.__name__ == "DomainNet" else dataset.__name__
    if name not in names.LIST_FOLDERS or (home / names.LIST_FOLDERS[name][0]).exists():
        return
    known = [name_key(folder) for folder in names.LIST_FOLDERS[name]]
    places = sorted({file.parent for file in unpacked.rglob("[!.]*.[tT][xX][tT]") if "__MACOSX" not in file.parts})
    for place in sorted(places, key=lambda place: [name_key(place.name) != key for key in known]):
        present = {name_key(file.name) for file in place.iterdir()}
        whole = any(
            all(name_key(spellings[0] + ending) in present for spellings in names.DOMAINS[name] for ending in endings)
            for endings in names.LIST_ENDINGS[name]
        )
        if whole and (name == "PACS" or name_key(place.name) in known):
            (home / names.LIST_FOLDERS[name][0]).mkdir()
            for file in list(place.glob("[!.]*.[tT][xX][tT]")):
                file.rename(home / names.LIST_FOLDERS[name][0] / file.name)
            return


def _name_the_rest(unpacked: Path) -> None:
    rest = [path.relative_to(unpacked) for path in unpacked.rglob("*") if path.is_file()]
    rest = [path for path in rest if not any(step.startswith((".", "__MACOSX")) for step in path.parts)]
    if rest:
        places = sorted({str(Path(*path.parts[:2])) for path in rest})
        warn(f"Not installed, of what the archive holds: {counted(len(rest), 'file')}, as {examples(places, 8)}.")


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
