"""The rivals that are ERM with one add-on, at the defaults of the add-on's paper."""

from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.hparam import Context, Space


class _ErmWithAddon(ERM):
    # The hyperparameter that switches the add-on on, and its value.
    ADDON: dict[str, str]

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return super().hparam_space(context) | catalog.space(context, **cls.ADDON)


class MixStyle(_ErmWithAddon):
    """Mixes the channel statistics of each image's feature maps with those of another image."""

    ADDON = {"style": "mixstyle"}


class DSU(_ErmWithAddon):
    """Adds noise to the channel statistics of each image's feature maps."""

    ADDON = {"style": "dsu"}


class EFDMix(_ErmWithAddon):
    """Mixes the sorted values of each channel with those of another image."""

    ADDON = {"style": "efdmix"}


class SWAD(_ErmWithAddon):
    """Averages the weights over the valley of the source validation loss."""

    ADDON = {"averaging": "swad"}
