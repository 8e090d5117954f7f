"""The settings of the training transform. Each part has its own, and a preset gives those that are not set."""

from typing import NamedTuple

from domainbed_ext import hparam
from domainbed_ext.hparam import Hparam, Hparams, Needs, Space

# The aspect ratios of a crop that stretches.
CROP_RATIO = (3 / 4, 4 / 3)


class Augmentation(NamedTuple):
    """The parts of the training transform. The hyperparameter of each has the prefix `aug_`.

    Attributes:
        crop_area: The least share of an image's area that a crop keeps.
        stretch: Whether a crop's aspect ratio is drawn from CROP_RATIO. Otherwise it is the image's own.
        flip: Whether half of the images are mirrored.
        brightness: The greatest relative change of the brightness. `contrast` and `saturation` are alike.
        hue: The greatest shift of the hue, as a share of the colour circle.
        grayscale: The share of images that are made gray.
    """

    crop_area: float
    stretch: bool
    flip: bool
    brightness: float
    contrast: float
    saturation: float
    hue: float
    grayscale: float

    @classmethod
    def of(cls, hparams: Hparams) -> "Augmentation":
        """Returns the preset that the hyperparameters name, with the parts that they set."""
        parts = {part: hparams[f"aug_{part}"] for part in cls._fields if hparams.get(f"aug_{part}") is not None}
        return _PRESETS[hparams.get("aug_preset", "domainbed")]._replace(**parts)

    @property
    def jitter(self) -> tuple[float, float, float, float]:
        return self.brightness, self.contrast, self.saturation, self.hue

    @property
    def cache_key(self) -> str:
        """A text that differs between augmentations, and is empty for DomainBed's."""
        return "" if self == DOMAINBED else repr([float(part) for part in self])


DOMAINBED = Augmentation(
    crop_area=0.7, stretch=True, flip=True, brightness=0.3, contrast=0.3, saturation=0.3, hue=0.3, grayscale=0.1
)
# A user's classes may differ by direction, colour, shape or shade, or by something near an image's edge.
_MILD = Augmentation(
    crop_area=0.9, stretch=False, flip=False, brightness=0.1, contrast=0.1, saturation=0.1, hue=0.0, grayscale=0.0
)
_PRESETS = {"domainbed": DOMAINBED, "mild": _MILD}

AUGMENTS = Needs('"data_augmentation"', lambda hparams: hparams["data_augmentation"])
_SWITCH = Hparam(None, kind=bool, needs=AUGMENTS)
_SHARE = Hparam(None, kind=float, low=0, high=1, needs=AUGMENTS)
SPACE: Space = {
    "aug_preset": Hparam("domainbed", choices=tuple(_PRESETS), needs=AUGMENTS),
    "aug_crop_area": Hparam(None, kind=float, low=0.01, high=1, needs=AUGMENTS),
    "aug_stretch": _SWITCH,
    "aug_flip": _SWITCH,
    "aug_brightness": _SHARE,
    "aug_contrast": _SHARE,
    "aug_saturation": _SHARE,
    "aug_hue": Hparam(None, kind=float, low=0, high=0.5, needs=AUGMENTS),
    "aug_grayscale": _SHARE,
}
OWN_DATA_SPACE = hparam.with_defaults(SPACE, aug_preset="mild")
NAMES = tuple(SPACE)
