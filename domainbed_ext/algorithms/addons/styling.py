"""Hooks style augmentation and Fourier mixing into the featurizers that an algorithm trains."""

from typing import Any

from domainbed_ext.algorithms.addons.layers import trained_featurizers
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks import Featurizer
from domainbed_ext.networks.styles.alignment import VisualAlignment
from domainbed_ext.networks.styles.draws import ImageDomains
from domainbed_ext.networks.styles.dsu import StyleNoise
from domainbed_ext.networks.styles.efdmix import DistributionMixing
from domainbed_ext.networks.styles.fourier import FourierMix
from domainbed_ext.networks.styles.mixstyle import StyleMixing
from domainbed_ext.networks.styles.restyling import Restyling, add_restyling
from domainbed_ext.utils.log import warn

STYLES: dict[str, type[Restyling]] = {
    "vaue": VisualAlignment,
    "mixstyle": StyleMixing,
    "dsu": StyleNoise,
    "efdmix": DistributionMixing,
}


def chosen_style(hparams: Hparams, num_domains: int, image_domains: ImageDomains) -> Restyling | None:
    """Returns the style that the hyperparameter `style` names, or None for "none"."""
    if hparams["style"] == "none":
        return None
    style_class = STYLES[hparams["style"]]
    if not issubclass(style_class, StyleMixing):
        return style_class(hparams["tau"])
    if hparams["mix_partners"] == "random":
        return style_class(hparams["tau"], alpha=hparams["mix_alpha"])
    if num_domains < 2:
        raise UserError('"mix_partners": "cross_domain" needs two source domains.')
    return style_class(hparams["tau"], alpha=hparams["mix_alpha"], domains=num_domains, image_domains=image_domains)


def attach_style(algorithm: Any, style: Restyling | None, hparams: Hparams) -> None:
    """Puts the style after the stages in `align_after`, and lists those in `algorithm.aligned_stages`."""
    if style is None:
        return
    positions, min_side = hparams["align_after"], hparams["align_min_side"]
    stages = []
    for featurizer in _required_featurizers(algorithm, "style"):
        stages += add_restyling(featurizer, style, positions, min_side)
    algorithm.aligned_stages = stages
    if stages:
        return
    if hparams["train_last_blocks"] == 0:
        cause = "no block trains"
    else:
        cause = f"no feature map after stages {positions} is {min_side} px or more"
    warn(f"{type(algorithm).__name__} aligns nothing: {cause}.")


def attach_fourier_mixing(algorithm: Any, hparams: Hparams) -> None:
    """Mixes the amplitudes of the images that enter the featurizers in training, if `fourier_mix` is set."""
    if not hparams["fourier_mix"]:
        return
    featurizers = _required_featurizers(algorithm, "fourier_mix")
    algorithm.fourier_mixing = FourierMix(hparams["fourier_mix"], hparams.get("pixel_mean"), hparams.get("pixel_std"))
    for featurizer in featurizers:
        featurizer.register_forward_pre_hook(algorithm.fourier_mixing.before)


def _required_featurizers(algorithm: Any, addon: str) -> list[Featurizer]:
    featurizers = trained_featurizers(algorithm)
    if not featurizers:
        raise UserError(
            f'"{addon}" acts on a networks.Featurizer in `network`, and {type(algorithm).__name__} has none.'
        )
    return featurizers
