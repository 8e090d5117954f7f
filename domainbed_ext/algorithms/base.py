"""DomainBed's algorithm contract, and the variant of it that never waits for the device."""

import difflib
from abc import ABCMeta
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext import datasets, hparam, limits, networks
from domainbed_ext.algorithms import addons
from domainbed_ext.algorithms.schedule import Schedule
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Needs, Space, log2_uniform_int, log_uniform
from domainbed_ext.log import warn_once
from domainbed_ext.networks.averaging import WeightAverage
from domainbed_ext.runs.settings import DOMAINBED_UNUSED, RUN_SPACE, SPEED_SPACE

Minibatches = Sequence[tuple[Tensor, Tensor]]


class AlgorithmTraits:
    """What sweeps and the loop ask of an algorithm besides `update` and `predict`."""

    MIN_SOURCES = 1
    # A penalty on covariances needs two images of each domain.
    MIN_BATCH_SIZE = 1
    # Attributes that hold no state of the run, and are not saved for resuming.
    TRANSIENT: tuple[str, ...] = ()

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        """DomainBed's defaults and search ranges. Subclasses add their own to these."""
        low = cls.MIN_BATCH_SIZE
        if context.small:
            return {
                "lr": Hparam(1e-3, log_uniform(-4.5, -2.5), low=0),
                "weight_decay": Hparam(0.0, low=0),
                "batch_size": Hparam(64, log2_uniform_int(3, 9), low=low, high=limits.BATCH_SIZE),
            }
        return {
            "lr": pretrained_rate(context, 5e-5),
            "weight_decay": Hparam(0.0, log_uniform(-6, -2), low=0),
            "batch_size": Hparam(
                32, log2_uniform_int(3, 5 if context.dataset == "DomainNet" else 5.5), low=low, high=limits.BATCH_SIZE
            ),
        }

    @classmethod
    def joint_draw(cls, context: Context, seed: int) -> Hparams:
        """Random-search values that are not drawn one name at a time."""
        return {}

    @classmethod
    def default_steps(cls, context: Context, hparams: Hparams) -> int:
        return context.n_steps

    @classmethod
    def gradient_steps(cls, steps: int, hparams: Hparams) -> int:
        """How many of `steps` move the features: the length of the matched ERM control."""
        return steps

    @classmethod
    def check_sources(cls, num_domains: int) -> None:
        if num_domains < cls.MIN_SOURCES:
            raise UserError(
                f"{cls.__name__} needs at least {cls.MIN_SOURCES} source domains, and has {num_domains}. "
                "Hold out fewer domains."
            )

    @classmethod
    def settled(cls, hparams: Hparams, space: Space) -> Hparams:
        """The values that follow from others, so that two ways to say the same give the same run."""
        return {}

    def set_length(self, gradient_steps: int) -> None:
        """Called before the first step."""

    def wants_validation(self, step: int, steps: int) -> bool:
        """Whether `observe_validation` is to be called after this step."""
        return False

    def observe_validation(self, loss: float) -> None:
        """The mean cross-entropy of `network` on the source domains' validation images."""

    def scales_loss(self) -> bool:
        """Whether every gradient step goes through `descend`, which scales the loss for fp16."""
        return getattr(type(self), "step", int).__module__.startswith("domainbed_ext.")

    def takes_cached_prefix(self) -> bool:
        """Whether `x` goes straight into a `Featurizer`, so that it may be the output of that one's frozen prefix."""
        return False

    def uncertainty_mass(self, scores: Tensor) -> Tensor | None:
        """The method's own uncertainty for the scores that `predict` gave, if it has one."""
        return None


