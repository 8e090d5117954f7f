"""The options of `inspect_site` about labels. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from domainbed_ext.errors import UserError
from domainbed_ext.utils.options import OnCommandLine, option


@dataclass(frozen=True)
class LabellingOptions:
    """Which sheets are written for a user to label, and which has been filled in."""

    to_label: Path | None = option(None, "A CSV file to write, with a random sample whose labels measure the accuracy.")
    labels: Annotated[Any, OnCommandLine(Path)] = option(
        None, "The sheet of --to_label, filled in. In Python, also a DataFrame."
    )
    to_train: Path | None = option(None, "A CSV file to write, with the least familiar images, to label for training.")
    sample_size: int = option(100, "The number of images in each of these sheets.")
    seed: int = option(0, "The seed of the random sample.")
    new_classes: list[str] = option([], "Labels of classes that the model lacks, though they look like misspellings.")

    def __post_init__(self) -> None:
        if self.sample_size < 1:
            raise UserError(f"--sample_size is a number of images, such as 100, and not {self.sample_size}.")

    @property
    def sheets(self) -> list[Path]:
        """The sheets that are to be written."""
        return [path for path in (self.to_label, self.to_train) if path]
