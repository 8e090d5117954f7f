"""Tries a dataset's sources in turn. Nothing appears in the data folder until it is whole and checked."""

import hashlib
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

from domainbed_ext import datasets, hparam
from domainbed_ext.datasets import Benchmark, folders
from domainbed_ext.datasets.benchmarks.base import NotDownloaded
from domainbed_ext.datasets.benchmarks.demo import demo_folder
from domainbed_ext.datasets.download import arrange, sources, unpack
from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.names import LIST_FOLDERS
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.utils import extras, log
from domainbed_ext.utils.log import warn

_WORK = ".downloads"
_MNIST_DATASETS = ("RotatedMNIST", "ColoredMNIST")
_SECONDS_OF_SILENCE = 60


def download(names: Sequence[str], data_dir: Path, archives: Sequence[Path] = (), chosen: str | None = None) -> bool:
    """Returns whether every dataset is in place. One that fails does not stop the rest.

    `chosen` is a folder in the archives, for those that hold several copies.
    """
    choices = [*sources.SOURCES, *_MNIST_DATASETS, "DemoDigits"]
    for name in names:
        if name not in choices:
            raise UnknownName("dataset to download", name, choices)
    if archives and (len(names) != 1 or names[0] not in sources.SOURCES):
        raise UserError("--archive goes with one image benchmark in --datasets.")
    if chosen and not archives:
        raise UserError("--archive_folder goes with --archive.")
    for archive in archives:
        if not archive.is_file():
            raise UserError(f"There is no archive at {archive}.")
    (data_dir / _WORK).mkdir(parents=True, exist_ok=True)
    succeeded = True
    with FileLock(data_dir / _WORK / "lock"):
        for name in names:
            try:
                _install(name, data_dir, archives, chosen)
            except UserError as error:
                log.LOGGER.error(str(error))
                succeeded = False
    return succeeded


def _install(name: str, data_dir: Path, archives: Sequence[Path], chosen: str | None) -> None:
    dataset = datasets.get_dataset_class(name)
    if issubclass(dataset, Benchmark):
        _install_benchmark(dataset, data_dir, archives, chosen)
        if name in sources.SPLIT_LISTS and not archives:
            _add_split_lists(dataset, data_dir)
        return
    target = data_dir / ("demo_digits" if name == "DemoDigits" else "MNIST")
    if not target.exists():
        with _scratch(data_dir) as scratch:
            if name == "DemoDigits":
                shutil.copytree(demo_folder(), scratch / target.name)
            else:
                _fetch_mnist(scratch, target)
            (scratch / target.name).rename(target)
    log.info(f"{name} is in {target}.")


def _fetch_mnist(scratch: Path, target: Path) -> None:
    from torchvision.datasets import MNIST

    try:
        MNIST(scratch, download=True)
    except RuntimeError as error:
        raise UserError(
            f"MNIST could not be fetched ({error}). Put its four unpacked files in {target / 'raw'}."
        ) from None


def _install_benchmark(dataset: type[Benchmark], data_dir: Path, archives: Sequence[Path], chosen: str | None) -> None:
    name, work = dataset.__name__, data_dir / _WORK / dataset.__name__
    with suppress(UserError):
        dataset.copies(data_dir)
        if not archives:
            _report(dataset, data_dir, "is already")
            return
    home = next(iter(folders.subfolders_named(data_dir, dataset.FOLDERS[:1])), data_dir / dataset.FOLDERS[0])
    attempts: list[tuple[str, Callable[[Path], None]]] = [
        (str(source), partial(_fetch, source, work, home)) for source in sources.SOURCES[name]
    ]
    if archives:
        attempts = [(" and ".join(map(str, archives)), partial(_unpack_all, archives))]
    failures = []
    for description, obtain in attempts:
        log.info(f"{name}: trying {description}")
        try:
            with _scratch(data_dir) as scratch:
                obtain(scratch / "unpacked")
                _move_into_place(dataset, scratch, home, chosen)
        except UserError as error:
            warn(str(error))
            failures.append(f"  {description}: {error}")
        else:
            shutil.rmtree(work, ignore_errors=True)
            _report(dataset, data_dir, "is")
            return
    advice = (
        f"Fetch the archives of one source in a browser, then run: python -m domainbed_ext.scripts.download "
        f"--data_dir {shlex.quote(str(data_dir))} --datasets {name} --archive FILE..."
    )
    raise UserError("\n".join([f"{name} could not be installed.", *failures, *([] if archives else [advice])]))


