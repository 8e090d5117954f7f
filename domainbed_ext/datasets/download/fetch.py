"""Fetches the files of a dataset from the network."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.download import unpack
from domainbed_ext.datasets.download.sources import Archives, HubDataset, Source
from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UserError
from domainbed_ext.utils import extras

_TIMEOUT_SECONDS = 60


def fetch_source(source: Source, downloads: Path, home: Path, target: Path) -> None:
    """Fetches a source and unpacks it into `target`.

    What arrives stays in `downloads`, so that another try resumes. Domains that `home` has are not fetched again.
    """
    extras.require("download", "Downloading")
    downloads.mkdir(exist_ok=True)
    if isinstance(source, HubDataset):
        unpack.unpack_parquet(_fetch_parquet_files(source, downloads), target)
    else:
        _fetch_archives(source, downloads, home, target)


def fetch_file(url: str, path: Path) -> None:
    """Fetches one file, and resumes it if a part is there."""
    extras.require("download", "Downloading")
    import gdown

    with _network_errors():
        gdown.download(url, str(path), resume=True, use_cookies=False, timeout=_TIMEOUT_SECONDS)


def fetch_mnist(parent: Path, final_folder: Path) -> None:
    """Fetches MNIST into a new folder `MNIST` in `parent`."""
    from torchvision.datasets import MNIST

    try:
        MNIST(parent, download=True)
    except RuntimeError as error:
        raise UserError(
            f"MNIST could not be fetched ({error}). Put its four unpacked files in {final_folder / 'raw'}."
        ) from None


def _fetch_archives(source: Archives, downloads: Path, home: Path, target: Path) -> None:
    # DomainNet comes as one zip for each domain, and shares its folder with miniDomainNet.
    installed = {name_key(f"{folder.name}.zip") for folder in folders.subfolders(home)} if home.is_dir() else set()
    for url in source.urls:
        if name_key(url.rpartition("/")[2]) in installed:
            continue
        archive = downloads / f"download_{hashlib.sha256(url.encode()).hexdigest()[:10]}"
        fetch_file(url, archive)
        try:
            unpack.unpack_archive(archive, target)
        except UserError:
            archive.unlink()  # or the next try would take it for a finished download
            raise


def _fetch_parquet_files(source: HubDataset, downloads: Path) -> list[Path]:
    import huggingface_hub

    hub = huggingface_hub.HfApi(source.endpoint)
    with _network_errors():
        names = hub.list_repo_files(source.repository, repo_type="dataset")
        return [
            Path(hub.hf_hub_download(source.repository, name, repo_type="dataset", local_dir=downloads))
            for name in sorted(names)
            if name.endswith(".parquet")
        ]


@contextmanager
def _network_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the two clients and their HTTP libraries raise many unrelated types
        raise UserError(" ".join(str(error).split())[:300] or type(error).__name__) from None
