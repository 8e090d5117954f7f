"""The public benchmarks, in DomainBed's and Dassl's layouts."""

from pathlib import Path

from domainbed_ext.datasets import names
from domainbed_ext.datasets.base import AUGMENTS, digits_space
from domainbed_ext.datasets.benchmarks import split_lists
from domainbed_ext.datasets.benchmarks.base import Benchmark
from domainbed_ext.datasets.index import Index, Part
from domainbed_ext.hparam import Hparam, Hparams, Space
from domainbed_ext.utils import limits


class PACS(Benchmark):
    ENVIRONMENTS = ["A", "C", "P", "S"]
    FOLDERS = names.FOLDERS["PACS"]
    DOMAINS = names.DOMAINS["PACS"]
    PUBLISHED_COUNTS = [2048, 2344, 1670, 3929]
    PUBLISHED_VALIDATION_COUNTS = [208, 237, 171, 398]
    PUBLISHED_CLASSES = 7
    KNOWN_BAD_FILES = ("sketch/dog/n02103406_4068-1.png",)
    OFFICIAL_SPLIT_ADVICE = (
        "They come with Dassl's copy of PACS (Google Drive id 1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE), in pacs/splits."
    )

    @classmethod
    def hparam_space(cls) -> Space:
        # Its images are 227 px squares, so crops from a cache of that size are crops of the originals.
        return super().hparam_space() | {"cache_size": Hparam(227, low=16, high=limits.IMAGE_SIDE, needs=AUGMENTS)}

    @classmethod
    def reads_lists(cls, hparams: Hparams) -> bool:
        return hparams["split"] == "official"

    @classmethod
    def read_index(cls, root: Path, hparams: Hparams) -> Index:
        index = super().read_index(root, hparams)
        if hparams.get("split") != "official":
            return index
        list_folders = cls.list_folders(root, hparams, names.LIST_FOLDERS["PACS"])
        if not hparams["split_dir"]:
            list_folders.append(cls.homes(root)[0])
        for domain in index.domains:
            lists = split_lists.find_lists(
                list_folders, domain.name, names.LIST_ENDINGS["PACS"], cls.OFFICIAL_SPLIT_ADVICE
            )
            split_lists.assign_parts(index, domain, lists)
        split_lists.check_absent_files(index, hparams["allow_missing_files"])
        validation_counts = [int((domain.parts == Part.VAL).sum()) for domain in index.domains]
        index.notes += cls.split_notes([len(domain) for domain in index.domains], validation_counts)
        return index


class OfficeHome(Benchmark):
    ENVIRONMENTS = ["A", "C", "P", "R"]
    FOLDERS = names.FOLDERS["OfficeHome"]
    DOMAINS = names.DOMAINS["OfficeHome"]
    PUBLISHED_COUNTS = [2427, 4365, 4439, 4357]
    PUBLISHED_CLASSES = 65
    OFFICIAL_FALLBACK_HOLDOUT = 0.1


class VLCS(Benchmark):
    ENVIRONMENTS = ["C", "L", "S", "V"]
    FOLDERS = names.FOLDERS["VLCS"]
    DOMAINS = names.DOMAINS["VLCS"]
    PUBLISHED_COUNTS = [1415, 2656, 3282, 3376]
    PUBLISHED_CLASSES = 5
    CLASS_NAMES = {"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"}
    OFFICIAL_TEST_REMARK = " (Dassl tests on its test/ folder alone)"
    OFFICIAL_SPLIT_ADVICE = "It comes with Dassl's copy of VLCS (Google Drive id 1r0WL5DDqKfSPp9E3tRENwHaXNs1olLZd)."


class TerraIncognita(Benchmark):
    ENVIRONMENTS = ["L100", "L38", "L43", "L46"]
    FOLDERS = names.FOLDERS["TerraIncognita"]
    DOMAINS = names.DOMAINS["TerraIncognita"]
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
    FOLDERS = names.FOLDERS["DigitsDG"]
    DOMAINS = names.DOMAINS["DigitsDG"]
    PUBLISHED_COUNTS = [6000] * 4
    PUBLISHED_CLASSES = 10
    OFFICIAL_SPLIT_ADVICE = "It comes with Dassl's copy (Google Drive id 15V7EsHfCcfbKgsDmzQKj_DfXt_XYp_P7)."

    @classmethod
    def hparam_space(cls) -> Space:
        return super().hparam_space() | digits_space()


class DomainNet(Benchmark):
    CHECKPOINT_FREQ = 1000
    ENVIRONMENTS = ["clip", "info", "paint", "quick", "real", "sketch"]
    FOLDERS = names.FOLDERS["DomainNet"]
    DOMAINS = names.DOMAINS["DomainNet"]
    PUBLISHED_CLASSES = 345


class miniDomainNet(Benchmark):
    """The images of DomainNet that its split lists name."""

    CHECKPOINT_FREQ = 1000
    ENVIRONMENTS = ["clipart", "painting", "real", "sketch"]
    FOLDERS = names.FOLDERS["miniDomainNet"]
    DOMAINS = names.DOMAINS["miniDomainNet"]
    PUBLISHED_COUNTS = [18703, 31202, 65609, 24492]
    PUBLISHED_CLASSES = 126
    OFFICIAL_TEST_IS_VAL = True
    OFFICIAL_SPLIT_ADVICE = "They are Dassl's splits_mini (Google Drive id 15rrLDCrzyi6ZY-1vJar3u7plgLe4COL7)."

    @classmethod
    def reads_lists(cls, hparams: Hparams) -> bool:
        return True

    @classmethod
    def read_index(cls, root: Path, hparams: Hparams) -> Index:
        list_folders = cls.list_folders(root, hparams, names.LIST_FOLDERS["miniDomainNet"])
        endings = names.LIST_ENDINGS["miniDomainNet"]
        domains = [
            (name, folder, split_lists.find_lists(list_folders, name, endings, cls.OFFICIAL_SPLIT_ADVICE))
            for name, folder in zip(cls.ENVIRONMENTS, cls.copies(root)[0], strict=True)
        ]
        index = split_lists.index_listed_images(domains)
        cause = "DomainBed's download of DomainNet deletes duplicates, 2,727 of which are in these lists."
        split_lists.check_absent_files(index, hparams["allow_missing_files"], cause)
        return index
