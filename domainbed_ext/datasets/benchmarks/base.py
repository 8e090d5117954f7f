"""The base class of datasets with known domains, which finds them under a data folder."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from domainbed_ext.datasets import folders, names
from domainbed_ext.datasets.base import ImageDataset, data_folder
from domainbed_ext.datasets.index import Index, Part
from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams

_MAX_WRAPPERS = 3


class NotDownloaded(UserError):
    """No folder of a benchmark is under the data folder."""

    def __init__(self, dataset: "type[Benchmark]", root: Path) -> None:
        domains = ", ".join(dataset.domain_names(None))
        self.expected = f"expected {dataset.FOLDERS[0]}/<domain>/<class>/<image>, with the domains {domains}."
        name = dataset.__name__
        super().__init__(f"{name} is not in {root}: {self.expected} {how_to_download([name], root)}")


def how_to_download(datasets: Sequence[str], root: Path) -> str:
    """Returns a sentence with the command that installs these datasets."""
    flags = f"--data_dir {shlex.quote(str(root))} --datasets {' '.join(datasets)}"
    return f"To fetch the data: python -m domainbed_ext.scripts.download {flags}"


class Benchmark(ImageDataset):
    """A dataset with known domains, in a folder of its own under `--data_dir`."""

    # The known names of the dataset's folder. `download` writes the first.
    FOLDERS: list[str]
    # Each domain's known names, in the order of ENVIRONMENTS.
    DOMAINS: list[list[str]]
    PUBLISHED_CLASSES = 0
    # The number of validation images in each domain of the official split.
    PUBLISHED_VALIDATION_COUNTS: list[int] = []
    # The classes of those folders that some copies name differently.
    CLASS_NAMES: dict[str, str] = {}
    OFFICIAL_SPLIT_ADVICE = "It has no official split: use the default protocol."

    @classmethod
    def domain_names(cls, root: str | None) -> list[str]:
        """Returns the domains' full names."""
        return [spellings[0] for spellings in cls.DOMAINS]

    @classmethod
    def build_index(cls, root: str | None, hparams: Hparams) -> Index:
        index = cls.read_index(data_folder(root, cls.__name__), hparams)
        if cls.PUBLISHED_CLASSES not in (0, len(index.classes)):
            index.notes.append(
                f"{cls.__name__} has {len(index.classes)} classes here, and {cls.PUBLISHED_CLASSES} as published."
            )
        index.notes.extend(cls.count_notes([len(domain) for domain in index.domains]))
        return index

    @classmethod
    def count_notes(cls, counts: list[int]) -> list[str]:
        """Returns a warning for each domain whose number of images is not the published one."""
        return [
            f"{cls.__name__}'s domain {spellings[0]} has {count:,} images here, and {published:,} as published."
            for spellings, count, published in zip(cls.DOMAINS, counts, cls.PUBLISHED_COUNTS, strict=False)
            if count != published
        ]

    @classmethod
    def split_notes(cls, counts: list[int], validation_counts: list[int]) -> list[str]:
        """Returns a warning if all images are there, but the lists that split them are not the official ones."""
        if counts != cls.PUBLISHED_COUNTS or cls.PUBLISHED_VALIDATION_COUNTS in ([], validation_counts):
            return []
        return [
            f"{cls.__name__}'s lists give {sum(validation_counts):,} validation images, and the official ones "
            f"{sum(cls.PUBLISHED_VALIDATION_COUNTS):,}."
        ]

    @classmethod
    def read_index(cls, root: Path, hparams: Hparams) -> Index:
        """Returns the index of the first copy. The official protocol prefers a copy that has split folders."""
        copies = cls.copies(root)
        if hparams.get("split") == "official":
            copies.sort(key=lambda domains: not _has_validation_folder(domains[0]))
        domains = copies[0]
        index = folders.index_folders(list(zip(cls.domain_names(None), domains, strict=True)), cls.CLASS_NAMES)
        home = domains[0].parent
        other_homes = [copy[0].parent for copy in copies if copy[0].parent.resolve() != home.resolve()]
        if other_homes:
            index.notes.append(
                f"{cls.__name__} is read from {home}, and not from its other copies: {examples(other_homes)}."
            )
        elif home != root:
            others = [child for child in folders.subfolders(home) if child not in domains]
            ignored = [folder for folder in others if folders.holds_images(folder)]
            if ignored:
                index.notes.append(
                    f"Ignored folders of images that are no domains of {cls.__name__}: {examples(ignored)}."
                )
        return index

    @classmethod
    def homes(cls, root: Path) -> list[Path]:
        """Returns the folders that may be the dataset's own. `--data_dir` itself comes last."""
        return [*folders.subfolders_named(root, cls.FOLDERS), root]

    @classmethod
    def places(cls, root: Path) -> list[Path]:
        """Returns the folders that may hold the domains: the homes, and the wrapping folders in them."""

        def with_wrappers(folder: Path, depth: int) -> Iterator[Path]:
            yield folder
            if depth < _MAX_WRAPPERS:
                for wrapper in folders.subfolders_named(folder, [*names.WRAPPERS, *cls.FOLDERS]):
                    yield from with_wrappers(wrapper, depth + 1)

        return list(dict.fromkeys(place for home in cls.homes(root) for place in with_wrappers(home, 0)))

    @classmethod
    def domains_in(cls, folder: Path) -> dict[str, Path]:
        """Returns the folders of the domains that a folder holds, by the domains' names."""
        matches = {spellings[0]: folders.subfolders_named(folder, spellings) for spellings in cls.DOMAINS}
        return {name: paths[0] for name, paths in matches.items() if paths}

    @classmethod
    def copies(cls, root: Path) -> list[list[Path]]:
        """Returns the domains' folders of each whole copy under `root`, and raises if there is none."""
        domains_at = {place: cls.domains_in(place) for place in cls.places(root)}
        whole = [list(domains.values()) for domains in domains_at.values() if len(domains) == len(cls.DOMAINS)]
        if whole:
            return whole
        fullest = max(domains_at, key=lambda place: len(domains_at[place]))
        if not domains_at[fullest]:
            raise NotDownloaded(cls, root)
        absent = [name for name in cls.domain_names(None) if name not in domains_at[fullest]]
        raise UserError(f"{fullest} lacks these domain folders of {cls.__name__}: {', '.join(absent)}.")

    @classmethod
    def list_folders(cls, root: Path, hparams: Hparams, spellings: list[str]) -> list[Path]:
        """Returns the folders that may hold the split lists. The first is where they are expected."""
        if hparams["split_dir"]:
            return [Path(hparams["split_dir"]).expanduser()]
        existing = [folder for place in cls.places(root) for folder in folders.subfolders_named(place, spellings)]
        return list(dict.fromkeys([cls.homes(root)[0] / spellings[0], *existing]))


def _has_validation_folder(domain: Path) -> bool:
    return any(folders.split_named(child.name) is Part.VAL for child in folders.subfolders(domain))
