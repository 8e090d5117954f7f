"""The parts that any `BatchedAlgorithm` takes by hyperparameter: style, Fourier mixing, averaging and a schedule."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from domainbed_ext import limits
from domainbed_ext.algorithms.schedule import Schedule
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Space, one_of
from domainbed_ext.log import warn
from domainbed_ext.networks import Featurizer
from domainbed_ext.networks.averaging import WeightAverage
from domainbed_ext.networks.averaging.sma import UniformAverage
from domainbed_ext.networks.averaging.swad import DenseAverage
from domainbed_ext.networks.styles.alignment import VisualAlignment
from domainbed_ext.networks.styles.dsu import DSU
from domainbed_ext.networks.styles.efdmix import EFDMix
from domainbed_ext.networks.styles.fourier import FourierMix
from domainbed_ext.networks.styles.mixstyle import MixStyle
from domainbed_ext.networks.styles.restyling import Restyling, add_restyling

_EMA_RATE = 0.001
_STYLES: dict[str, type[Restyling]] = {"vaue": VisualAlignment, "mixstyle": MixStyle, "dsu": DSU, "efdmix": EFDMix}
_STYLE_NAMES = ("none", *_STYLES)
_AVERAGINGS = ("auto", "none", "ema", "sma", "swad")
_SCHEDULES = ("constant", "cosine", "step")


@cache
def space(context: Context, style: str = "none", averaging: str = "auto") -> Space:
    """With these defaults. A part's own hyperparameters, at its paper's values, exist once it is chosen."""

    def placed(tau: float, positions: list[int], min_side: int = 8) -> Space:
        return {
            "tau": Hparam(tau, one_of(0.1, 0.3, 0.5, 1.0), low=0, high=1),
            "align_after": Hparam(positions, low=1),
            "align_min_side": Hparam(min_side, low=1),
        }

    mixing = placed(0.5, [1, 2, 3]) | {
        "mix_alpha": Hparam(0.1, one_of(0.1, 0.2, 0.3), low=1e-3),
        "mix_partners": Hparam("random", choices=("random", "cross_domain")),
    }
    # A ResNet's last map is 7 x 7 at 224 px.
    styles = {"vaue": placed(0.1, [1, 2, 3]), "mixstyle": mixing, "efdmix": mixing, "dsu": placed(0.5, [1, 2, 3, 4], 7)}
    swad = {
        "swad_evaluations": Hparam(50, low=1, high=limits.CHECKPOINTS),
        "swad_n_start": Hparam(3, low=1, high=100),
        "swad_n_end": Hparam(6, low=1, high=100),
        "swad_tolerance": Hparam(1.2 if context.dataset == "VLCS" else 1.3, one_of(1.1, 1.2, 1.3), low=1),
    }
    step = {"lr_step_at": Hparam([0.8], low=0, high=1), "lr_step_factor": Hparam(0.1, low=0, high=1)}
    starting = {"sma_start": Hparam(100, low=0, high=limits.STEPS)}
    return {
        "style": Hparam(style, choices=_STYLE_NAMES, brings=styles),
        "fourier_mix": Hparam(0.0, low=0, high=1),
        "averaging": Hparam(averaging, choices=_AVERAGINGS, brings={"sma": starting, "swad": swad}),
        "lr_schedule": Hparam("constant", choices=_SCHEDULES, brings={"step": step}),
        "lr_warmup": Hparam(0, low=0, high=limits.STEPS),
    }


_USUAL = space(Context())


def chosen(hparams: Hparams, own_space: Space) -> Hparams:
    """The parts' hyperparameters. A plugin that gives one of their names a meaning of its own keeps it."""
    return hparams | {name: ours.default for name, ours in _USUAL.items() if not has(own_space, name)}


def has(own_space: Space, name: str) -> bool:
    own, ours = own_space.get(name), _USUAL[name]
    return own is not None and (own.choices, own.low, own.high) == (ours.choices, ours.low, ours.high)


def settled_averaging(hparams: Hparams) -> Hparams:
    """`auto` averages where `ema_rate` is set. Then the two say the same, however they were given."""
    kind, rate = hparams["averaging"], hparams["ema_rate"]
    kind = ("ema" if rate else "none") if kind == "auto" else kind
    return {"averaging": kind, "ema_rate": (rate or _EMA_RATE) if kind == "ema" else 0.0}


def make_average(network: nn.Module, hparams: Hparams) -> WeightAverage | None:
    if hparams["averaging"] == "sma":
        return UniformAverage(network, hparams["sma_start"])
    if hparams["averaging"] == "swad":
        return DenseAverage(
            network, *(hparams[f"swad_{name}"] for name in ("evaluations", "n_start", "n_end", "tolerance"))
        )
    return WeightAverage(network, hparams["ema_rate"], hparams["ema_warmup"]) if hparams["ema_rate"] else None


def attach(algorithm: Any, hparams: Hparams, num_domains: int) -> None:
    """To an algorithm that its constructor has finished."""
    name = type(algorithm).__name__
    averaged = set(algorithm.average.modules()) if getattr(algorithm, "average", None) else set()
    featurizers = [part for part in algorithm.modules() if isinstance(part, Featurizer) and part not in averaged]
    style = "none" if hparams["style"] == "vaue" and not hparams.get("visual_alignment", True) else hparams["style"]
    if (style != "none" or hparams["fourier_mix"]) and not featurizers:
        raise UserError(f'"style" and "fourier_mix" act on a networks.Featurizer, and {name} has none.')
    if hparams["averaging"] not in ("auto", "none") and not averaged:
        raise UserError(f'"averaging" needs an algorithm that calls start_averaging, and {name} does not.')
    if style != "none":
        make, positions, side = _style(style, hparams, num_domains), hparams["align_after"], hparams["align_min_side"]
        algorithm.aligned_stages = [stage for own in featurizers for stage in add_restyling(own, positions, side, make)]
        if not algorithm.aligned_stages:
            cause = f"no feature map after stages {positions} is {side} px or more"
            warn(f"{name} aligns nothing: {'no block trains' if hparams['train_last_blocks'] == 0 else cause}.")
    if hparams["fourier_mix"]:
        algorithm.fourier_mixing = FourierMix(
            hparams["fourier_mix"], hparams.get("pixel_mean"), hparams.get("pixel_std")
        )
        for featurizer in featurizers:
            featurizer.register_forward_pre_hook(algorithm.fourier_mixing.before)
    if hparams["lr_schedule"] != "constant" or hparams["lr_warmup"]:
        optimizers = [value for value in vars(algorithm).values() if isinstance(value, torch.optim.Optimizer)]
        features = {id(parameter) for parameter in (featurizers or [algorithm])[0].parameters()}
        moving = [o for o in optimizers if any(id(p) in features for group in o.param_groups for p in group["params"])]
        if not moving:
            raise UserError(f'"lr_schedule" needs an optimiser of the features among the attributes of {name}.')
        # Until `set_length` gives the run's own.
        length = algorithm.gradient_steps(algorithm.default_steps(Context(), hparams), hparams)
        algorithm.rate_schedule = Schedule(hparams, optimizers, moving[0], length)


def _style(style: str, hparams: Hparams, num_domains: int) -> Callable[[bool], Restyling]:
    make = partial(_STYLES[style], hparams["tau"])
    if not issubclass(_STYLES[style], MixStyle):
        return make
    across = hparams["mix_partners"] == "cross_domain"
    if across and num_domains < 2:
        raise UserError('"mix_partners": "cross_domain" needs two source domains.')
    return partial(make, alpha=hparams["mix_alpha"], domains=num_domains if across else 1)
