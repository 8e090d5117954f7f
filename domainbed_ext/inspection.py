"""Inspects a dataset: its counts, problem files, near duplicates and contact sheets."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw, ImageFont
from tabulate import tabulate

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.datasets import ImageDataset, groups
from domainbed_ext.datasets.checks import copies, overlap
from domainbed_ext.datasets.domain_split import OnlyATarget, split_domain
from domainbed_ext.datasets.images import digests
from domainbed_ext.datasets.images.transform import Augmentation
from domainbed_ext.datasets.index import Domain, Part, Split
from domainbed_ext.datasets.loader import augment, cached_dataset
from domainbed_ext.datasets.loader.image_cache import CachedDomain
from domainbed_ext.datasets.sheets.parquet_tables import shown_path
from domainbed_ext.datasets.splits import make_splits
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.reporting.render.escape import csv_line, readable, spreadsheet
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.storage import outputs
from domainbed_ext.utils import files, log
from domainbed_ext.utils.text import visible

_SHEET_COLUMNS = 10
_SHEET_ROWS = 3
_MIN_TILE_SIDE = 96
# Unlike Pillow's own font, this one has accents, Greek and Cyrillic.
_FONT_FILE = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
_DUPLICATE_SETS_SHOWN = 10
_NOT_IN_FILE_NAMES = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|]')
_PROBLEM_DESCRIPTIONS = {
    "missing": "absent, though listed",
    "unreadable": "unreadable",
    "truncated": "truncated, and read as far as possible",
    "two_labels": "with the same content under different labels",
}


@dataclass(repr=False)
class DataInspection:
    """What `inspect_data` has found. Printed, it is the command's report.

    Attributes:
        domains: A row for each domain, with the columns `images`, `published`, `train`, `validation` and `test`. The
            last three are the sizes of the first trial's split, and `test` holds when the domain is the target.
        classes: The number of images, with a row for each class and a column for each domain.
        problem_files: The files that are `missing`, `unreadable`, `truncated`, or have `two_labels`.
        near_duplicates: A row for each image that has a copy. Copies of one image share a `set`.
        warnings: Why training would refuse the images or their split, and what the domains share with one another.
        is_trainable: Whether training would accept the data under the same hyperparameters.
        fingerprint: The hash of the images' content that runs record.
        contact_sheets: A PNG file for each domain.
    """

    title: str
    split: str
    domains: pd.DataFrame
    classes: pd.DataFrame
    problem_files: dict[str, list[str]]
    near_duplicates: pd.DataFrame
    near_duplicates_file: Path | None
    warnings: list[str]
    is_trainable: bool
    fingerprint: str
    contact_sheets: list[Path]
    is_augmented: bool

    def __repr__(self) -> str:
        lines = [self.title, "", self._domain_table(), "", self._class_table(), ""]
        lines += self._problem_lines() + self._duplicate_lines()
        if self.domains["published"].notna().all():
            are_published = (self.domains["images"] == self.domains["published"]).all()
            lines.append(f"The counts {'are' if are_published else 'differ from'} the published ones.")
        lines.append(f"Fingerprint: {self.fingerprint}")
        second_version = "as training transforms it" if self.is_augmented else "once more, because augmentation is off"
        lines.append(
            f"Contact sheets are in {self.contact_sheets[0].parent}. Below its class, each image is shown as it is "
            f"scored, and then {second_version}."
        )
        return "\n".join(lines)

    def _domain_table(self) -> str:
        counts = self.domains.to_numpy(dtype=object, na_value=None)
        rows = [[f"{env} {visible(name)}", *counts[env]] for env, name in enumerate(self.domains.index)]
        rows.append(["all", *(None if None in column else sum(column) for column in counts.T.tolist())])
        headers = ["Domain", "Images", "Published", f"Train ({self.split} split)", "Validation", "Test, as the target"]
        return tabulate(rows, headers, intfmt=",", missingval="n/a")

    def _class_table(self) -> str:
        rows = [[visible(name), *counts] for name, *counts in self.classes.itertuples()]
        return tabulate(rows, ["Class", *map(visible, self.classes.columns)], intfmt=",", disable_numparse=[0])

    def _problem_lines(self) -> list[str]:
        lines = []
        for kind, problem_files in self.problem_files.items():
            if problem_files:
                lines.append(f"{counted(len(problem_files), 'file')} {_PROBLEM_DESCRIPTIONS[kind]}:")
                lines += [f"  {visible(file)}" for file in problem_files]
        if not lines and self.is_trainable:
            lines.append("No problem files.")
        return lines + [f"Warning: {visible(warning)}" for warning in self.warnings]

    def _duplicate_lines(self) -> list[str]:
        if self.near_duplicates.empty:
            return ["No near duplicates."]
        sets = self.near_duplicates.groupby("set")
        count = counted(sets.ngroups, "set")
        lines = [f"{count} of near duplicates, all listed in {self.near_duplicates_file}:"]
        for _, rows in itertools.islice(sets, _DUPLICATE_SETS_SHOWN):
            described = [f"{copy.path} ({copy.domain}, {copy.split})" for copy in rows.itertuples()]
            lines.append(f"  {visible(examples(described))}")
        return lines


def inspect_dataset(name: str, data_dir: str | None, overrides: Hparams, output_dir: Path) -> DataInspection:
    """Inspects a dataset, and writes its contact sheets and the list of its near duplicates."""
    dataset_class = datasets.get_dataset_class(name)
    if not issubclass(dataset_class, ImageDataset):
        raise UserError(f"{name} is not read from image files by this package, so there are none to inspect.")
    dataset_class.check_output_dir(data_dir, output_dir)
    hparams = hparams_registry.resolve("ERM", name, 0, 0, datasets.with_implied_hparams(name, data_dir, overrides))
    # Missing files are reported with the other problems, and do not stop the report.
    dataset = dataset_class(data_dir, [], hparams | {"allow_missing_files": True})
    index = dataset.index
    contact_sheets = [
        output_dir / f"{name}_{env}_{_NOT_IN_FILE_NAMES.sub('_', domain.name)[:50]}.png"
        for env, domain in enumerate(index.domains)
    ]
    duplicates_file = output_dir / f"{name}_near_duplicates.csv"
    outputs.check([*contact_sheets, duplicates_file], index.files())
    only_targets = [env for env in range(len(dataset)) if _is_only_a_target(dataset, env)]

    cached = cached_dataset.open_cache(dataset, hparams["image_size"])
    truncated, unreadable = cached_dataset.problem_files(dataset, cached)
    errors = _contrast_errors(dataset, cached)
    accepts_missing = hparams["allow_missing_files"] or not index.absent
    accepts_unreadable = hparams["skip_bad_files"] or all(map(dataset.is_known_bad, unreadable))

    source_splits = [_split_of_first(0)] * len(dataset)
    try:
        splits = make_splits(dataset, TrainArgs(test_envs=only_targets), hparams)
        source_splits = [_split_of_first(0) if env in only_targets else split for env, split in enumerate(splits)]
    except UserError as error:
        errors.append(str(error))

    signatures = np.concatenate([images.signatures for images in cached])
    sets = groups.related_sets(index.domains, signatures if hparams.get("find_copies") else None)
    duplicates = _near_duplicates(dataset, signatures, source_splits)
    _write_duplicates(duplicates, duplicates_file)
    for path, domain, images in zip(contact_sheets, index.domains, cached, strict=True):
        with files.atomic_file(path) as file:
            _contact_sheet(images, domain.labels, index.classes, hparams).save(file, "PNG")
    return DataInspection(
        title=dataset.title(data_dir),
        split=hparams["split"],
        domains=_domain_counts(dataset, source_splits, sets),
        classes=_class_counts(dataset),
        problem_files={
            "missing": index.absent,
            "unreadable": unreadable,
            "truncated": truncated,
            "two_labels": overlap.under_two_labels(index),
        },
        near_duplicates=duplicates,
        near_duplicates_file=None if duplicates.empty else duplicates_file,
        warnings=errors + _overlap_warnings(dataset),
        is_trainable=accepts_missing and accepts_unreadable and not errors,
        fingerprint=digests.content_fingerprint(index, with_parts=hparams["split"] == "official"),
        contact_sheets=contact_sheets,
        is_augmented=hparams["data_augmentation"],
    )


def _first_split(dataset: ImageDataset, env: int, is_target: bool, sets: np.ndarray | None = None) -> Split:
    """Returns a domain's own split in the first trial."""
    return split_domain(dataset, env, is_target, dataset.hparams["split"], 0, TrainArgs.holdout_fraction, sets=sets)


