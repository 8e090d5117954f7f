"""Installs datasets by trying their sources in turn. Nothing appears in the data folder until it is whole."""

import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock

from domainbed_ext import datasets, hparam
from domainbed_ext.datasets import Benchmark, folders
from domainbed_ext.datasets.benchmarks.base import NotDownloaded
from domainbed_ext.datasets.benchmarks.demo import demo_folder
from domainbed_ext.datasets.download import arrange, fetch, sources, unpack
from domainbed_ext.datasets.index import Index
from domainbed_ext.datasets.names import LIST_FOLDERS
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.utils import log

# In the data folder. It holds the lock, unfinished downloads and the scratch folder.
_WORK_FOLDER = ".downloads"
# The folders of the datasets that are no `Benchmark`.
_OTHER_FOLDERS = {"RotatedMNIST": "MNIST", "ColoredMNIST": "MNIST", "DemoDigits": "demo_digits"}


class DownloadFailed(OSError):
    """Some datasets could not be installed. The others are in place."""


def install_datasets(
    names: Sequence[str], data_dir: Path, archives: Sequence[Path] = (), archive_folder: str | None = None
) -> dict[str, Path]:
    """Installs each dataset, and returns their folders. One that fails does not stop the rest."""
    _check_request(names, archives, archive_folder)
    (data_dir / _WORK_FOLDER).mkdir(parents=True, exist_ok=True)
    installed, failures = {}, []
    with FileLock(data_dir / _WORK_FOLDER / "lock"):
        for name in names:
            dataset = datasets.get_dataset_class(name)
            try:
                if issubclass(dataset, Benchmark):
                    installed[name] = _install_benchmark(dataset, data_dir, archives, archive_folder)
                else:
                    installed[name] = _install_other(name, data_dir)
            except UserError as error:
                failures.append(str(error))
    if failures:
        raise DownloadFailed("\n".join(failures))
    return installed


def _check_request(names: Sequence[str], archives: Sequence[Path], archive_folder: str | None) -> None:
    choices = [*sources.SOURCES, *_OTHER_FOLDERS]
    for name in names:
        if name not in choices:
            raise UnknownName("dataset to download", name, choices)
    if archives and (len(names) != 1 or names[0] not in sources.SOURCES):
        raise UserError("--archive goes with one image benchmark in --datasets.")
    if archive_folder and not archives:
        raise UserError("--archive_folder goes with --archive.")
    for archive in archives:
        if not archive.is_file():
            raise UserError(f"There is no archive at {archive}.")


def _install_other(name: str, data_dir: Path) -> Path:
    target = data_dir / _OTHER_FOLDERS[name]
    if not target.exists():
        with _scratch_folder(data_dir) as scratch:
            if name == "DemoDigits":
                shutil.copytree(demo_folder(), scratch / target.name)
            else:
                fetch.fetch_mnist(scratch, target)
            (scratch / target.name).rename(target)
    log.info(f"{name} is in {target}.")
    return target


def _install_benchmark(
    dataset: type[Benchmark], data_dir: Path, archives: Sequence[Path], archive_folder: str | None
) -> Path:
    is_already_there = not archives and _is_installed(dataset, data_dir)
    if not is_already_there:
        _install_images(dataset, data_dir, archives, archive_folder)
    index = _index(dataset, data_dir)
    for note in index.notes:
        log.warn(note)
    folder = index.domains[0].folder.parent
    verb = "is already" if is_already_there else "is"
    image_count = sum(map(len, index.domains))
    log.info(f"{dataset.__name__} {verb} in {folder}: {image_count:,} images in {len(index.classes)} classes.")
    if dataset.__name__ in sources.SPLIT_LISTS and not archives and not _has_official_split(dataset, data_dir):
        _install_split_lists(dataset, data_dir)
    return folder


