"""ERM with one part, at the defaults of that part's paper."""

from domainbed_ext.algorithms import addons
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.hparam import Context, Space


class _WithPart(ERM):
    PART: dict[str, str]

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return super().hparam_space(context) | addons.space(context, **cls.PART)


class MixStyle(_WithPart):
    PART = {"style": "mixstyle"}


class DSU(_WithPart):
    PART = {"style": "dsu"}


class EFDMix(_WithPart):
    PART = {"style": "efdmix"}


class SWAD(_WithPart):
    PART = {"averaging": "swad"}
