"""ERM with one add-on, at the defaults of its paper."""

from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.hparam import Context, Space


class _WithAddon(ERM):
    PART: dict[str, str]

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return super().hparam_space(context) | catalog.space(context, **cls.PART)


class MixStyle(_WithAddon):
    PART = {"style": "mixstyle"}


class DSU(_WithAddon):
    PART = {"style": "dsu"}


class EFDMix(_WithAddon):
    PART = {"style": "efdmix"}


class SWAD(_WithAddon):
    """With the paper's window, which is not quite that of its authors' code: see `networks.averaging.swad`."""

    PART = {"averaging": "swad"}
