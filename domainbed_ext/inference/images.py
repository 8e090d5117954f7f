"""Turns the images that a command is given into batches, with the checks that training applies."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from domainbed_ext.datasets.folders import SPLIT_FOLDERS, files_below
from domainbed_ext.datasets.images import decoding, reading
from domainbed_ext.datasets.images.decoding import Decoded
from domainbed_ext.datasets.images.findings import Findings, check_images
from domainbed_ext.datasets.images.reading import Reading
from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.listing import ImageList, Place, list_images
from domainbed_ext.datasets.loader.augment import to_unit_range
from domainbed_ext.datasets.sheets.parquet_tables import shown_path
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.inference.model import TrainedModel, note_image
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.training.speed import optimize
from domainbed_ext.utils.log import warn

# Fewer images than this may all be dark by chance, so a subfolder with fewer is not checked as a site of its own.
_LEAST_SITE_SIZE = 8
# When the first images look misread, so many of each site are decoded to settle it.
_SURVEY_SIZE = 500
# The images so far are checked whenever their number has grown by this factor.
_CHECK_GROWTH = 1.1


@dataclass
class ImageSet:
    """Images to score: files, or PIL images.

    Attributes:
        name: What messages call the set.
        paths: The path of each file. A PIL image has a name such as "image 3" here.
        sites: The name of each image's site. Sites may differ in how their files are read, and are checked apart.
        in_memory: The PIL images, if the set has no files.
        listing: The sheets and folders that the files were found in, if they have no labels.
    """

    name: str
    paths: Sequence[str]
    sites: Sequence[str]
    in_memory: Sequence[Image.Image] | None = None
    listing: ImageList | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def input_files(self) -> Iterator[str]:
        """Yields the images and sheets that the set was listed from."""
        if self.listing is not None:
            yield from self.listing.index.files()

    def decode(self, positions: Sequence[int], model: TrainedModel, options: ScoringOptions) -> dict[int, Decoded]:
        """Returns the image at each of these positions, as the model reads it."""
        by_reading = defaultdict(list)
        for position in positions:
            by_reading[Reading.of(model.hparams, self.sites[position], options)].append(position)
        side = model.input_shape[-1]
        decoded: dict[int, Decoded] = {}
        for how, chosen in by_reading.items():
            if self.in_memory is None:
                images = list(decoding.decode_all(Path(), [self.paths[position] for position in chosen], side, how))
            else:
                images = [decoding.decode_image(self.in_memory[position], side, how) for position in chosen]
            decoded.update(zip(chosen, images, strict=True))
        return decoded

    def with_answers(self, positions: Sequence[int], answers: Mapping[str, Any]) -> pd.DataFrame:
        """Returns the user's rows with a column for each kind of answer. PIL images get a row each, in their order."""
        if self.listing is not None:
            return self.listing.with_answers(positions, answers)
        return pd.DataFrame(answers, index=positions).reindex(range(len(self)))


def list_unlabelled(given: Any, model: TrainedModel, options: ScoringOptions) -> ImageSet:
    """Returns the images of one or several files, folders, sheets and DataFrames, or else of PIL images."""
    items = as_list(given)
    if not items:
        raise UserError("`images` is empty.")
    are_in_memory = [isinstance(item, Image.Image) for item in items]
    if all(are_in_memory):
        name = "the PIL images"
        return ImageSet(name, [f"image {number}" for number in range(len(items))], [name] * len(items), in_memory=items)
    if any(are_in_memory):
        raise UserError("`images` mixes PIL images with paths or tables. Give one kind at a time.")
    listing = list_images(items, options, trained=model.hparams)
    name = short_name(items)
    site_of_file: dict[str, str] = {}
    for item in items:
        if isinstance(item, str | os.PathLike) and os.path.isdir(item):
            site_of_file |= _sites_in_folder(Path(item), str(item) if len(items) > 1 else name, model.class_names)
    sites = [model.site_of(path) or site_of_file.get(path, name) for path in listing.paths]
    return ImageSet(name, listing.paths, sites, listing=listing)