def _add_split_lists(dataset: type[Benchmark], data_dir: Path) -> None:
    """Fetches the official split lists, if the images came without them. They are kept only if they fit the images."""
    name, official = dataset.__name__, _lenient(dataset) | {"split": "official"}
    with suppress(UserError):
        dataset.build_index(str(data_dir), official)
        return
    target = dataset.list_folders(data_dir, official, LIST_FOLDERS[name])[0]
    try:
        if target.exists():
            raise UserError(f"{target} is in the way. Move it aside.")
        with _scratch(data_dir) as scratch:
            (scratch / target.name).mkdir()
            for url in sources.SPLIT_LISTS[name]:
                _fetch_file(url, scratch / target.name / url.rpartition("/")[2])
            dataset.build_index(str(data_dir), official | {"split_dir": str(scratch / target.name)})
            shutil.move(scratch / target.name, target)
    except (UserError, OSError) as error:
        warn(f"{name} lacks its split lists, which --split official and the papers' recipes need: {error}")
    else:
        log.info(f"{name}'s split lists are in {target}.")


@contextmanager
def _scratch(data_dir: Path) -> Iterator[Path]:
    """On the data folder's own disk, so that moving out of it is atomic."""
    folder = data_dir / _WORK / "scratch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _unpack_all(archives: Sequence[Path], target: Path) -> None:
    for archive in archives:
        unpack.unpack(archive, target)


def _fetch(source: sources.Source, work: Path, home: Path, target: Path) -> None:
    """What arrives stays in `work` until the dataset is in place, so that another try resumes."""
    extras.require("download", "Downloading")
    import huggingface_hub

    work.mkdir(exist_ok=True)
    if isinstance(source, sources.HubDataset):
        with _network_errors():
            options = {"repo_type": "dataset", "endpoint": source.endpoint}
            listed = huggingface_hub.HfApi(source.endpoint).list_repo_files(source.repository, repo_type="dataset")
            names = sorted(name for name in listed if name.endswith(".parquet"))
            parts = [huggingface_hub.hf_hub_download(source.repository, n, local_dir=work, **options) for n in names]  # type: ignore[call-overload]
        unpack.unpack_parquet([Path(part) for part in parts], target)
        return
    # DomainNet comes as one zip per domain, and shares its folder with miniDomainNet.
    present = {name_key(f"{folder.name}.zip") for folder in folders.subfolders(home)} if home.is_dir() else set()
    for url in source.urls:
        if name_key(url.rpartition("/")[2]) in present:
            continue
        archive = work / f"download_{hashlib.sha256(url.encode()).hexdigest()[:10]}"
        _fetch_file(url, archive)
        try:
            unpack.unpack(archive, target)
        except UserError:
            archive.unlink()  # or it would pass for a finished download next time
            raise


def _fetch_file(url: str, path: Path) -> None:
    extras.require("download", "Downloading")
    import gdown

    with _network_errors():
        gdown.download(url, str(path), resume=True, use_cookies=False, timeout=_SECONDS_OF_SILENCE)


@contextmanager
def _network_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the two clients and their HTTP libraries raise many unrelated types
        raise UserError(" ".join(str(error).split())[:300] or type(error).__name__) from None


def _move_into_place(dataset: type[Benchmark], scratch: Path, home: Path, chosen: str | None) -> None:
    """Checks the new folders together with those already in `home`, none of which is ever replaced."""
    staged = scratch / "staged" / home.name
    staged.mkdir(parents=True)
    for existing in home.iterdir() if home.is_dir() else []:
        (staged / existing.name).symlink_to(existing.resolve())
    arrange.arrange(dataset, scratch / "unpacked", staged, chosen)
    try:
        dataset.build_index(str(staged.parent), _lenient(dataset))
    except NotDownloaded as error:
        raise UserError(f"The archive does not hold {dataset.__name__}: {error.expected}") from None
    except UserError as error:
        raise UserError(
            f"The archive does not hold {dataset.__name__}: {str(error).replace(f'{staged.parent}/', '')}"
        ) from None
    if not home.exists():
        staged.rename(home)
        return
    for new in staged.iterdir():
        if not new.is_symlink():
            new.rename(home / new.name)


def _lenient(dataset: type[Benchmark]) -> hparam.Hparams:
    return hparam.defaults(dataset.hparam_space()) | {"allow_missing_files": True}


def _report(dataset: type[Benchmark], data_dir: Path, verb: str) -> None:
    index = dataset.build_index(str(data_dir), _lenient(dataset))
    for note in index.notes:
        warn(note)
    images = sum(len(domain) for domain in index.domains)
    home = index.domains[0].folder.parent
    log.info(f"{dataset.__name__} {verb} in {home}: {images:,} images in {len(index.classes)} classes.")
