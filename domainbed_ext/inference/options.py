"""The options that the commands which score images share. This module does not import torch."""

from dataclasses import dataclass

from domainbed_ext.datasets.images.reading import PixelOptions
from domainbed_ext.datasets.listing import ImageOptions
from domainbed_ext.utils.options import option


@dataclass(frozen=True)
class ScoringOptions(PixelOptions, ImageOptions):
    """How images are listed and decoded, which are scored, and where."""

    score_trained_images: bool = option(False, "Also score the images that trained the model, their copies and groups.")
    device: str | None = option(None, "cpu, cuda or cuda:N. By default it is a GPU if there is one.")