def _sites_in_folder(folder: Path, name: str, class_names: Sequence[str]) -> dict[str, str]:
    """Returns the site of each file below a folder. Its subfolders are sites, unless they are classes or splits."""
    subfolder_of = {file.path: prefix.partition("/")[0] for prefix, file in files_below(folder)}
    subfolders = [subfolder for subfolder, size in Counter(subfolder_of.values()).items() if size >= _LEAST_SITE_SIZE]
    are_sites = {*map(name_key, class_names), *SPLIT_FOLDERS}.isdisjoint(map(name_key, subfolders))
    sites = {subfolder: os.path.join(name, subfolder) for subfolder in subfolders if subfolder and are_sites}
    return {path: sites.get(subfolder, name) for path, subfolder in subfolder_of.items()}


def short_name(places: Sequence[Place]) -> str:
    """Returns what reports and calibrations call some places. It leaves out their folders, which may be private."""
    names = ["the DataFrame" if isinstance(place, pd.DataFrame) else Path(place).resolve().name for place in places]
    return examples(names)


def as_list(given: Any) -> list[Any]:
    """Returns the items of a collection, or a list of the one place or image that was given."""
    if isinstance(given, np.ndarray | Tensor) and given.ndim > 1:
        raise UserError(
            "`images` takes paths, DataFrames or PIL images. For an array of pixels, use load_model(...).predict."
        )
    is_collection = hasattr(given, "__iter__") and not isinstance(given, str | bytes | pd.DataFrame)
    return list(given) if is_collection else [given]


class ImageChecker:
    """Refuses what training refuses: files that cannot be decoded, and images that may not be read as they were meant.

    It gathers its findings over all sites, so that one message can name the settings for all of them.
    """

    def __init__(self, models: Sequence[TrainedModel], options: ScoringOptions, sets: Sequence[ImageSet]) -> None:
        self.options = options
        self._sets = sets
        self._flags_blank_frames = any(model.flags_unfamiliar for model in models)
        self._next_early_check: float = 1
        # The members of an ensemble may differ in how they read images. One model stands for each way.
        self.readers = {_input_format(model): model for model in models}
        self._findings: dict[str, dict[str, Findings]] = {key: defaultdict(Findings) for key in self.readers}
        self._accepted = 0
        self._truncated: list[str] = []
        self._unreadable: list[str] = []
        if not options.skip_bad_files:
            self._refuse_bad_headers(models[0])

    def _refuse_bad_headers(self, model: TrainedModel) -> None:
        """Raises if a file does not even open as an image, which shows without decoding the others."""
        bad_files = []
        for images in self._sets:
            if images.in_memory is None:
                with decoding.truncated_files(allowed=True):
                    suspects = [position for position, path in enumerate(images.paths) if not _opens(path)]
                decoded = images.decode(suspects, model, self.options)
                bad_files += [
                    (shown_path(images.paths[at]), image.problem)
                    for at, image in decoded.items()
                    if image.pixels is None
                ]
        if bad_files:
            raise _undecodable(*bad_files[0], others=[path for path, _ in bad_files[1:]])

    def accepts(self, path: str, site: str, versions: Mapping[str, Decoded]) -> bool:
        """Says whether an image was decoded for every reader. It raises for a bad one, unless those are skipped."""
        for version in versions.values():
            if version.pixels is not None:
                continue
            if not self.options.skip_bad_files:
                raise _undecodable(path, version.problem)
            self._unreadable.append(path)
            return False
        if any(version.problem for version in versions.values()):
            self._truncated.append(path)
        for key, version in versions.items():
            note_image(self._findings[key][site], os.path.basename(path), version, self._flags_blank_frames)
        self._accepted += 1
        return True

    def check_early(self) -> None:
        """Raises if the images so far look misread and a sample of every site confirms it, to spare the scoring."""
        if self._accepted < self._next_early_check:
            return
        self._next_early_check = _CHECK_GROWTH * self._accepted
        try:
            self._check(self._findings, is_final=False)
        except UserError:
            self._next_early_check = 2 * max(_SURVEY_SIZE, self._accepted)
        else:
            return
        self._check({key: self._survey(model) for key, model in self.readers.items()}, is_final=False)

    def _survey(self, model: TrainedModel) -> dict[str, Findings]:
        """Returns the findings on a sample of each site, which is at least as large as what was read so far."""
        findings: dict[str, Findings] = defaultdict(Findings)
        for images in self._sets:
            sizes: Counter[str] = Counter()
            sample = []
            for position in _shuffled(images):
                sizes[images.sites[position]] += 1
                if sizes[images.sites[position]] <= max(_SURVEY_SIZE, self._accepted):
                    sample.append(position)
            for start in range(0, len(sample), _SURVEY_SIZE):
                for position, image in images.decode(sample[start : start + _SURVEY_SIZE], model, self.options).items():
                    name = os.path.basename(shown_path(images.paths[position]))
                    note_image(findings[images.sites[position]], name, image, self._flags_blank_frames)
        return findings

    def _check(self, findings: Mapping[str, Mapping[str, Findings]], is_final: bool = True) -> None:
        for key, model in self.readers.items():
            check_images(findings[key], model.hparams, self.options, warns=is_final)

    def finish(self) -> None:
        """Reports the problem files, and raises if the images as a whole cannot be used."""
        if self._truncated:
            count = counted(len(self._truncated), "truncated file")
            warn(f"Read {count} as far as possible: {examples(sorted(self._truncated))}.")
        if self._unreadable:
            count = counted(len(self._unreadable), "file")
            warn(f"Left out {count} that cannot be decoded: {examples(sorted(self._unreadable))}.")
            if not self._accepted:
                raise UserError("None of the images can be decoded.")
        self._check(self._findings)


