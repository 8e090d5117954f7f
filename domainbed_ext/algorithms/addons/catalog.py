"""The add-ons that algorithms take by hyperparameter: weight averaging, a schedule, a style and Fourier mixing."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from domainbed_ext import hparam
from domainbed_ext.algorithms.addons.bookkeeping import online_model, refuse
from domainbed_ext.algorithms.addons.reachable import reachable
from domainbed_ext.algorithms.addons.schedule import Schedule, full_rate
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Space, one_of
from domainbed_ext.networks import Featurizer
from domainbed_ext.networks.averaging import WeightAverage, float_tensors
from domainbed_ext.networks.averaging.sma import UniformAverage
from domainbed_ext.networks.averaging.swad import DenseAverage
from domainbed_ext.networks.styles.alignment import VisualAlignment
from domainbed_ext.networks.styles.draws import ImageDomains
from domainbed_ext.networks.styles.dsu import DSU
from domainbed_ext.networks.styles.efdmix import EFDMix
from domainbed_ext.networks.styles.fourier import FourierMix
from domainbed_ext.networks.styles.mixstyle import MixStyle
from domainbed_ext.networks.styles.restyling import Restyling, add_restyling
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn

_EMA_RATE = 0.001
_STYLES: dict[str, type[Restyling]] = {"vaue": VisualAlignment, "mixstyle": MixStyle, "dsu": DSU, "efdmix": EFDMix}
_STYLE_NAMES = ("none", *_STYLES)
_AVERAGINGS = ("auto", "none", "ema", "sma", "swad")
_SCHEDULES = ("constant", "cosine", "step")


@cache
def space(context: Context, style: str = "none", averaging: str = "auto") -> Space:
    """With these defaults. An add-on's own hyperparameters, at its paper's values, exist once it is chosen."""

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
        "swad_final": Hparam(True),
    }
    step = {"lr_step_at": Hparam([0.8], low=0, high=1), "lr_step_factor": Hparam(0.1, low=0, high=1)}
    starting = {"sma_start": Hparam(100, low=0, high=limits.STEPS)}
    probed = {"mild_search": Hparam(False)}
    return {
        "style": Hparam(style, choices=_STYLE_NAMES, brings=styles),
        "fourier_mix": Hparam(0.0, low=0, high=1),
        "averaging": Hparam(averaging, choices=_AVERAGINGS, brings={"sma": starting, "swad": swad}),
        "lr_schedule": Hparam("constant", choices=_SCHEDULES, brings={"step": step}),
        "lr_warmup": Hparam(0, low=0, high=limits.STEPS),
        "head_init": Hparam("random", choices=("random", "linear_probe"), brings={"linear_probe": probed}),
    }


_USUAL = space(Context())
EMA_SPACE: Space = {"ema_rate": Hparam(0.0, low=0, high=1), "ema_warmup": Hparam(True)}


def completed(own_space: Space, context: Context) -> Space:
    """With averaging, a schedule and `head_init`, but for those whose names the algorithm has its own use for."""
    usual = space(context) | EMA_SPACE
    added: Space = {}
    for names in (("averaging", *EMA_SPACE), ("lr_schedule", "lr_warmup"), ("head_init",)):
        if has(own_space, names[0]) or own_space.keys().isdisjoint(names):
            added |= {name: usual[name] for name in names if name not in own_space}
    return own_space | added


def chosen(hparams: Hparams, own_space: Space) -> Hparams:
    """The add-ons' hyperparameters. A plugin that gives one of their names a meaning of its own keeps it."""
    not_ours = {name: ours.default for name, ours in _USUAL.items() if not has(own_space, name)}
    return hparam.defaults(_USUAL | EMA_SPACE) | hparams | not_ours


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
    """To an algorithm that its constructor has finished. The average is copied before any hook is added."""
    _attach_average(algorithm, hparams)
    featurizers = trained_featurizers(algorithm)
    _attach_styles(algorithm, featurizers, hparams, num_domains)
    if hparams["lr_schedule"] != "constant" or hparams["lr_warmup"]:
        _attach_schedule(algorithm, hparams)
    if hparams["head_init"] == "linear_probe" and not linear_heads(algorithm):
        refuse(algorithm, "head_init", "it has no linear layer from one featurizer's features to the classes")
    if algorithm.has_other_steps():
        features = {p for module in featurizers for p in module.parameters() if p.requires_grad}
        algorithm._books.features = features or set(_trained(algorithm).parameters())


