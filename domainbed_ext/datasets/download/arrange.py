"""Moves unpacked files into a dataset's final layout."""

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
_TEXT_FILES = "[!.]*.[tT][xX][tT]"


def arrange(dataset: type[Benchmark], unpacked: Path, home: Path, archive_folder: str | None = None) -> None:
    """Moves those domains and split lists from `unpacked` into `home` that it lacks.

    `archive_folder` chooses one copy of the dataset, where the archive holds several.
    """
    home.mkdir(parents=True, exist_ok=True)
    if not unpacked.is_dir():
        return
    annotations = sorted(unpacked.rglob("[!.]*annotations.json")) if dataset is TerraIncognita else []
    if annotations:
        _select_camera_traps(annotations, unpacked, home)
        return
    _move_domains(dataset, unpacked, home, archive_folder)
    _move_lists(dataset, unpacked, home)
    _warn_of_leftovers(unpacked)


def _move_domains(dataset: type[Benchmark], unpacked: Path, home: Path, archive_folder: str | None) -> None:
    top = unpacked / (archive_folder or "").replace("\\", "/").strip("/")
    if not (top.is_dir() and top.resolve().is_relative_to(unpacked.resolve())):
        raise UserError(f"The archive has no folder {archive_folder}.")
    installed = dataset.domains_in(home)
    copies_by_domain = defaultdict(list)
    for name, folder in _domain_folders(dataset, top, _SEARCH_DEPTH):
        if name not in installed:
            copies_by_domain[name].append(folder)
    for copies in copies_by_domain.values():
        if len(copies) > 1:
            places = " and ".join(str(copy.parent.relative_to(unpacked)) for copy in copies)
            raise UserError(
                f"The archive holds {len(copies)} copies of {dataset.__name__}, which may differ: {places}. "
                "Choose one with --archive FILE --archive_folder FOLDER."
            )
    for name, (folder,) in copies_by_domain.items():
        folder.rename(home / name)


def _domain_folders(dataset: type[Benchmark], folder: Path, depth: int) -> Iterator[tuple[str, Path]]:
    """Yields the name and the folder of each domain below `folder`."""
    if depth == 0:
        return
    domain_of = {name_key(spelling): spellings[0] for spellings in dataset.DOMAINS for spelling in spellings}
    for child in folders.subfolders(folder):
        name = domain_of.get(name_key(child.name))
        # An archive of one domain may wrap it in a folder of the same name.
        if name is None or folders.subfolders_named(child, [child.name]):
            yield from _domain_folders(dataset, child, depth - 1)
        elif folders.holds_images(child):
            yield name, child


def _move_lists(dataset: type[Benchmark], unpacked: Path, home: Path) -> None:
    """Moves the split lists from the first folder that has all of them."""
    # DomainNet shares its folder with miniDomainNet, so it takes those lists too.
    name = "miniDomainNet" if dataset.__name__ == "DomainNet" else dataset.__name__
    if name not in names.LIST_FOLDERS:
        return
    target = home / names.LIST_FOLDERS[name][0]
    if target.exists():
        return
    with_text_files = sorted({file.parent for file in unpacked.rglob(_TEXT_FILES) if "__MACOSX" not in file.parts})
    known_names = map(name_key, names.LIST_FOLDERS[name])
    candidates = [folder for key in known_names for folder in with_text_files if name_key(folder.name) == key]
    # PACS's lists may lie anywhere. miniDomainNet's may not, since DomainNet's own lists have the same file names.
    if name == "PACS":
        candidates += with_text_files
    for folder in candidates:
        if _has_all_lists(folder, name):
            target.mkdir()
            for file in list(folder.glob(_TEXT_FILES)):
                file.rename(target / file.name)
            return


def _has_all_lists(folder: Path, dataset_name: str) -> bool:
    present = {name_key(file.name) for file in folder.iterdir()}
    domains = [spellings[0] for spellings in names.DOMAINS[dataset_name]]
    return any(
        {name_key(domain + ending) for domain in domains for ending in endings} <= present
        for endings in names.LIST_ENDINGS[dataset_name]
    )


def _warn_of_leftovers(unpacked: Path) -> None:
    files = [path.relative_to(unpacked) for path in unpacked.rglob("*") if path.is_file()]
    leftovers = [path for path in files if not any(step.startswith((".", "__MACOSX")) for step in path.parts)]
    if leftovers:
        places = sorted({str(Path(*path.parts[:2])) for path in leftovers})
        warn(f"Not installed, of what the archive holds: {counted(len(leftovers), 'file')}, as {examples(places, 8)}.")


def _select_camera_traps(annotations: list[Path], unpacked: Path, home: Path) -> None:
    """Copies DomainBed's selection of four locations and ten classes. An image with two animals is in both classes."""
    pictures = {path.name: path for path in unpacked.rglob("*.jpg")}
    locations = TerraIncognita.domain_names(None)
    for path in annotations:
        content = json.loads(path.read_bytes())
        class_of = {category["id"]: category["name"] for category in content["categories"]}
        images = {image["id"]: image for image in content["images"]}
        for annotation in content["annotations"]:
            image, class_name = images[annotation["image_id"]], class_of[annotation["category_id"]]
            location, name = f"location_{image['location']}", Path(image["file_name"]).name
            if location not in locations or class_name not in TERRA_CLASSES:
                continue
            if name not in pictures:
                raise UserError(f"{path.name} names {name}, which is not there. Both archives are needed.")
            (home / location / class_name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(pictures[name], home / location / class_name / name)