def _split_of_first(count: int) -> Split:
    """Returns a split that has the first `count` images in `inner`, and no others."""
    return Split(inner=np.arange(count), out=np.arange(0), unlabeled=np.arange(0))


def _is_only_a_target(dataset: ImageDataset, env: int) -> bool:
    try:
        _first_split(dataset, env, is_target=False)
    except OnlyATarget as error:
        log.warn(str(error))
        return True
    return False


def _domain_counts(dataset: ImageDataset, source_splits: Sequence[Split], sets: Sequence[np.ndarray]) -> pd.DataFrame:
    counts = {
        "images": [len(domain) for domain in dataset.index.domains],
        "published": dataset.PUBLISHED_COUNTS or None,
        "train": [len(split.inner) for split in source_splits],
        "validation": [len(split.out) for split in source_splits],
        "test": [len(_first_split(dataset, env, is_target=True, sets=sets[env]).inner) for env in range(len(dataset))],
    }
    return pd.DataFrame(counts, index=_domain_names(dataset), dtype="Int64")


def _class_counts(dataset: ImageDataset) -> pd.DataFrame:
    index = dataset.index
    counts = np.stack([np.bincount(domain.labels, minlength=len(index.classes)) for domain in index.domains], axis=1)
    return pd.DataFrame(counts, pd.Index(index.classes, dtype=object, name="class"), _domain_names(dataset))


def _domain_names(dataset: ImageDataset) -> pd.Index:
    # pandas' own type for text cannot hold the names of folders that are not UTF-8.
    return pd.Index([domain.name for domain in dataset.index.domains], dtype=object, name="domain")


