"""A dataset with known domains, and where under a data folder it is."""

from pathlib import Path

from domainbed_ext.datasets import folders, names
from domainbed_ext.datasets.base import ImageDataset, data_folder
from domainbed_ext.datasets.index import Index, Part
from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams

_MAX_WRAPPERS = 3


class NotDownloaded(UserError):
    def __init__(self, dataset: "type[Benchmark]", root: Path) -> None:
        domains = ", ".join(dataset.domain_names(None))
        self.expected = f"expected {dataset.FOLDERS[0]}/<domain>/<class>/<image>, with the domains {domains}."
        super().__init__(
            f"{dataset.__name__} is not in {root}: {self.expected} To fetch it: python -m "
            f"domainbed_ext.scripts.download --data_dir {root} --datasets {dataset.__name__}"
        )


class Benchmark(ImageDataset):
    """A dataset with known domains, in a folder of its own under `--data_dir`."""

    # The dataset's folder under its known names; `download` writes the first.
    FOLDERS: list[str]
    # Each domain's known names, in the order of ENVIRONMENTS.
    DOMAINS: list[list[str]]
    PUBLISHED_CLASSES = 0
    # Of the official split.
    PUBLISHED_VALIDATION_COUNTS: list[int] = []
    # Class folders that some copies name differently.
    CLASS_NAMES: dict[str, str] = {}
    OFFICIAL_SPLIT_ADVICE = "It has no official split: use the default protocol."

    @classmethod
    def domain_names(cls, root: str | None) -> list[str]:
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
        return [
            f"{cls.__name__}'s domain {spellings[0]} has {count:,} images here, and {published:,} as published."
            for spellings, count, published in zip(cls.DOMAINS, counts, cls.PUBLISHED_COUNTS, strict=False)
            if count != published
        ]

    @classmethod
    def split_notes(cls, counts: list[int], validation_counts: list[int]) -> list[str]:
        """For all of the images under lists that are not the official ones."""
        if counts != cls.PUBLISHED_COUNTS or cls.PUBLISHED_VALIDATION_COUNTS in ([], validation_counts):
            return []
        return [
            f"{cls.__name__}'s lists give {sum(validation_counts):,} validation images, and the official ones "
            f"{sum(cls.PUBLISHED_VALIDATION_COUNTS):,}."
        ]

    @classmethod
    def read_index(cls, root: Path, hparams: Hparams) -> Index:
        copies = cls.copies(root)
        if hparams.get("split") == "official":  # of several copies, one with split folders
            copies.sort(
                key=lambda own: all(folders.split_named(s.name) is not Part.VAL for s in folders.subfolders(own[0]))
            )
        index = folders.index_folders(list(zip(cls.domain_names(None), copies[0], strict=True)), cls.CLASS_NAMES)
        used = copies[0][0].parent
        if others := [str(copy[0].parent) for copy in copies if copy[0].parent.resolve() != used.resolve()]:
            index.notes.append(
                f"{cls.__name__} is read from {used}, and not from its other copies: {examples(others)}."
            )
        elif used != root:
            beside = [sub for sub in folders.subfolders(used) if sub not in copies[0]]
            if beside := [sub for sub in beside if any(folders.is_image(f.name) for _, f in folders.files_below(sub))]:
                index.notes.append(
                    f"Ignored folders of images that are no domains of {cls.__name__}: {examples(beside)}."
                )
        return index

    @classmethod
    def homes(cls, root: Path) -> list[Path]:
        """Folders that may be the dataset's own, `--data_dir` itself last."""
        return [*folders.subfolders_named(root, cls.FOLDERS), root]

    @classmethod
    def domains_in(cls, folder: Path) -> list[Path | None]:
        return [next(iter(folders.subfolders_named(folder, spellings)), None) for spellings in cls.DOMAINS]

    @classmethod
    def copies(cls, root: Path) -> list[list[Path]]:
        """The domains' folders of each whole copy under `root`."""
        places = cls.places(root)
        found = {place: [domain for domain in cls.domains_in(place) if domain] for place in places}
        if whole := [domains for domains in found.values() if len(domains) == len(cls.DOMAINS)]:
            return whole
        best = max(places, key=lambda place: len(found[place]))
        if found[best]:
            absent = [name for name, at in zip(cls.domain_names(None), cls.domains_in(best), strict=True) if not at]
            raise UserError(f"{best} lacks these domain folders of {cls.__name__}: {', '.join(absent)}.")
        raise NotDownloaded(cls, root)

    @classmethod
    def places(cls, root: Path) -> list[Path]:
        """The homes, and the folders in them that may wrap the domains."""

        def within(folder: Path, depth: int) -> list[Path]:
            inner = folders.subfolders_named(folder, [*names.WRAPPERS, *cls.FOLDERS]) if depth else []
            return [folder, *(place for sub in inner for place in within(sub, depth - 1))]

        return list(dict.fromkeys(place for home in cls.homes(root) for place in within(home, _MAX_WRAPPERS)))

    @classmethod
    def list_folders(cls, root: Path, hparams: Hparams, spellings: list[str]) -> list[Path]:
        """The first is where they are expected."""
        if hparams["split_dir"]:
            return [Path(hparams["split_dir"]).expanduser()]
        found = [folder for place in cls.places(root) for folder in folders.subfolders_named(place, spellings)]
        return list(dict.fromkeys([cls.homes(root)[0] / spellings[0], *found]))