def _install_images(
    dataset: type[Benchmark], data_dir: Path, archives: Sequence[Path], archive_folder: str | None
) -> None:
    """Installs the user's archives, or else the first source that works."""
    name = dataset.__name__
    downloads = data_dir / _WORK_FOLDER / name
    existing_homes = folders.subfolders_named(data_dir, dataset.FOLDERS[:1])
    home = existing_homes[0] if existing_homes else data_dir / dataset.FOLDERS[0]
    # Each attempt unpacks into the folder that it is given.
    attempts: dict[str, Callable[[Path], None]]
    if archives:
        attempts = {" and ".join(map(str, archives)): partial(_unpack_all, archives)}
    else:
        attempts = {
            str(source): partial(fetch.fetch_source, source, downloads, home) for source in sources.SOURCES[name]
        }
    message = [f"{name} could not be installed."]
    for description, unpack_into in attempts.items():
        log.info(f"{name}: trying {description}")
        try:
            with _scratch_folder(data_dir) as scratch:
                unpack_into(scratch / "unpacked")
                _move_into_place(dataset, scratch, home, archive_folder)
        except UserError as error:
            log.warn(str(error))
            message.append(f"  {description}: {error}")
        else:
            shutil.rmtree(downloads, ignore_errors=True)
            return
    if not archives:
        message.append(
            "Fetch the archives of one source in a browser, then run: python -m domainbed_ext.scripts.download "
            f"--data_dir {shlex.quote(str(data_dir))} --datasets {name} --archive FILE..."
        )
    raise UserError("\n".join(message))


def _unpack_all(archives: Sequence[Path], target: Path) -> None:
    for archive in archives:
        unpack.unpack_archive(archive, target)


def _move_into_place(dataset: type[Benchmark], scratch: Path, home: Path, archive_folder: str | None) -> None:
    """Checks the new folders together with those already in `home`, and moves them there. Nothing is replaced."""
    staged = scratch / "staged" / home.name
    staged.mkdir(parents=True)
    if home.is_dir():
        for existing in home.iterdir():
            (staged / existing.name).symlink_to(existing.resolve())
    arrange.arrange(dataset, scratch / "unpacked", staged, archive_folder)
    try:
        _index(dataset, staged.parent)
    except UserError as error:
        reason = error.expected if isinstance(error, NotDownloaded) else str(error).replace(f"{staged.parent}/", "")
        raise UserError(f"The archive does not hold {dataset.__name__}: {reason}") from None
    if not home.exists():
        staged.rename(home)
        return
    for new in staged.iterdir():
        if not new.is_symlink():
            new.rename(home / new.name)


def _install_split_lists(dataset: type[Benchmark], data_dir: Path) -> None:
    """Fetches the official split lists from their own source. They are kept only if they fit the images."""
    name = dataset.__name__
    target = dataset.list_folders(data_dir, {"split_dir": None}, LIST_FOLDERS[name])[0]
    try:
        if target.exists():
            raise UserError(f"{target} is in the way. Move it aside.")
        with _scratch_folder(data_dir) as scratch:
            staged = scratch / target.name
            staged.mkdir()
            for url in sources.SPLIT_LISTS[name]:
                fetch.fetch_file(url, staged / url.rpartition("/")[2])
            _index(dataset, data_dir, split="official", split_dir=str(staged))
            shutil.move(staged, target)
    except (UserError, OSError) as error:
        log.warn(f"{name} lacks its split lists, which --split official and the papers' recipes need: {error}")
    else:
        log.info(f"{name}'s split lists are in {target}.")


def _is_installed(dataset: type[Benchmark], data_dir: Path) -> bool:
    """Says whether all domains are there, and also the split lists if the dataset cannot be read without them."""
    try:
        dataset.copies(data_dir)
    except UserError:
        return False
    return not dataset.reads_lists({"split": "domainbed"}) or _has_official_split(dataset, data_dir)


def _has_official_split(dataset: type[Benchmark], data_dir: Path) -> bool:
    try:
        _index(dataset, data_dir, split="official")
    except UserError:
        return False
    return True


def _index(dataset: type[Benchmark], data_dir: Path, **settings: str) -> Index:
    """Returns the dataset's index, even if some listed files are missing."""
    hparams = hparam.defaults(dataset.hparam_space()) | {"allow_missing_files": True} | settings
    return dataset.build_index(str(data_dir), hparams)


@contextmanager
def _scratch_folder(data_dir: Path) -> Iterator[Path]:
    """Yields an empty folder on the data folder's own disk, so that moving something out of it is atomic."""
    folder = data_dir / _WORK_FOLDER / "scratch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
