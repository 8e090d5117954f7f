"""The options that the commands which score images share. This module does not import torch."""

import math
from dataclasses import dataclass

from domainbed_ext.datasets.listing import ImageOptions
from domainbed_ext.errors import UserError
from domainbed_ext.utils.options import option


@dataclass(frozen=True)
class ScoringOptions(ImageOptions):
    """How images are listed and decoded, and where they are scored."""

    pixel_range: list[float] | None = option(
        None,
        "The lowest and the highest value of grayscale images with more than 8 bits, such as 0 4095. "
        "By default it is the run's.",
    )
    allow_constant_images: bool = option(False, "Score the images even if most of them are nearly constant.")
    score_trained_images: bool = option(
        False, "Also score the images that trained the model, with their copies and groups."
    )
    device: str | None = option(None, "cpu, cuda or cuda:N. By default it is a GPU if there is one.")

    def __post_init__(self) -> None:
        if self.pixel_range is None:
            return
        if len(self.pixel_range) != 2 or not -math.inf < self.pixel_range[0] < self.pixel_range[1] < math.inf:
            raise UserError(f"--pixel_range takes a low and a high value, such as 0 4095, not {self.pixel_range}.")
