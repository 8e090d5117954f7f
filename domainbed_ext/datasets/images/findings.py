"""Refuses images that may not have been read as they were meant, and names the settings that would read them."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from domainbed_ext.datasets.images.decoding import Decoded
from domainbed_ext.datasets.images.reading import FULL_RANGE, PixelOptions, Reading
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.utils.log import warn
from domainbed_ext.utils.options import as_flags

# An image is flat if it spans no more of the 255 levels than this. Twelve bits of sixteen span 15.
_FLAT_LEVELS = 16
# Fewer images than this may all be dark by chance, and so do not contradict the range that a run was given.
_ENOUGH_IMAGES = 8
# If this share of a site's deep images is flat, its files may differ in their range.
_MIXED_SHARE = 0.2
_SITES_DESCRIBED = 4


class Findings(Struct):
    """What decoding has shown of one site's images. An image is deep if its file has more than 8 bits."""

    images: int = 0
    flat: int = 0
    # The levels between which the flat images lie.
    darkest: int = 255
    brightest: int = 0
    # The least and the greatest value of each deep image.
    extremes: list[tuple[float, float]] = []
    # The same of those that are flat.
    flat_extremes: list[tuple[float, float]] = []
    # The files with several pages, each with their number.
    paged: list[tuple[str, int]] = []
    # The files whose alpha looks like data, and whether a TIFF is among them.
    banded: list[str] = []
    has_banded_tiff: bool = False

    def add(self, path: str, image: Decoded) -> None:
        """Counts one more image, unless it is unreadable."""
        if image.pixels is None:
            return
        self.images += 1
        traits = image.traits
        darkest, brightest = int(image.pixels.min()), int(image.pixels.max())
        if brightest - darkest <= _FLAT_LEVELS:
            self.flat += 1
            if traits.extremes is not None:
                self.flat_extremes.append(traits.extremes)
            self.darkest, self.brightest = min(self.darkest, darkest), max(self.brightest, brightest)
        if traits.extremes is not None:
            self.extremes.append(traits.extremes)
        if traits.pages > 1:
            self.paged.append((path, traits.pages))
        if traits.alpha_is_data:
            self.banded.append(path)
            self.has_banded_tiff |= traits.format == "TIFF"


class _Settings(NamedTuple):
    """A run's hyperparameters, and the options of the command if it is one that uses a trained model."""

    hparams: Hparams
    options: PixelOptions | None

    def reading(self, site: str) -> Reading:
        return Reading.of(self.hparams, site, self.options)

    def spelled(self, **values: object) -> str:
        """Returns settings as the command takes them."""
        return " ".join(as_flags(values)) if self.options else f"--hparams '{json.dumps(values)}'"


def check_images(
    sites: Mapping[str, Findings], hparams: Hparams, options: PixelOptions | None = None, warns: bool = True
) -> None:
    """Raises one UserError with all that casts doubt on how the images were read.

    Args:
        sites: The findings of each site, by its name.
        hparams: The run's hyperparameters.
        options: The options of a command that uses a trained model. The advice then names flags.
        warns: Whether to warn of lesser doubts. A check of only some of the images does not.
    """
    settings = _Settings(hparams, options)
    problems = [*_page_problems(sites, settings), *_alpha_problems(sites, settings)]
    if not (options.allow_constant_images if options else hparams.get("allow_constant_images")):
        problems += _range_problems(sites, settings)
        # Each of the problems above can make images constant.
        if not problems and not hparams.get("allow_constant_images"):
            problems += _constant_problems(sites, settings, warns)
    if problems:
        raise UserError("\n".join(problems))


def _page_problems(sites: Mapping[str, Findings], settings: _Settings) -> Iterator[str]:
    paged = [(site, path, count) for site, findings in sites.items() for path, count in findings.paged]
    if not paged or settings.reading("").pages:
        return
    files = [f"{path} of {site} ({count} pages)" for site, path, count in paged]
    channels = list(range(min(3, *(count for _, _, count in paged))))
    yield (
        f"There are several pages or frames in {counted(len(files), 'file')}: {examples(files, 3)}. If they are "
        f"channels, choose up to three as red, green and blue, such as {settings.spelled(pages=channels)}. To read "
        f"one alone, give its number, such as {settings.spelled(pages=[0])}."
    )


def _alpha_problems(sites: Mapping[str, Findings], settings: _Settings) -> Iterator[str]:
    files = []
    for site, findings in sites.items():
        # In other formats alpha does mean transparency, so a few such files are no sign of anything else.
        if findings.has_banded_tiff or 2 * len(findings.banded) > findings.images:
            files += [f"{path} of {site}" for path in findings.banded]
    if files and not settings.reading("").alpha_band:
        yield (
            f"The band that is tagged as alpha looks like data, such as infrared, in {counted(len(files), 'file')}: "
            f"{examples(files, 3)}. To leave it out, give {settings.spelled(alpha_band='ignore')}. If it is "
            f"transparency, give {settings.spelled(alpha_band='transparency')}."
        )


