"""The settings that say how the values in a file become pixels, as hyperparameters and as flags."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparam, Hparams, Space
from domainbed_ext.utils.options import option

# The range of files with more than 8 bits, unless `pixel_range` says otherwise.
FULL_RANGE = (0, 65535)


class _PixelRange(Hparam):
    """Defines a pair of numbers, or such a pair for each of some domains."""

    def check(self, name: str, value: Any) -> None:
        for pair in value.values() if isinstance(value, dict) else [value]:
            super().check(name, pair)
            if pair is not None and not (len(pair) == 2 and pair[0] < pair[1]):
                raise UserError(f"{name} takes the value of black and the greater one of white, not {pair}.")


class _Pages(Hparam):
    """Defines a list of one to three page numbers."""

    def check(self, name: str, value: Any) -> None:
        super().check(name, value)
        if value is not None and not 1 <= len(value) <= 3:
            raise UserError(f"{name} takes one page, or two or three for red, green and blue, not {value}.")


SPACE: Space = {
    "pixel_range": _PixelRange(None, kind=list),
    "pages": _Pages(None, kind=list, item=0, low=0),
    "alpha_band": Hparam(None, choices=("transparency", "ignore")),
    "allow_constant_images": Hparam(False),
}


@dataclass(frozen=True)
class PixelOptions:
    """The same settings for the commands that read images with a trained model."""

    pixel_range: list[float] | None = option(
        None, "The values of black and white in files of more than 8 bits, such as 0 4095. By default it is the run's."
    )
    pages: list[int] | None = option(
        None,
        "The pages to read of files that have several, from 0: one page, or two or three as red, green and blue. "
        "By default they are the run's.",
    )
    alpha_band: Literal["transparency", "ignore"] | None = option(
        None, "Whether a band that is tagged as alpha is transparency, or data to ignore. By default it is the run's."
    )
    allow_constant_images: bool = option(False, "Score the images even if they come out nearly constant or very dark.")

    def __post_init__(self) -> None:
        for name, definition in SPACE.items():
            definition.check(f"--{name}", getattr(self, name))


class Reading(NamedTuple):
    """How one site's files are read. A setting is None where the user has not given it."""

    pixel_range: tuple[float, ...] | None = None
    pages: tuple[int, ...] | None = None
    alpha_band: str | None = None

    @classmethod
    def of(cls, hparams: Hparams, site: str = "", options: PixelOptions | None = None) -> "Reading":
        """Returns what a run's hyperparameters say for the site of this name, unless a command's options differ."""
        pixel_range, pages, alpha_band = (getattr(options, name, None) or hparams.get(name) for name in cls._fields)
        if isinstance(pixel_range, dict):
            pixel_range = pixel_range.get(site)
        return cls(tuple(map(float, pixel_range)) if pixel_range else None, tuple(pages) if pages else None, alpha_band)

    @property
    def cache_key(self) -> str:
        """A text that differs between readings, and is empty for the default one."""
        return "" if self == DEFAULT else repr(tuple(self))


DEFAULT = Reading()
# The hyperparameters that change pixels.
NAMES = Reading._fields


def describe(hparams: Hparams) -> dict[str, Any]:
    """Returns the steps from a file to RGB pixels, for a program that uses an exported model."""
    pixel_range = hparams.get("pixel_range")
    by_domain = isinstance(pixel_range, dict)
    return {
        "pages": hparams.get("pages"),
        "pixel_range": list(FULL_RANGE) if by_domain or not pixel_range else pixel_range,
        "pixel_range_by_domain": pixel_range if by_domain else {},
        "alpha_band": hparams.get("alpha_band") or "transparency",
        "page_choice": (
            "of a file with several pages, take the one in pages, counting from 0; two or three are made gray and "
            "become red, green and blue"
        ),
        "depth": (
            "a value of more than 8 bits becomes floor(256 * (value - low) / (high - low + 1)), clipped to 0 to 255, "
            "with low and high from pixel_range; floating-point files have no + 1, and NaN is low"
        ),
        "color": "RGB, turned by its EXIF orientation, with transparency on white unless alpha_band is ignore",
    }
