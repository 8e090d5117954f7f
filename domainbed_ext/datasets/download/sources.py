"""The addresses of each dataset, with the best source first."""

from typing import NamedTuple


class Archives(NamedTuple):
    """Archives that together make the dataset."""

    urls: tuple[str, ...]

    def __str__(self) -> str:
        return " and ".join(self.urls)


class HubDataset(NamedTuple):
    """Parquet files on the Hugging Face Hub, with the columns image, domain and label."""

    repository: str
    endpoint: str | None = None

    def __str__(self) -> str:
        return f"{self.endpoint or 'https://huggingface.co'}/datasets/{self.repository}"


Source = Archives | HubDataset


def _drive(file_id: str) -> Archives:
    return Archives((f"https://drive.google.com/uc?id={file_id}",))


def _domain_net(*domains: str) -> tuple[str, ...]:
    home = "http://csr.bu.edu/ftp/visda/2019/multi-source"
    return tuple(f"{home}/{'groundtruth/' if name in ('clipart', 'painting') else ''}{name}.zip" for name in domains)


_LILA = "https://storage.googleapis.com/public-datasets-lila/caltechcameratraps"

# Dassl's copies come first where they add the official split to the same images.
SOURCES: dict[str, list[Source]] = {
    "PACS": [
        _drive("1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE"),
        _drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd"),
        Archives(("https://github.com/MachineLearning2020/Homework3-PACS/archive/HEAD.zip",)),
        HubDataset("flwrlabs/pacs"),
    ],
    "OfficeHome": [
        _drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC"),
        _drive("1gkbf_KaxoBws-GWT3XIPZ7BnkqbAxIFa"),
        HubDataset("flwrlabs/office-home"),
    ],
    "VLCS": [_drive("1skwblH1_okBwxWxmRsp9_qi15hyPpxg8"), _drive("1r0WL5DDqKfSPp9E3tRENwHaXNs1olLZd")],
    "TerraIncognita": [Archives((f"{_LILA}/eccv_18_all_images_sm.tar.gz", f"{_LILA}/eccv_18_annotations.tar.gz"))],
    "DigitsDG": [_drive("15V7EsHfCcfbKgsDmzQKj_DfXt_XYp_P7")],
    "miniDomainNet": [
        Archives(
            _drive("15rrLDCrzyi6ZY-1vJar3u7plgLe4COL7").urls + _domain_net("clipart", "painting", "real", "sketch")
        )
    ],
    "DomainNet": [Archives(_domain_net("clipart", "infograph", "painting", "quickdraw", "real", "sketch"))],
}
_RSC = "https://raw.githubusercontent.com/DeLightCMU/RSC/bf6d280c5d74910f009ea8963c59167252659666"
# The official split lists, file by file, for a copy of the images that comes without them.
SPLIT_LISTS: dict[str, list[str]] = {
    "PACS": [
        f"{_RSC}/Domain_Generalization/data/correct_txt_lists/{domain}_{part}_kfold.txt"
        for domain in ("art_painting", "cartoon", "photo", "sketch")
        for part in ("train", "crossval")
    ]
}
# The papers' datasets except for miniDomainNet, which is many times larger than the rest.
DEFAULT_DATASETS = ["PACS", "OfficeHome", "VLCS", "TerraIncognita", "DigitsDG"]
