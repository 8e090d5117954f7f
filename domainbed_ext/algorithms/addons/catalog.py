"""Declares the hyperparameters of the add-ons, and reads their values for an algorithm."""

from functools import cache

from domainbed_ext import hparam
from domainbed_ext.algorithms.addons.styling import STYLES
from domainbed_ext.hparam import Context, Hparam, Hparams, Space, one_of
from domainbed_ext.utils import limits

# The rate of CMCL's and VAUE's moving average, which `"averaging": "ema"` also takes if it is given none.
PAPERS_EMA_RATE = 0.001
EMA_SPACE: Space = {"ema_rate": Hparam(0.0, low=0, high=1), "ema_warmup": Hparam(True)}
PROMPT = Hparam("a photo of a {}.")
# The add-ons that even a class with only `update` takes. The first name of each switches it on.
_FOR_EVERY_ALGORITHM = (("averaging", *EMA_SPACE), ("lr_schedule", "lr_warmup"), ("head_init",))


@cache
def space(context: Context, style: str = "none", averaging: str = "auto") -> Space:
    """Returns the hyperparameters that switch the add-ons on, with the given defaults for `style` and `averaging`.

    Each add-on brings further hyperparameters once it is chosen. Their defaults are those of its paper.
    """
    averaging_spaces = {"sma": {"sma_start": Hparam(100, low=0, high=limits.STEPS)}, "swad": _swad_space(context)}
    step_space = {"lr_step_at": Hparam([0.8], low=0, high=1), "lr_step_factor": Hparam(0.1, low=0, high=1)}
    shared_start_space = {"mild_search": Hparam(False)}
    start_spaces = {"linear_probe": shared_start_space, "text": shared_start_space | {"prompt": PROMPT}}
    return {
        "style": Hparam(style, choices=("none", *STYLES), brings=_style_spaces()),
        "fourier_mix": Hparam(0.0, low=0, high=1),
        "averaging": Hparam(averaging, choices=("auto", "none", "ema", "sma", "swad"), brings=averaging_spaces),
        "lr_schedule": Hparam("constant", choices=("constant", "cosine", "step"), brings={"step": step_space}),
        "lr_warmup": Hparam(0, low=0, high=limits.STEPS),
        "head_init": Hparam("random", choices=("random", *start_spaces), brings=start_spaces),
    }


def _style_spaces() -> dict[str, Space]:
    mixing = _placement_space(tau=0.5, positions=[1, 2, 3]) | {
        "mix_alpha": Hparam(0.1, one_of(0.1, 0.2, 0.3), low=1e-3),
        "mix_partners": Hparam("random", choices=("random", "cross_domain")),
    }
    return {
        "vaue": _placement_space(tau=0.1, positions=[1, 2, 3]),
        "mixstyle": mixing,
        "efdmix": mixing,
        # DSU also acts on a ResNet's last map, which is 7 x 7 at 224 px.
        "dsu": _placement_space(tau=0.5, positions=[1, 2, 3, 4], min_side=7),
    }


def _placement_space(tau: float, positions: list[int], min_side: int = 8) -> Space:
    return {
        "tau": Hparam(tau, one_of(0.1, 0.3, 0.5, 1.0), low=0, high=1),
        "align_after": Hparam(positions, low=1),
        "align_min_side": Hparam(min_side, low=1),
    }


def _swad_space(context: Context) -> Space:
    return {
        "swad_evaluations": Hparam(50, low=1, high=limits.CHECKPOINTS),
        "swad_n_start": Hparam(3, low=1, high=100),
        "swad_n_end": Hparam(6, low=1, high=100),
        "swad_tolerance": Hparam(1.2 if context.dataset == "VLCS" else 1.3, one_of(1.1, 1.2, 1.3), low=1),
        "swad_final": Hparam(True),
    }


_SWITCHES = space(Context())


def is_addon_switch(algorithm_space: Space, name: str) -> bool:
    """Says whether a name in an algorithm's space switches an add-on, and has not been given another meaning."""
    if name not in algorithm_space:
        return False
    definition, switch = algorithm_space[name], _SWITCHES[name]
    return (definition.choices, definition.low, definition.high) == (switch.choices, switch.low, switch.high)


def with_addons(algorithm_space: Space, context: Context) -> Space:
    """Adds averaging, schedules and `head_init` to a space, except where it uses their names for something else."""
    definitions = space(context) | EMA_SPACE
    added: Space = {}
    for names in _FOR_EVERY_ALGORITHM:
        if is_addon_switch(algorithm_space, names[0]) or algorithm_space.keys().isdisjoint(names):
            added |= {name: definitions[name] for name in names if name not in algorithm_space}
    return algorithm_space | added


def addon_hparams(hparams: Hparams, algorithm_space: Space) -> Hparams:
    """Returns the hyperparameters as the add-ons read them: an add-on whose name has another meaning is off."""
    switched_off = {
        name: switch.default for name, switch in _SWITCHES.items() if not is_addon_switch(algorithm_space, name)
    }
    return hparam.defaults(_SWITCHES | EMA_SPACE) | hparams | switched_off


def settled_averaging(hparams: Hparams) -> Hparams:
    """Returns `averaging` and `ema_rate` in agreement with each other, whichever of the two was given."""
    averaging, rate = hparams["averaging"], hparams["ema_rate"]
    if averaging == "auto":
        averaging = "ema" if rate else "none"
    if averaging != "ema":
        return {"averaging": averaging, "ema_rate": 0.0}
    return {"averaging": "ema", "ema_rate": rate or PAPERS_EMA_RATE}
