"""Finds images that decode to next to nothing, as 12 bits stored in 16 do."""

import math
from collections.abc import Sequence

from msgspec import Struct

from domainbed_ext.datasets.images.decoding import FULL_RANGE, Decoded
from domainbed_ext.errors import UserError
from domainbed_ext.utils.log import warn

# Of 255. Twelve bits of sixteen come to 15.
_FLAT_LEVELS = 16


class Contrast(Struct):
    """Counts of images. A deep one has more than 8 bits, and `low` and `high` bound the values of those."""

    images: int = 0
    flat: int = 0
    deep: int = 0
    flat_deep: int = 0
    low: float = 0.0
    high: float = 0.0
    # The levels between which the flat ones lie.
    darkest: int = 255
    brightest: int = 0

    def add(self, image: Decoded) -> None:
        if image.pixels is None:
            return
        darkest, brightest = int(image.pixels.min()), int(image.pixels.max())
        flat = brightest - darkest <= _FLAT_LEVELS
        if flat:
            self.darkest, self.brightest = min(self.darkest, darkest), max(self.brightest, brightest)
        self.images += 1
        self.flat += flat
        if image.extremes is not None:
            self.low, self.high = (
                (min(self.low, image.extremes[0]), max(self.high, image.extremes[1])) if self.deep else image.extremes
            )
            self.deep += 1
            self.flat_deep += flat

    def check(self, what: str, pixel_range: Sequence[float] | None, refuse: bool) -> None:
        low, high = pixel_range or FULL_RANGE
        values = f"values run from {self.low:g} to {self.high:g}, and are read as {low:g} to {high:g}"
        top = 2 ** math.ceil(math.log2(self.high + 1)) - 1 if self.high > 1 else 1
        setting = f"""Set the range, such as --hparams '{{"pixel_range": [{min(self.low, 0):g}, {top}]}}'."""
        if 2 * self.flat_deep > self.deep:
            problem = f"{self.flat_deep:,} images of {what} would come out nearly constant: their {values}. {setting}"
        elif 2 * self.flat > self.images:
            problem = (
                f"{self.flat:,} of the {self.images:,} images of {what} are nearly constant. If they are masks, or "
                "colour images of 10 or 12 bits, save them with the full range of 8 bits. If they are meant so, set "
                '"allow_constant_images": true.'
            )
        else:
            narrow, clipped = self.high - self.low < (high - low) / 4, self.low < low or self.high > high
            if self.deep and (narrow or (clipped and pixel_range is None)):
                warn(
                    f"The images of {what} lose {'contrast' if narrow else 'their extremes'}: their {values}. {setting}"
                )
            return
        # Flat images of different shades can still be told apart.
        if refuse and self.brightest - self.darkest <= 2 * _FLAT_LEVELS:
            raise UserError(problem)
        warn(problem)
