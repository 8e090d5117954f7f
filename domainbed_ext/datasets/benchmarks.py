"""The public benchmarks, in DomainBed's and Dassl's layouts."""

import os
from pathlib import Path

from domainbed_ext.datasets import folders, lists
from domainbed_ext.datasets.base import ImageDataset, data_folder, digits_space
from domainbed_ext.datasets.index import Entry, Index, Part, make_index, name_key
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparam, Hparams, Space
from domainbed_ext.progress import progress


class Benchmark(ImageDataset):
    """A dataset with known domains, in a folder of its own under `--data_dir`."""

    # The dataset's folder under its known names; `download` writes the first.
    FOLDERS: list[str]
    # Each domain's known names, in the order of ENVIRONMENTS.
    DOMAINS: list[list[str]]
    PUBLISHED_CLASSES = 0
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
    def read_index(cls, root: Path, hparams: Hparams) -> Index:
        copies = cls.copies(root)
        if hparams.get("split") == "official":  # of several copies, one with split folders
            copies.sort(key=lambda domains: not folders.named(domains[0], ["val", "crossval"]))
        return folders.index_folders(list(zip(cls.domain_names(None), copies[0], strict=True)), cls.CLASS_NAMES)

    @classmethod
    def homes(cls, root: Path) -> list[Path]:
        """Folders that may be the dataset's own, `--data_dir` itself last."""
        return [*folders.named(root, cls.FOLDERS), root]

    @classmethod
    def domains_in(cls, folder: Path) -> list[Path | None]:
        return [next(iter(folders.named(folder, spellings)), None) for spellings in cls.DOMAINS]

    @classmethod
    def copies(cls, root: Path) -> list[list[Path]]:
        """The domains' folders of each whole copy under `root`."""
        places = [place for home in cls.homes(root) for place in (home, *folders.named(home, ["images", "kfold"]))]
        found = {place: [domain for domain in cls.domains_in(place) if domain] for place in places}
        if whole := [domains for domains in found.values() if len(domains) == len(cls.DOMAINS)]:
            return whole
        best = max(places, key=lambda place: len(found[place]))
        if found[best]:
            absent = [name for name, at in zip(cls.domain_names(None), cls.domains_in(best), strict=True) if not at]
            raise UserError(f"{best} lacks these domain folders of {cls.__name__}: {', '.join(absent)}.")
        raise UserError(
            f"{cls.__name__} is not in {root}: expected {root / cls.FOLDERS[0]}/<domain>/<class>/<image>, with the "
            f"domains {', '.join(cls.domain_names(None))}. To fetch it: python -m domainbed_ext.scripts.download "
            f"--data_dir {root} --datasets {cls.__name__}"
        )

    @classmethod
    def list_folders(cls, root: Path, hparams: Hparams, name: str) -> list[Path]:
        if hparams["split_dir"]:
            return [Path(hparams["split_dir"]).expanduser()]
        return [next(iter(folders.named(home, [name])), home / name) for home in cls.homes(root)]


class PACS(Benchmark):
    ENVIRONMENTS = ["A", "C", "P", "S"]
    FOLDERS = ["PACS", "kfold"]
    DOMAINS = [["art_painting"], ["cartoon"], ["photo"], ["sketch"]]
    PUBLISHED_COUNTS = [2048, 2344, 1670, 3929]
    PUBLISHED_CLASSES = 7
    KNOWN_BAD_FILES = ("sketch/dog/n02103406_4068-1.png",)
    OFFICIAL_SPLIT_ADVICE = (
        "They come with Dassl's copy of PACS (Google Drive id 1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE), in pacs/splits."
    )

    @classmethod
    def hparam_space(cls) -> Space:
        # Its images are 227 px squares, so crops from a cache of that size are crops of the originals.
        return super().hparam_space() | {"cache_size": Hparam(227, low=16, high=2048)}

    @classmethod
    def read_index(cls, root: Path, hparams: Hparams) -> Index:
        index = super().read_index(root, hparams)
        if hparams.get("split") != "official":
            return index
        missing = []
        for domain in index.domains:
            names = {
                Part.TRAIN: f"{domain.name}_train_kfold.txt",
                Part.VAL: f"{domain.name}_crossval_kfold.txt",
            }
            found = lists.find_lists(cls.list_folders(root, hparams, "splits"), names, cls.OFFICIAL_SPLIT_ADVICE)
            positions = {
                (name_key(index.classes[label]), path.rpartition("/")[2]): position
                for position, (path, label) in enumerate(zip(domain.paths, domain.labels, strict=True))
            }
            for image, part in lists.read_parts(found).items():
                position = positions.get((name_key(image.class_name), image.file_name))
                if position is None:
                    missing.append("/".join([domain.name, *image]))
                else:
                    domain.parts[position] = part
            if unlisted := int((domain.parts == Part.NONE).sum()):
                index.notes.append(
                    f"{unlisted:,} images of {domain.name} are in no split list, and are not trained on."
                )
        lists.report_missing(missing, hparams["allow_missing_files"], index)
        return index


