"""Finds images that decode to next to nothing, as 12 bits stored in 16 do."""

import math
from collections.abc import Sequence

from msgspec import Struct

from domainbed_ext.datasets.images.decoding import Decoded
from domainbed_ext.datasets.images.reading import FULL_RANGE
from domainbed_ext.errors import UserError
from domainbed_ext.utils.log import warn

# An image is flat if it spans no more of the 255 levels than this. Twelve bits of sixteen span 15.
_FLAT_LEVELS = 16


class Contrast(Struct):
    """Counts the images that are flat, and those that are deep, which means that their files have more than 8 bits."""

    images: int = 0
    flat: int = 0
    deep: int = 0
    flat_deep: int = 0
    # The least and the greatest value in the files of the deep images.
    low: float = 0.0
    high: float = 0.0
    # The levels between which the flat images lie.
    darkest: int = 255
    brightest: int = 0

    def add(self, image: Decoded) -> None:
        """Counts one more image, unless it is unreadable."""
        if image.pixels is None:
            return
        self.images += 1
        darkest, brightest = int(image.pixels.min()), int(image.pixels.max())
        is_flat = brightest - darkest <= _FLAT_LEVELS
        if is_flat:
            self.flat += 1
            self.darkest, self.brightest = min(self.darkest, darkest), max(self.brightest, brightest)
        if image.traits.extremes is None:
            return
        low, high = image.traits.extremes
        if self.deep:
            low, high = min(self.low, low), max(self.high, high)
        self.low, self.high = low, high
        self.deep += 1
        if is_flat:
            self.flat_deep += 1

    def check(self, what: str, pixel_range: Sequence[float] | None, refuse: bool, as_flags: bool = False) -> None:
        """Warns if the images lose contrast, or raises UserError if most are alike and `refuse` is true.

        Args:
            what: Names the images in the message, after "the images of".
            pixel_range: The range with which they were decoded.
            refuse: Whether images that cannot be told apart are an error.
            as_flags: Whether the advice names flags. Otherwise it names hyperparameters.
        """
        low, high = pixel_range or FULL_RANGE
        range_advice = (
            f"their values run from {self.low:g} to {self.high:g}, and are read as {low:g} to {high:g}. "
            f"Set the range, such as {self._suggested_range(as_flags)}."
        )
        if 2 * self.flat_deep > self.deep:
            problem = f"{self.flat_deep:,} images of {what} would come out nearly constant: {range_advice}"
        elif 2 * self.flat > self.images:
            allowing = "give --allow_constant_images" if as_flags else 'set "allow_constant_images": true'
            problem = (
                f"{self.flat:,} of the {self.images:,} images of {what} are nearly constant. If they are masks, or "
                "colour images of 10 or 12 bits, save them with the full range of 8 bits. If they are meant so, "
                f"{allowing}."
            )
        else:
            if self.deep and self.high - self.low < (high - low) / 4:
                warn(f"The images of {what} lose contrast: {range_advice}")
            elif self.deep and pixel_range is None and (self.low < low or self.high > high):
                warn(f"The images of {what} lose their extremes: {range_advice}")
            return
        # Flat images of different shades can still be told apart.
        if refuse and self.brightest - self.darkest <= 2 * _FLAT_LEVELS:
            raise UserError(problem)
        warn(problem)

    def _suggested_range(self, as_flags: bool) -> str:
        """Returns the setting for the fewest bits that hold the deep images' values."""
        bottom = f"{min(self.low, 0):g}"
        top = 2 ** math.ceil(math.log2(self.high + 1)) - 1 if self.high > 1 else 1
        if as_flags:
            return f"--pixel_range {bottom} {top}"
        return f"""--hparams '{{"pixel_range": [{bottom}, {top}]}}'"""