def trained_featurizers(algorithm: Any) -> list[Featurizer]:
    """Those of the declared network alone, and not a teacher's."""
    return [module for module in _trained(algorithm).modules() if isinstance(module, Featurizer)]


def linear_heads(algorithm: Any) -> list[nn.Linear]:
    """Every layer from the features straight to class scores, those of an average or a teacher too."""
    featurizers = trained_featurizers(algorithm)
    shape = (len(algorithm.class_names), featurizers[0].n_outputs) if len(featurizers) == 1 else None
    inside = {part for module in algorithm.modules() if isinstance(module, Featurizer) for part in module.modules()}
    return [m for m in algorithm.modules() if isinstance(m, nn.Linear) and m not in inside and m.weight.shape == shape]


def _trained(algorithm: Any) -> nn.Module:
    return algorithm._modules.get("network", algorithm._modules.get("featurizer", algorithm))


def _attach_average(algorithm: Any, hparams: Hparams) -> None:
    books, wanted = algorithm._books, settled_averaging(hparams)["averaging"] != "none"
    refuse(algorithm, "averaging", algorithm.CANNOT_TAKE.get("averaging") if wanted else None)
    if algorithm.declares_network():
        books.has_average = algorithm.average is not None  # its first use makes it
    elif wanted:
        taken = getattr(algorithm, "average", None) is not None
        refuse(algorithm, "averaging", "it has an attribute `average` of its own" if taken else None)
        # By every name, so that a module which is registered twice is found under both.
        held = (*algorithm._modules.items(), *algorithm._parameters.items())
        books.averaged_names = [name for name, value in held if value is not None]
        online = online_model(algorithm)
        refuse(algorithm, "averaging", None if float_tensors(online) else "its constructor makes no parameter")
        algorithm.average, books.has_average = make_average(online, hparams | settled_averaging(hparams)), True


def _attach_schedule(algorithm: Any, hparams: Hparams) -> None:
    optimizers = [value for value in reachable(algorithm) if isinstance(value, torch.optim.Optimizer)]
    absent = None if optimizers else "its constructor makes no torch optimiser"
    refuse(algorithm, "lr_schedule", algorithm.CANNOT_TAKE.get("lr_schedule") or absent)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            full_rate(group)
    algorithm.rate_schedule = Schedule(hparams, length=algorithm.run_length)
    algorithm._books.has_schedule = True


def _attach_styles(algorithm: Any, featurizers: list[Featurizer], hparams: Hparams, num_domains: int) -> None:
    name = type(algorithm).__name__
    style = "none" if hparams["style"] == "vaue" and not hparams.get("visual_alignment", True) else hparams["style"]
    if (style != "none" or hparams["fourier_mix"]) and not featurizers:
        raise UserError(f'"style" and "fourier_mix" act on a networks.Featurizer in `network`, and {name} has none.')
    if style != "none":
        make = _style(style, hparams, num_domains, algorithm._books.domains)
        positions, side = hparams["align_after"], hparams["align_min_side"]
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


def _style(style: str, hparams: Hparams, num_domains: int, domains: ImageDomains) -> Callable[[bool], Restyling]:
    make = partial(_STYLES[style], hparams["tau"])
    if not issubclass(_STYLES[style], MixStyle):
        return make
    if hparams["mix_partners"] != "cross_domain":
        return partial(make, alpha=hparams["mix_alpha"])
    if num_domains < 2:
        raise UserError('"mix_partners": "cross_domain" needs two source domains.')
    return partial(make, alpha=hparams["mix_alpha"], domains=num_domains, image_domains=domains)