def _opens(path: str) -> bool:
    """Says whether a file has the header of an image."""
    if not os.path.isfile(path):  # a named pipe would block for ever
        return False
    try:
        Image.open(path).close()
    except Exception:  # each of Pillow's codecs has its own types
        return False
    return True


def _undecodable(path: str, problem: str, others: Sequence[str] = ()) -> UserError:
    more = f", nor can {counted(len(others), 'other file')}: {examples(others, 3)}" if others else ""
    return UserError(f"{path} cannot be decoded ({problem}){more}. To leave such files out, give --skip_bad_files.")


def shuffled_batches(
    images: ImageSet, models: Sequence[TrainedModel], checker: ImageChecker
) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Yields each batch's input for every model, and the positions of its images. It holds one batch at a time.

    The order is a seeded shuffle, as that of a run's splits is. Folders and sheets are usually sorted by class, and a
    `predict` that depends on its batch would do worse on batches of one class than it did in its run.
    """
    for model in models:
        model.check_reads_files()
    device = models[0].device
    batch_size = min(optimize.evaluation_batch_size(model.algorithm, model.input_shape, device) for model in models)
    order = _shuffled(images)

    for start in range(0, len(order), batch_size):
        positions = order[start : start + batch_size]
        decoded = {key: images.decode(positions, model, checker.options) for key, model in checker.readers.items()}
        accepted = []
        for position in positions:
            versions = {key: batch[position] for key, batch in decoded.items()}
            if checker.accepts(shown_path(images.paths[position]), images.sites[position], versions):
                accepted.append(position)
        if start + batch_size < len(order):
            checker.check_early()
        if accepted:
            inputs = [_as_input(decoded[_input_format(model)], accepted, device) for model in models]
            yield inputs, torch.tensor(accepted)


def _shuffled(images: ImageSet) -> list[int]:
    return np.random.default_rng(0).permutation(len(images)).tolist()


def _input_format(model: TrainedModel) -> str:
    """Returns a key that is equal for models which read images in the same way."""
    return repr([model.input_shape, *map(model.hparams.get, reading.NAMES)])


def _as_input(images: Mapping[int, Decoded], positions: Sequence[int], device: torch.device) -> Tensor:
    pixels = np.array([images[position].pixels for position in positions])
    return to_unit_range(torch.from_numpy(pixels).to(device))
