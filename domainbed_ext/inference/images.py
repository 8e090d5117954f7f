"""Turns the images that a command is given into batches, with the checks that training applies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from domainbed_ext.datasets.images import decoding
from domainbed_ext.datasets.images.decoding import Decoded
from domainbed_ext.datasets.listing import ImageList, Place, list_images
from domainbed_ext.datasets.loader.augment import to_unit_range
from domainbed_ext.datasets.loader.contrast import Contrast
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.training.speed import optimize
from domainbed_ext.utils.log import warn


@dataclass
class ImageSet:
    """Images to score: files, or PIL images.

    Attributes:
        name: What messages call the set.
        paths: The path of each file. A PIL image has a name such as "image 3" here.
        in_memory: The PIL images, if the set has no files.
        listing: The sheets and folders that the files were found in, if they have no labels.
    """

    name: str
    paths: Sequence[str]
    in_memory: Sequence[Image.Image] | None = None
    listing: ImageList | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def input_files(self) -> Iterator[str]:
        """Yields the images and sheets that the set was listed from."""
        if self.listing is not None:
            yield from self.listing.index.files()

    def decode(self, positions: Sequence[int], side: int, pixel_range: Sequence[float] | None) -> list[Decoded]:
        """Decodes the images at these positions, and resizes them to side x side."""
        if self.in_memory is not None:
            return [decoding.decode_image(self.in_memory[position], side, pixel_range) for position in positions]
        return list(decoding.decode_all(Path(), [self.paths[position] for position in positions], side, pixel_range))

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
        return ImageSet("the PIL images", [f"image {number}" for number in range(len(items))], in_memory=items)
    if any(are_in_memory):
        raise UserError("`images` mixes PIL images with paths or tables. Give one kind at a time.")
    listing = list_images(items, options, trained=model.hparams)
    return ImageSet(short_name(items), listing.paths, listing=listing)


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


class _InputFormat(NamedTuple):
    """How images are decoded for one model. The members of an ensemble may differ in it."""

    side: int
    pixel_range: tuple[float, ...] | None


def pixel_range_for(model: TrainedModel, options: ScoringOptions) -> tuple[float, ...] | None:
    """Returns the range of values in which images of more than 8 bits are read, or None for the default."""
    pixel_range = options.pixel_range or model.hparams["pixel_range"]
    return tuple(pixel_range) if pixel_range else None


def shuffled_batches(
    images: ImageSet, models: Sequence[TrainedModel], options: ScoringOptions
) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Yields each batch's input for every model, and the positions of its images. It holds one batch at a time.

    The order is a seeded shuffle, as that of a run's splits is. Folders and sheets are usually sorted by class, and a
    `predict` that depends on its batch would do worse on batches of one class than it did in its run.
    """
    for model in models:
        model.check_reads_files()
    device = models[0].device
    batch_size = min(optimize.evaluation_batch_size(model.algorithm, model.input_shape, device) for model in models)
    formats = [_InputFormat(model.input_shape[-1], pixel_range_for(model, options)) for model in models]
    checker = _ImageChecker(images.name, options)
    order = np.random.default_rng(0).permutation(len(images)).tolist()

    for start in range(0, len(order), batch_size):
        positions = order[start : start + batch_size]
        decoded = {input_format: images.decode(positions, *input_format) for input_format in dict.fromkeys(formats)}
        rows = []
        for row, position in enumerate(positions):
            if checker.accepts(images.paths[position], [batch[row] for batch in decoded.values()]):
                rows.append(row)
        if rows:
            inputs = [_as_input([decoded[input_format][row] for row in rows], device) for input_format in formats]
            yield inputs, torch.tensor([positions[row] for row in rows])

    allow_constant = options.allow_constant_images or models[0].hparams.get("allow_constant_images", False)
    checker.finish(formats[0].pixel_range, allow_constant)


def _as_input(images: Sequence[Decoded], device: torch.device) -> Tensor:
    pixels = np.array([image.pixels for image in images])
    return to_unit_range(torch.from_numpy(pixels).to(device))


class _ImageChecker:
    """Refuses what training refuses: files that cannot be decoded, and images that are mostly constant."""

    def __init__(self, name: str, options: ScoringOptions) -> None:
        self._name = name
        self._skip_bad_files = options.skip_bad_files
        self._truncated: list[str] = []
        self._unreadable: list[str] = []
        self._contrast = Contrast()

    def accepts(self, path: str, versions: Sequence[Decoded]) -> bool:
        """Says whether an image was decoded for every model. It raises for a bad one, unless those are skipped."""
        for version in versions:
            if version.pixels is not None:
                continue
            if not self._skip_bad_files:
                raise UserError(
                    f"{path} cannot be decoded ({version.problem}). To leave such files out, give --skip_bad_files."
                )
            self._unreadable.append(path)
            return False
        if versions[0].problem:
            self._truncated.append(path)
        self._contrast.add(versions[0])
        return True

    def finish(self, pixel_range: Sequence[float] | None, allow_constant: bool) -> None:
        """Reports the problem files, and raises if the images as a whole cannot be used."""
        if self._truncated:
            count = counted(len(self._truncated), "truncated file")
            warn(f"Read {count} as far as possible: {examples(sorted(self._truncated))}.")
        if self._unreadable:
            count = counted(len(self._unreadable), "file")
            warn(f"Left out {count} that cannot be decoded: {examples(sorted(self._unreadable))}.")
        if not self._contrast.images:
            raise UserError(f"None of the images of {self._name} can be decoded.")
        self._contrast.check(self._name, pixel_range, refuse=not allow_constant, as_flags=True)