class OfficeHome(Benchmark):
    ENVIRONMENTS = ["A", "C", "P", "R"]
    FOLDERS = ["office_home", "office_home_dg", "OfficeHomeDataset_10072016"]
    DOMAINS = [["Art"], ["Clipart"], ["Product"], ["Real World"]]
    PUBLISHED_COUNTS = [2427, 4365, 4439, 4357]
    PUBLISHED_CLASSES = 65
    OFFICIAL_FALLBACK_HOLDOUT = 0.1


class VLCS(Benchmark):
    ENVIRONMENTS = ["C", "L", "S", "V"]
    FOLDERS = ["VLCS"]
    DOMAINS = [["Caltech101", "CALTECH"], ["LabelMe"], ["SUN09", "SUN"], ["VOC2007", "PASCAL"]]
    PUBLISHED_COUNTS = [1415, 2656, 3282, 3376]
    PUBLISHED_CLASSES = 5
    CLASS_NAMES = {"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"}
    OFFICIAL_SPLIT_ADVICE = "It comes with Dassl's copy of VLCS (Google Drive id 1r0WL5DDqKfSPp9E3tRENwHaXNs1olLZd)."


class TerraIncognita(Benchmark):
    ENVIRONMENTS = ["L100", "L38", "L43", "L46"]
    FOLDERS = ["terra_incognita"]
    DOMAINS = [["location_100"], ["location_38"], ["location_43"], ["location_46"]]
    PUBLISHED_CLASSES = 10

    @classmethod
    def count_notes(cls, counts: list[int]) -> list[str]:
        if sum(counts) == 24788:
            return []
        return [
            f"TerraIncognita has {sum(counts):,} images here: 24,788 were published, and the download holds 24,330."
        ]


class DigitsDG(Benchmark):
    CHECKPOINT_FREQ = 500
    INPUT_SHAPE = (3, 32, 32)
    ENVIRONMENTS = ["mnist", "mnist_m", "svhn", "syn"]
    FOLDERS = ["digits_dg"]
    DOMAINS = [[name] for name in ENVIRONMENTS]
    PUBLISHED_COUNTS = [6000] * 4
    PUBLISHED_CLASSES = 10
    OFFICIAL_SPLIT_ADVICE = "It comes with Dassl's copy (Google Drive id 15V7EsHfCcfbKgsDmzQKj_DfXt_XYp_P7)."

    @classmethod
    def hparam_space(cls) -> Space:
        return super().hparam_space() | digits_space()


class DomainNet(Benchmark):
    CHECKPOINT_FREQ = 1000
    ENVIRONMENTS = ["clip", "info", "paint", "quick", "real", "sketch"]
    FOLDERS = ["domain_net"]
    DOMAINS = [["clipart"], ["infograph"], ["painting"], ["quickdraw"], ["real"], ["sketch"]]
    PUBLISHED_CLASSES = 345


class miniDomainNet(Benchmark):
    """The images of DomainNet that the lists name."""

    CHECKPOINT_FREQ = 1000
    ENVIRONMENTS = ["clipart", "painting", "real", "sketch"]
    FOLDERS = ["domain_net"]
    DOMAINS = [[name] for name in ENVIRONMENTS]
    PUBLISHED_COUNTS = [18703, 31202, 65609, 24492]
    PUBLISHED_CLASSES = 126
    OFFICIAL_TEST_IS_VAL = True
    OFFICIAL_SPLIT_ADVICE = "They are Dassl's splits_mini (Google Drive id 15rrLDCrzyi6ZY-1vJar3u7plgLe4COL7)."

    @classmethod
    def read_index(cls, root: Path, hparams: Hparams) -> Index:
        found, missing = [], []
        for name, folder in zip(cls.ENVIRONMENTS, cls.copies(root)[0], strict=True):
            names = {Part.TRAIN: f"{name}_train.txt", Part.VAL: f"{name}_test.txt"}
            paths = lists.find_lists(cls.list_folders(root, hparams, "splits_mini"), names, cls.OFFICIAL_SPLIT_ADVICE)
            on_disk = {name_key(sub.name): sub.name for sub in folders.subfolders(folder)}
            entries = []
            for image, part in progress(f"Indexing {name}", " images", lists.read_parts(paths).items()):
                path = f"{on_disk.get(name_key(image.class_name), image.class_name)}/{image.file_name}"
                try:
                    status = os.stat(os.path.join(folder, path))
                except FileNotFoundError:
                    missing.append(f"{name}/{path}")
                else:
                    entries.append(
                        Entry(
                            image.class_name,
                            "",
                            image.file_name,
                            path,
                            part,
                            status.st_size,
                            status.st_mtime_ns,
                        )
                    )
            found.append((name, folder, entries))
        cause = "DomainBed's download of DomainNet deletes duplicates, 2,727 of which are in these lists."
        index = make_index(found, [])
        lists.report_missing(missing, hparams["allow_missing_files"], index, cause)
        return index
