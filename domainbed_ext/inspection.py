"""`inspect_data`: counts, problem files, near duplicates and contact sheets."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tabulate import tabulate
from torch import Tensor

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.datasets import ImageDataset
from domainbed_ext.datasets.checks import near_duplicates, overlap
from domainbed_ext.datasets.images import digests
from domainbed_ext.datasets.loader import augment, batches, image_cache
from domainbed_ext.datasets.splits import OnlyATarget, Split, split_domain
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.reporting.render.escape import csv_line, spreadsheet
from domainbed_ext.runs import outputs
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.utils import files, log
from domainbed_ext.utils.progress import progress
from domainbed_ext.utils.text import visible

_SHEET_COLUMNS = 10
_SHEET_ROWS = 3
_MIN_TILE = 96
_HASHED_AT_ONCE = 64
_NOT_IN_FILE_NAMES = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|]')


def inspect(name: str, data_dir: str | None, overrides: Hparams, output_dir: Path) -> bool:
    """Logs the report, and returns whether training would accept the data."""
    dataset_class = datasets.get_dataset_class(name)
    if not issubclass(dataset_class, ImageDataset):
        raise UserError(f"{name} is made in memory, and has no image files to inspect.")
    dataset_class.check_output_dir(data_dir, output_dir)
    hparams = hparams_registry.resolve("ERM", name, 0, 0, datasets.with_implied(name, data_dir, overrides))
    # Absent files are reported with the other problems, in place of stopping the report.
    dataset = dataset_class(data_dir, [], hparams | {"allow_missing_files": True})
    names = [_NOT_IN_FILE_NAMES.sub("_", domain.name)[:50] for domain in dataset.index.domains]
    sheets = [output_dir / f"{name}_{env}_{domain}.png" for env, domain in enumerate(names)]
    copies_file = output_dir / f"{name}_near_duplicates.csv"
    outputs.check([*sheets, copies_file], dataset.index.files())
    log.info(f"{dataset.title(data_dir)}\n\n{_domain_table(dataset)}\n\n{_class_table(dataset)}\n")
    cached = batches.open_cache(dataset, hparams["image_size"])
    truncated, unreadable = batches.problem_files(dataset, cached)
    meaningless = _without_contrast(dataset, cached)
    problems = {
        "absent, though listed": dataset.index.absent,
        "unreadable": unreadable,
        "truncated, and read as far as possible": truncated,
        "with the same content under different labels": overlap.under_two_labels(dataset.index),
    }
    for kind, found in problems.items():
        if found:
            log.info("\n  ".join([f"{counted(len(found), 'file')} {kind}:", *map(visible, found)]))
    if not any(problems.values()) and not meaningless:
        log.info("No problem files.")
    for problem in [*meaningless, *_overlaps(dataset)]:
        log.warn(problem)
    _report_near_duplicates(dataset, cached, copies_file)
    if dataset.PUBLISHED_COUNTS:
        same = [len(domain) for domain in dataset.index.domains] == dataset.PUBLISHED_COUNTS
        log.info("The counts are the published ones." if same else "The counts differ from the published ones.")
    log.info(f"Fingerprint: {digests.content_fingerprint(dataset.index, hparams['split'] == 'official')}")
    for path, pixels in zip(sheets, cached, strict=True):
        with files.atomic_file(path) as file:
            _contact_sheet(pixels, hparams["data_augmentation"]).save(file, "PNG")
    second = (
        "the training transform of the row above" if hparams["data_augmentation"] else "the same: augmentation is off"
    )
    log.info(f"Contact sheets are in {output_dir}. Odd rows are plain, and even rows {second}.")
    return all(map(dataset.is_known_bad, unreadable)) and not (dataset.index.absent or meaningless)


def _without_contrast(dataset: ImageDataset, cached: Sequence[image_cache.CachedDomain]) -> list[str]:
    try:
        batches.check_contrast(dataset, cached)
    except UserError as error:
        return [str(error)]
    return []


def _overlaps(dataset: ImageDataset) -> list[str]:
    """With each domain as the target, and all images of the rest as its sources."""
    index, none = dataset.index, np.arange(0)
    whole = [Split(np.arange(len(domain)), none, none) for domain in index.domains]
    found = []
    for env, domain in enumerate(index.domains if len(whole) > 1 else ()):
        copied, unseen = overlap.of_targets(index, whole, [env])
        found += overlap.describe(domain.name, len(domain), copied[env], unseen[env])
    return found


def _report_near_duplicates(dataset: ImageDataset, cached: Sequence[image_cache.CachedDomain], path: Path) -> None:
    """Those that lie in two domains, or on both sides of the first trial's split."""
    domains = dataset.index.domains
    readable = [np.setdiff1d(np.arange(len(d)), list(own.unreadable)) for d, own in zip(domains, cached, strict=True)]
    chunks = (
        own.read(positions[start : start + _HASHED_AT_ONCE])
        for own, positions in zip(cached, readable, strict=True)
        for start in range(0, len(positions), _HASHED_AT_ONCE)
    )
    images = progress("Hashing", " images", itertools.chain.from_iterable(chunks), total=sum(map(len, readable)))
    found = near_duplicates.groups(near_duplicates.hashes(images))
    env_of, position_of = np.repeat(np.arange(len(domains)), list(map(len, readable))), np.concatenate(readable)
    sides = [_sides(dataset, env) for env in range(len(domains))] if found else []
    crossing = []
    for members in found:
        places = zip(env_of[members].tolist(), position_of[members].tolist(), strict=True)
        rows = [
            (
                domains[env].name,
                sides[env][at],
                dataset.class_names[domains[env].labels[at]],
                str(domains[env].file(at)),
            )
            for env, at in places
        ]
        crossing += [rows] * (len({row[:2] for row in rows}) > 1)
    if not crossing:
        log.info("No near duplicates across domains or splits.")
        path.unlink(missing_ok=True)
        return
    lines = [
        ("set", "domain", "split", "label", "path"),
        *((n, *r) for n, rows in enumerate(crossing, 1) for r in rows),
    ]
    files.write_text(path, "".join(csv_line(map(spreadsheet, line)) for line in lines))
    shown = [examples([f"{file} ({domain}, {side})" for domain, side, _, file in rows]) for rows in crossing[:10]]
    heading = f"{counted(len(crossing), 'set')} of near duplicates across domains or splits, all listed in {path}:"
    log.info("\n  ".join([heading, *map(visible, shown)]))