def _range_problems(sites: Mapping[str, Findings], settings: _Settings) -> Iterator[str]:
    extremes = {site: np.array(findings.extremes) for site, findings in sites.items() if findings.extremes}
    ranges = {site: settings.reading(site).pixel_range for site in extremes}
    unfit = [site for site in extremes if not _fits(extremes[site], ranges[site])]
    better = {}
    for site in unfit:
        suggested = _suggested_range(extremes[site])
        is_meant = _is_meant(ranges[site], extremes[site], settings, fits_another_site=len(unfit) < len(extremes))
        if not is_meant and _fits(extremes[site], suggested):
            better[site] = suggested
    if not better:
        return
    for site in list(better)[:_SITES_DESCRIBED]:
        low, high = ranges[site] or FULL_RANGE
        yield (
            f"The values of {site} run from {extremes[site].min():g} to {extremes[site].max():g}. With {low:g} as "
            f"black and {high:g} as white, the images would be clipped, dark or nearly constant."
        )
    shared = _suggested_range(np.concatenate(list(extremes.values())))
    if len(better) == len(extremes) and all(_fits(values, shared) for values in extremes.values()):
        yield f"Give the range that they are meant in, such as {settings.spelled(pixel_range=shared)}."
    elif settings.options:
        flags = [f"{site} with {settings.spelled(pixel_range=pair)}" for site, pair in better.items()]
        yield f"The sites differ in their range, so give each to a command of its own: {examples(flags)}."
    else:
        by_site = {site: list(map(_plain, pair)) for site, pair in ranges.items() if pair} | better
        yield f"Give each site the range that it is meant in, such as {settings.spelled(pixel_range=by_site)}."


def _is_meant(
    pixel_range: Sequence[float] | None, extremes: np.ndarray, settings: _Settings, fits_another_site: bool
) -> bool:
    """Says whether the user gave a range for this very site, so that it holds even if it clips or darkens."""
    if pixel_range is None:
        return False
    if settings.options is None:
        return isinstance(settings.hparams["pixel_range"], dict) or not fits_another_site
    may_be_dark_by_chance = len(extremes) < _ENOUGH_IMAGES and extremes.max() <= pixel_range[1]
    return settings.options.pixel_range is not None or may_be_dark_by_chance


def _fits(extremes: np.ndarray, pixel_range: Sequence[float] | None) -> bool:
    """Says whether images with these extremes are neither dark nor flat in a range, and lose no bits."""
    low, high = pixel_range or FULL_RANGE
    lows, highs = extremes.T
    is_dark = highs.max() - low < (high - low) / 4
    is_flat = np.median(highs - lows) <= (high - low) * _FLAT_LEVELS / 256
    if is_dark or is_flat:
        return False
    if pixel_range is None:
        return low <= lows.min() and highs.max() <= high
    # Any other range is a window, as of a CT scan, which is meant to clip.
    is_bit_depth = low == 0 and math.log2(high + 1).is_integer()
    return not (is_bit_depth and np.median(highs) > 1.5 * high)


def _suggested_range(extremes: np.ndarray) -> list[float]:
    """Returns the fewest bits that hold the values, or else, if the images would be flat in those, their own range."""
    lowest, highest = extremes.min(), extremes.max()
    bit_depth = [min(lowest, 0), 2 ** math.ceil(math.log2(highest + 1)) - 1 if highest > 1 else 1]
    return list(map(_plain, bit_depth if _fits(extremes, bit_depth) else [lowest, highest]))


def _plain(value: float) -> float:
    return int(value) if float(value).is_integer() else float(f"{value:.6g}")


def _constant_problems(sites: Mapping[str, Findings], settings: _Settings, warns: bool) -> Iterator[str]:
    for site, findings in sites.items():
        if len(findings.flat_extremes) > _MIXED_SHARE * len(findings.extremes):
            values = np.array(findings.flat_extremes)
            remedy = f"Their values run from {values.min():g} to {values.max():g}."
            narrower = _suggested_range(values)
            if _fits(values, narrower):
                remedy += (
                    f" If all files of the site are meant in that range, give {settings.spelled(pixel_range=narrower)}."
                    " If they differ in their range, make each kind a site of its own."
                )
        elif 2 * findings.flat > findings.images:
            remedy = "If they are masks, save them with the full range of 8 bits."
        else:
            continue
        problem = (
            f"{findings.flat:,} of the {findings.images:,} images of {site} come out nearly constant. {remedy} If "
            f"they are meant so, give {settings.spelled(allow_constant_images=True)}."
        )
        # Flat images of different shades can still be told apart.
        if findings.brightest - findings.darkest <= 2 * _FLAT_LEVELS:
            yield problem
        elif warns:
            warn(problem)
