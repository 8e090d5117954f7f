"""What a Hugging Face model's image processor says of its input."""

import functools
import math
from pathlib import Path
from typing import Any

from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.utils.log import warn_once

FILES = ("preprocessor_config.json", "processor_config.json")


def statistics(folder: Path, name: str) -> Hparams:
    """The processor's rescaling and normalisation together, for pixels in [0, 1]."""
    settings = _settings(folder)
    mean, std = settings.get("image_mean"), settings.get("image_std")
    if not settings.get("do_normalize", "do_flip_channel_order" not in settings):
        mean, std = 0.0, 1.0
    elif mean is None or std is None:
        warn_once(f'{name} has no normalisation in a {" or ".join(FILES)}, so "pixel_mean" and "pixel_std" decide it.')
        return {}
    mean, std = (values if isinstance(values, list) else [values] * 3 for values in (mean, std))
    rescales = settings.get("do_rescale", True)
    white = 255 * settings.get("rescale_factor", 1 / 255) if rescales else 255
    white = 1 if math.isclose(white, 1, rel_tol=1e-5) else white
    # These two are EfficientNet's, which subtracts 1 after rescaling, and divides by the deviation twice.
    offset, power = bool(rescales and settings.get("rescale_offset")), 2 if settings.get("include_top") else 1
    return {"pixel_mean": [(m + offset) / white for m in mean], "pixel_std": [s**power / white for s in std]}


def name_what_differs(folder: Path, name: str, side: int) -> None:
    settings = _settings(folder)
    size = (settings.get("do_center_crop") and settings.get("crop_size")) or settings.get("size")
    own = size.get("height", size.get("shortest_edge")) if isinstance(size, dict) else size
    if isinstance(own, int) and own != side:
        warn_once(f'{name} was prepared for {own} px, and gets {side} px here. "image_size": {own} would match it.')
    if settings.get("do_flip_channel_order"):
        warn_once(f"{name} was prepared for BGR images. That is passed over: it gets RGB.")


def _settings(folder: Path) -> dict[str, Any]:
    present = [folder / file for file in FILES if (folder / file).is_file()]
    return _read(folder, tuple(path.stat().st_ctime_ns for path in present)) if present else {}


# Planning a sweep asks for each job.
@functools.lru_cache(maxsize=8)
def _read(folder: Path, changed: tuple[int, ...]) -> dict[str, Any]:
    from transformers.image_processing_base import ImageProcessingMixin

    try:
        settings = ImageProcessingMixin.get_image_processor_dict(folder, local_files_only=True)[0]
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"The image settings in {folder} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"The image settings in {folder} are no JSON object.")
    return settings