def _sides(dataset: ImageDataset, env: int) -> np.ndarray:
    sides = np.full(len(dataset.index.domains[env]), "test", object)
    with suppress(OnlyATarget):
        split = split_domain(dataset, env, False, dataset.hparams["split"], 0, TrainArgs.holdout_fraction)
        sides[split.inner], sides[split.out] = "train", "val"
    return sides


def _domain_table(dataset: ImageDataset) -> str:
    protocol = dataset.hparams["split"]
    rows = []
    for env, domain in enumerate(dataset.index.domains):
        source = target = split_domain(dataset, env, True, protocol, 0, TrainArgs.holdout_fraction)
        try:
            source = split_domain(dataset, env, False, protocol, 0, TrainArgs.holdout_fraction)
        except OnlyATarget as cause:
            log.warn(str(cause))
            source = source.without(range(len(domain)))
        published = dataset.PUBLISHED_COUNTS[env] if dataset.PUBLISHED_COUNTS else None
        rows.append(
            [
                f"{env} {visible(domain.name)}",
                len(domain),
                published,
                len(source.inner),
                len(source.out),
                len(target.inner),
            ]
        )
    totals = [None if None in column else sum(column) for column in list(zip(*rows, strict=True))[1:]]
    headers = ["Domain", "Images", "Published", f"Train ({protocol} split)", "Validation", "Test, as the target"]
    return tabulate([*rows, ["all", *totals]], headers, intfmt=",", missingval="n/a")


def _class_table(dataset: ImageDataset) -> str:
    index = dataset.index
    counts = np.stack([np.bincount(domain.labels, minlength=len(index.classes)) for domain in index.domains], axis=1)
    rows = [[visible(name), *row] for name, row in zip(index.classes, counts.tolist(), strict=True)]
    return tabulate(
        rows, ["Class", *(visible(domain.name) for domain in index.domains)], intfmt=",", disable_numparse=[0]
    )


def _contact_sheet(cached: image_cache.CachedDomain, augmented: bool) -> Image.Image:
    """Images from across the classes, each above one sample of the training transform."""
    count = _SHEET_COLUMNS * _SHEET_ROWS
    positions = np.linspace(0, len(cached.original_sizes) - 1, count).round().astype(int)
    pixels = torch.from_numpy(cached.read(positions))
    plain = augment.to_unit_range(pixels)
    draws = torch.from_numpy(augment.draw(np.random.default_rng(0), cached.original_sizes[positions]))
    tiles: Tensor = torch.stack([plain, augment.augment(pixels, draws, cached.side) if augmented else plain])
    grid = torch.nn.functional.pad(tiles, (1, 1, 1, 1), value=1).unflatten(1, (_SHEET_ROWS, _SHEET_COLUMNS))
    sheet = grid.permute(1, 0, 4, 2, 5, 3).flatten(0, 2).flatten(1, 2)
    image = Image.fromarray((255 * sheet).round().byte().numpy())
    zoom = max(1, _MIN_TILE // cached.side)
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