class Algorithm(nn.Module, AlgorithmTraits):
    """A domain generalization method. It owns its optimisers."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__()
        self.check_sources(num_domains)
        context = networks.context(hparams, input_shape[-1])
        space = networks.SPACE | hparam.expanded(self.hparam_space(context), hparams)
        _warn_of_unknown_names(type(self).__name__, hparams, space)
        self.hparams = hparam.defaults(space) | hparams
        self.hparams |= self.settled(self.hparams, space)
        self._num_sources = num_domains
        self._has_frozen_part = context.trains != "all"

    def update(self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None) -> dict[str, float]:
        """One step on one (x, y) per source domain. Returns the same keys on every call."""
        raise NotImplementedError

    def predict(self, x: Tensor) -> Tensor:
        """One row of class scores per image."""
        raise NotImplementedError


class _TakesParts(ABCMeta):
    """Attaches the parts once the last constructor has returned, so that no algorithm has to."""

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        algorithm = super().__call__(*arguments, **options)
        addons.attach(algorithm, algorithm._part_hparams(), algorithm._num_sources)
        return algorithm


class BatchedAlgorithm(Algorithm, metaclass=_TakesParts):
    """An algorithm whose step is tensor work alone, so that it can run ahead of a GPU or inside a graph.

    Subclasses set `network` (images to scores), call `start_averaging`, and write `step`.
    """

    network: nn.Module
    average: WeightAverage | None
    # The backbone's stages after which a style part acts.
    aligned_stages: list[str] = []

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return super().hparam_space(context) | {
            "optimizer": Hparam("adam", choices=("adam", "adamw", "sgd")),
            "momentum": Hparam(
                0.9, low=0, high=1, needs=Needs('"optimizer": "sgd"', lambda h: h["optimizer"] == "sgd")
            ),
            "ema_rate": Hparam(0.0, low=0, high=1),
            "ema_warmup": Hparam(True),
            **addons.space(context),
        }

    @classmethod
    def settled(cls, hparams: Hparams, space: Space) -> Hparams:
        ours = "ema_rate" in hparams and addons.has(space, "averaging")
        return addons.settled_averaging(hparams) if ours else {}

    def next_stage(self) -> str:
        """Called once before each step. Steps of one stage must all run the same operations."""
        return "train"

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        """One step on the domains' images, concatenated in runs of `sizes`. It must read no tensor back."""
        raise NotImplementedError

    def update(self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None) -> dict[str, float]:
        images, labels = zip(*minibatches, strict=True)
        values = self.step(self.next_stage(), torch.cat(images), torch.cat(labels), [len(y) for y in labels])
        return {name: value.item() for name, value in values.items()}

    def predict(self, x: Tensor) -> Tensor:
        return self.network(x) if self.average is None else self.average(x)

    def takes_cached_prefix(self) -> bool:
        return type(self).__module__.startswith("domainbed_ext.")  # a plugin's subclass may mix or mask the pixels

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        parameters = [parameter for parameter in parameters if parameter.requires_grad or not self._has_frozen_part]
        lr, decay = self.hparams["lr"], self.hparams["weight_decay"]
        if self.hparams["optimizer"] == "sgd":
            return torch.optim.SGD(parameters, lr, momentum=self.hparams["momentum"], weight_decay=decay)
        adam = torch.optim.AdamW if self.hparams["optimizer"] == "adamw" else torch.optim.Adam
        return adam(parameters, lr, weight_decay=decay)

    def start_averaging(self) -> None:
        self.average = addons.make_average(self.network, self._part_hparams())

    def update_average(self) -> None:
        if self.average is not None:
            self.average.follow(self.network)

    def set_length(self, gradient_steps: int) -> None:
        for module in self.children():
            if isinstance(module, Schedule):
                module.length = gradient_steps

    def wants_validation(self, step: int, steps: int) -> bool:
        return isinstance(self.average, WeightAverage) and self.average.wants_loss(step, steps)

    def observe_validation(self, loss: float) -> None:
        assert self.average is not None
        self.average.observe(loss)

    def _part_hparams(self) -> Hparams:
        return addons.chosen(self.hparams, self.hparam_space(Context()))


def _warn_of_unknown_names(algorithm: str, hparams: Hparams, space: Space) -> None:
    """No error, since DomainBed and its forks pass each algorithm their whole dictionary."""
    known = {*space, *RUN_SPACE, *SPEED_SPACE, *DOMAINBED_UNUSED, "data_augmentation"}
    known.update(*(datasets.get_dataset_class(name).hparam_space() for name in datasets.DATASETS))
    for name in sorted(hparams.keys() - known):
        nearest = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, space, n=1))
        warn_once(f"{algorithm} has no hyperparameter {name!r}, so that has no effect.{nearest}")


def descend(loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
    """One gradient step of these optimisers. No other parameter gets a gradient, decay or momentum."""
    for optimizer in optimizers:
        optimizer.zero_grad()
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    parameters = [p for group in groups for p in group["params"] if p.requires_grad]
    scaler = getattr(optimizers[0], "loss_scaler", None)  # set under fp16
    (loss if scaler is None else scaler.scale(loss)).backward(inputs=parameters)
    for optimizer in optimizers:
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
    if scaler is not None:
        scaler.update()


def pretrained_rate(context: Context, usual: float) -> Hparam:
    """The less of a backbone trains, the higher the rate. docs/backbones.md says where these come from."""
    if context.as_in_papers:
        return Hparam(usual, log_uniform(-5, -3.5), low=0)
    exponent = {"all": -5, "blocks": -4, "adapters": -3, "heads": -3}[context.trains]
    return Hparam(10.0**exponent, log_uniform(exponent - 0.75, exponent + 0.75), low=0)


def papers_space(context: Context, lr: float) -> Space:
    """The optimiser, batch and averaging that CMCL and VAUE share. `lr` is for a pretrained backbone."""
    return {
        "optimizer": Hparam("adamw", choices=("adam", "adamw", "sgd")),
        "lr": Hparam(1e-3, log_uniform(-3.5, -2.5), low=0) if context.small else pretrained_rate(context, lr),
        "weight_decay": Hparam(5e-4, log_uniform(-6, -2), low=0),
        "batch_size": Hparam(64, log2_uniform_int(4, 6.5), low=2, high=limits.BATCH_SIZE),
        "ema_rate": Hparam(0.001, low=0, high=1),
    }