def _contrast_errors(dataset: ImageDataset, cached: Sequence[CachedDomain]) -> list[str]:
    try:
        cached_dataset.check_reading(dataset, cached)
    except UserError as error:
        return [str(error)]
    return []


def _overlap_warnings(dataset: ImageDataset) -> list[str]:
    """Returns the warnings for each domain as the target, with all images of the others as its sources."""
    index = dataset.index
    if len(index.domains) < 2:
        return []
    whole_domains = [_split_of_first(len(domain)) for domain in index.domains]
    warnings = []
    for env, domain in enumerate(index.domains):
        copied, unseen = overlap.target_overlap(index, whole_domains, [env])
        # A run that finds the copies leaves them out of its sources.
        copied_count = 0 if dataset.hparams.get("find_copies") else copied[env]
        warnings += overlap.describe(domain.name, len(domain), copied_count, unseen[env])
    return warnings


def _near_duplicates(dataset: ImageDataset, signatures: np.ndarray, source_splits: Sequence[Split]) -> pd.DataFrame:
    """Returns a row for each image that has a copy, with its side in the first trial."""
    domains = dataset.index.domains
    first_copy = copies.number_copies(signatures, digests.all_digests(domains))
    has_copies = np.bincount(first_copy) > 1
    set_numbers = np.where(has_copies, has_copies.cumsum(), 0)[first_copy]
    rows = []
    for domain, numbers, split in zip(domains, groups.by_domain(set_numbers, domains), source_splits, strict=True):
        sides = _side_names(split, domain)
        for position in np.flatnonzero(numbers).tolist():
            label = dataset.class_names[domain.labels[position]]
            rows.append((numbers[position], domain.name, sides[position], label, shown_path(domain.file(position))))
    rows.sort(key=lambda row: row[0])
    return pd.DataFrame(rows, columns=["set", "domain", "split", "label", "path"], dtype=object).astype({"set": int})


def _side_names(split: Split, domain: Domain) -> np.ndarray:
    """Returns "train", "val", "test" or "unused" for each of a source's images."""
    sides = np.where(domain.parts == Part.TEST, "test", "unused").astype(object)
    sides[split.inner] = "train"
    sides[split.out] = "val"
    return sides


def _write_duplicates(duplicates: pd.DataFrame, path: Path) -> None:
    """Writes the list of near duplicates, or removes an earlier one if there are none now."""
    if duplicates.empty:
        path.unlink(missing_ok=True)
        return
    lines = [duplicates.columns, *duplicates.itertuples(index=False)]
    files.write_text(path, "".join(csv_line(map(spreadsheet, line)) for line in lines))


def _spread_over_classes(labels: np.ndarray, count: int) -> np.ndarray:
    """Returns the positions of `count` images, of which each class has the same share, however rare it is."""
    present = np.unique(labels)
    chosen, shares = np.unique(present[np.arange(count) * len(present) // count], return_counts=True)
    positions = []
    for label, share in zip(chosen, shares, strict=True):
        members = np.flatnonzero(labels == label)
        positions.append(members[np.arange(share) * len(members) // share])
    return np.concatenate(positions)


def _contact_sheet(
    cached: CachedDomain, labels: np.ndarray, class_names: Sequence[str], hparams: Hparams
) -> Image.Image:
    """Returns a grid of images, each below the name of its class and above one sample of the training transform."""
    positions = _spread_over_classes(labels, _SHEET_COLUMNS * _SHEET_ROWS)
    pixels = torch.from_numpy(cached.read(positions))
    plain = transformed = augment.to_unit_range(pixels)
    if hparams["data_augmentation"]:
        draws = augment.draw(np.random.default_rng(0), cached.original_sizes[positions], Augmentation.of(hparams))
        transformed = augment.augment(pixels, torch.from_numpy(draws), cached.side)
    pairs = (255 * torch.cat([plain, transformed], dim=2)).round().byte().permute(0, 2, 3, 1).numpy()

    side = cached.side * max(1, _MIN_TILE_SIDE // cached.side)
    line = max(12, side // 10)
    font = ImageFont.truetype(_FONT_FILE, line)
    width, height = side + line // 2, 2 * (side + line)
    sheet = Image.new("RGB", (_SHEET_COLUMNS * width, _SHEET_ROWS * height), "gainsboro")
    for number, (pair, label) in enumerate(zip(pairs, labels[positions], strict=True)):
        row, column = divmod(number, _SHEET_COLUMNS)
        left, top = column * width + line // 4, row * height + 2 * line
        sheet.paste(Image.fromarray(pair).resize((side, 2 * side), Image.Resampling.NEAREST), (left, top))
        caption = _shortened(readable(class_names[label]), font, side)
        ImageDraw.Draw(sheet).text((left, top - 2), caption, "black", font, anchor="ld")
    return sheet


def _shortened(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    """Returns a text that fits the width. Its middle goes, because the names of classes often differ at their end."""
    kept = len(text) // 2
    while font.getlength(text) > width:
        kept -= 1
        text = f"{text[:kept]}…{text[len(text) - kept :]}"
    return text
