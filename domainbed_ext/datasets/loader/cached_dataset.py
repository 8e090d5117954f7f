"""Opens a dataset's images from the cache, and reports the files that have a problem."""

from collections.abc import Sequence

from domainbed_ext.datasets import ImageDataset
from domainbed_ext.datasets.benchmarks.base import Benchmark
from domainbed_ext.datasets.images import other_types
from domainbed_ext.datasets.images.findings import check_images
from domainbed_ext.datasets.loader import image_cache
from domainbed_ext.datasets.loader.image_cache import CachedDomain
from domainbed_ext.datasets.sheets.parquet_tables import shown_path
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.utils.log import warn


def open_cache(dataset: ImageDataset, side: int) -> list[CachedDomain]:
    """Returns each domain's images at this size, whatever problems they have."""
    return image_cache.open_domains(type(dataset).__name__, dataset.index.domains, side, dataset.hparams)


def cached_images(dataset: ImageDataset, side: int, accepted: bool = False) -> list[CachedDomain]:
    """Returns each domain's images at this size. Warns of files with a problem, or raises UserError for them.

    With `accepted`, a run has already trained on these images, so how they are read is not questioned.
    """
    cached = open_cache(dataset, side)
    truncated, unreadable = problem_files(dataset, cached)
    if truncated:
        warn(f"Read {counted(len(truncated), 'truncated file')} as far as possible: {examples(truncated)}.")
    known_bad = [file for file in unreadable if dataset.is_known_bad(file)]
    if known_bad:
        warn(f"Left out, as Dassl does, a file that is broken in many copies of the dataset: {examples(known_bad)}.")
    unreadable = [file for file in unreadable if file not in known_bad]
    if unreadable:
        message = f"{counted(len(unreadable), 'file')} cannot be decoded: {examples(unreadable)}."
        if not dataset.hparams["skip_bad_files"]:
            raise UserError(
                f"""{message} Replace them, or pass --hparams '{{"skip_bad_files": true}}'. inspect_data lists all."""
            )
        warn(f"{message} They are left out.")
    if not accepted:
        check_reading(dataset, cached)
    return cached


def check_reading(dataset: ImageDataset, cached: Sequence[CachedDomain]) -> None:
    """Raises UserError if a domain's images may not have been read as they were meant."""
    hparams = dataset.hparams
    if not (isinstance(dataset, Benchmark) or hparams["skip_bad_files"]):
        other_types.refuse(dataset.index.unread, """--hparams '{"skip_bad_files": true}'""")
    if hparams["pixel_range"] and not any(images.findings.extremes for images in cached):
        warn('"pixel_range" has no effect: it is for files with more than 8 bits, and there is none.')
    # A published benchmark is read as DomainBed reads it, whatever pages or bands its files have.
    if isinstance(dataset, Benchmark):
        hparams = hparams | {"pages": [0], "alpha_band": "transparency"}
    sites = zip(dataset.index.domains, cached, strict=True)
    check_images({domain.name: images.findings for domain, images in sites}, hparams)


def problem_files(dataset: ImageDataset, cached: Sequence[CachedDomain]) -> tuple[list[str], list[str]]:
    """Lists the truncated files, and the unreadable ones with their causes."""
    truncated, unreadable = [], []
    for domain, images in zip(dataset.index.domains, cached, strict=True):
        truncated += [shown_path(domain.file(position)) for position in images.truncated]
        for position, cause in images.unreadable.items():
            unreadable.append(f"{shown_path(domain.file(position))} ({cause})")
    return truncated, unreadable
