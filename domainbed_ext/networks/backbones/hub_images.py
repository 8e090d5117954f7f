"""Reads the size and the normalisation that a Hugging Face model's image processor gives its input."""

import functools
import math
from pathlib import Path
from typing import Any

from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.utils.log import warn_once

FILES = ("preprocessor_config.json", "processor_config.json")


def statistics(folder: Path, name: str) -> Hparams:
    """Returns the `pixel_mean` and `pixel_std` that rescale and normalise pixels in [0, 1] as the processor does."""
    settings = _settings(folder)
    mean, std = settings.get("image_mean"), settings.get("image_std")
    # A processor that can flip the channels is MobileViT's, which does not normalise.
    if not settings.get("do_normalize", "do_flip_channel_order" not in settings):
        mean, std = 0.0, 1.0
    elif mean is None or std is None:
        warn_once(f'{name} has no normalisation in a {" or ".join(FILES)}, so "pixel_mean" and "pixel_std" decide it.')
        return {}
    rescales = settings.get("do_rescale", True)
    # This is the value of a white pixel after rescaling.
    white = 255 * settings.get("rescale_factor", 1 / 255) if rescales else 255
    if math.isclose(white, 1, rel_tol=1e-5):
        white = 1
    # EfficientNet's processor subtracts 1 after rescaling, and divides by the deviation twice.
    offset = 1 if rescales and settings.get("rescale_offset") else 0
    power = 2 if settings.get("include_top") else 1
    return {
        "pixel_mean": [(value + offset) / white for value in _per_channel(mean)],
        "pixel_std": [value**power / white for value in _per_channel(std)],
    }


def takes_bgr(folder: Path) -> bool:
    """Says whether the processor reverses the colour channels, as MobileViT's does."""
    return bool(_settings(folder).get("do_flip_channel_order"))


def warn_of_another_size(folder: Path, name: str, side: int) -> None:
    """Warns if the processor gives images of another size than the run's."""
    settings = _settings(folder)
    size = settings.get("size")
    if settings.get("do_center_crop") and settings.get("crop_size"):
        size = settings["crop_size"]
    if isinstance(size, dict):
        size = size.get("height", size.get("shortest_edge"))
    if isinstance(size, int) and size != side:
        warn_once(f'{name} was prepared for {size} px, and gets {side} px here. "image_size": {size} would match it.')


def _per_channel(values: list[float] | float) -> list[float]:
    return values if isinstance(values, list) else [values] * 3


def _settings(folder: Path) -> dict[str, Any]:
    present = [folder / file for file in FILES if (folder / file).is_file()]
    return _read(folder, tuple(path.stat().st_ctime_ns for path in present)) if present else {}


@functools.lru_cache(maxsize=8)
def _read(folder: Path, change_times: tuple[int, ...]) -> dict[str, Any]:
    """Reads the settings once for each time that they change, since planning a sweep asks for them for each job."""
    from transformers.image_processing_base import ImageProcessingMixin

    try:
        settings = ImageProcessingMixin.get_image_processor_dict(folder, local_files_only=True)[0]
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"The image settings in {folder} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"The image settings in {folder} are no JSON object.")
    return settings
