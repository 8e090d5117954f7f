"""DomainBed's algorithm contract, and the variant of it that never waits for the device."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext import datasets, hparam, networks
from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.algorithms.traits import AlgorithmTraits, pretrained_rate
from domainbed_ext.hparam import Context, Hparam, Hparams, Needs, Space, log2_uniform_int, log_uniform
from domainbed_ext.networks.averaging import WeightAverage
from domainbed_ext.runs.settings import DOMAINBED_UNUSED, RUN_SPACE, SPEED_SPACE
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn_once

Minibatches = Sequence[tuple[Tensor, Tensor]]
_OPTIMIZERS = ("adam", "adamw", "sgd", "nesterov")


class Algorithm(nn.Module, AlgorithmTraits):
    """A domain generalization method, as in DomainBed: it owns its optimisers, and has `update` and `predict`.

    Args:
        input_shape: Of one image: channels, height and width.
        num_classes: The number of classes. `self.class_names` has their names.
        num_domains: The number of source domains.
        hparams: The hyperparameters. `self.hparams` has them, with the defaults of those that are left out.

    Examples:
        >>> import torch
        >>> from domainbed_ext import algorithms, networks
        >>> class Plain(algorithms.Algorithm):
        ...     def __init__(self, input_shape, num_classes, num_domains, hparams):
        ...         super().__init__(input_shape, num_classes, num_domains, hparams)
        ...         self.featurizer = networks.Featurizer(input_shape, self.hparams)
        ...         self.classifier = networks.Classifier(self.featurizer.n_outputs, num_classes)
        ...         self.optimizer = torch.optim.Adam(self.parameters(), self.hparams["lr"])
        ...
        ...     def update(self, minibatches, unlabeled=None):
        ...         x, y = map(torch.cat, zip(*minibatches))
        ...         loss = torch.nn.functional.cross_entropy(self.predict(x), y)
        ...         algorithms.descend(loss, self.optimizer)
        ...         return {"loss": loss.item()}
        ...
        ...     def predict(self, x):
        ...         return self.classifier(self.featurizer(x))
        >>> algorithm = Plain((3, 32, 32), 10, 2, {"averaging": "sma"})
        >>> list(algorithm.update([(torch.rand(4, 3, 32, 32), torch.arange(4))] * 2))
        ['loss']
    """

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__()
        self.check_sources(num_domains)
        context = networks.context(hparams, input_shape[-1])
        space = networks.SPACE | hparam.expanded(self.whole_space(context), hparams)
        _warn_of_unknown_names(type(self).__name__, hparams, space)
        self.hparams = hparam.defaults(space) | self.implied_by(hparams) | hparams
        self.hparams |= self.settled(self.hparams, space)
        self._has_frozen_part = context.trains != "all"
        self._begin(num_classes, num_domains)

    def update(self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None) -> dict[str, float]:
        """Takes one training step.

        Args:
            minibatches: One `(x, y)` per source domain. `x` is augmented and normalised.
            unlabeled: Under `--task domain_adaptation`, one batch of images per target.

        Returns:
            Numbers for the records, under the same keys on every call.
        """
        raise NotImplementedError

    def predict(self, x: Tensor) -> Tensor:
        """One row of class scores per normalised image. Outside a step it sees the averaged weights, if any."""
        raise NotImplementedError


class BatchedAlgorithm(Algorithm):
    """An algorithm whose step is tensor work alone, so that it can run ahead of a GPU or inside a CUDA graph.

    The constructor, which takes `Algorithm`'s arguments, sets `network` (images to class scores) and the optimisers.
    Styles and averaging act on that network.

    Examples:
        >>> import torch
        >>> from domainbed_ext import algorithms, networks
        >>> class Brier(algorithms.BatchedAlgorithm):
        ...     def __init__(self, input_shape, num_classes, num_domains, hparams):
        ...         super().__init__(input_shape, num_classes, num_domains, hparams)
        ...         self.featurizer = networks.Featurizer(input_shape, self.hparams)
        ...         self.classifier = networks.Classifier(self.featurizer.n_outputs, num_classes)
        ...         self.network = torch.nn.Sequential(self.featurizer, self.classifier)
        ...         self.optimizer = self.make_optimizer(self.network.parameters())
        ...
        ...     def step(self, stage, x, y, sizes):
        ...         p = self.network(x).softmax(1)
        ...         loss = (p.square().sum(1) - 2 * p.gather(1, y[:, None])[:, 0]).mean()
        ...         algorithms.descend(loss, self.optimizer)
        ...         return {"loss": loss.detach()}
        >>> algorithm = Brier((3, 32, 32), 10, 2, {"style": "mixstyle", "lr_schedule": "cosine"})
        >>> list(algorithm.update([(torch.rand(4, 3, 32, 32), torch.arange(4))] * 2))
        ['loss']
    """

    network: nn.Module
    average: WeightAverage | None
    # The backbone's stages after which a style acts.
    aligned_stages: list[str] = []

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return super().hparam_space(context) | {
            "optimizer": Hparam("adam", choices=_OPTIMIZERS),
            "momentum": Hparam(0.9, low=0, high=1, needs=Needs('"optimizer": "sgd"', uses_sgd)),
            **catalog.EMA_SPACE,
            **catalog.space(context),
        }

    def __getattr__(self, name: str) -> Any:
        # Made when the constructor has finished, unless that asks for it sooner.
        if name == "average" and name not in self._modules:
            if not self.declares_network():
                return None
            self.start_averaging()
            return self.average
        return super().__getattr__(name)

    def declares_network(self) -> bool:
        return "network" in self._modules

    @property
    def image_domains(self) -> Tensor:
        """During a step, the source domain of each image of `x`, from 0.

        Copies of the batch that follow one another are understood. A step that arranges images otherwise sets this,
        so that `"mix_partners": "cross_domain"` stays right.
        """
        return self._books.domains.of_batch()

    @image_domains.setter
    def image_domains(self, domains: Tensor) -> None:
        self._books.domains.declared = domains

    def next_stage(self) -> str:
        """Names the kind of the next step. Steps of one stage must all run the same operations."""
        return "train"

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        """Takes one training step, without reading any tensor back.

        Args:
            stage: What `next_stage` returned.
            x: The source domains' images, concatenated, augmented and normalised.
            y: Their labels.
            sizes: The number of images of each domain, in their order.

        Returns:
            Detached scalar tensors for the records, under the same keys on every call.
        """
        raise NotImplementedError

    def take_step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        """Runs `step` together with the schedule and the weight average."""
        return self.step(stage, x, y, sizes)

    def update(self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None) -> dict[str, float]:
        images, labels = zip(*minibatches, strict=True)
        values = self.take_step(self.next_stage(), torch.cat(images), torch.cat(labels), [len(y) for y in labels])
        return {name: value.item() for name, value in values.items()}

    def predict(self, x: Tensor) -> Tensor:
        # An `update` in DomainBed's style takes its loss from `predict`.
        trains = self._books.depth and type(self).update is not BatchedAlgorithm.update and torch.is_grad_enabled()
        return self.network(x) if self.average is None or trains else self.average(x)

    predict.reads_average = True  # type: ignore[attr-defined]

    def predict_online(self, x: Tensor) -> Tensor:
        return self.network(x) if self.declares_network() else super().predict_online(x)

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """The optimiser that the hyperparameters ask for, over those of the parameters that are not frozen."""
        parameters = [parameter for parameter in parameters if parameter.requires_grad or not self._has_frozen_part]
        lr, decay = self.hparams["lr"], self.hparams["weight_decay"]
        if uses_sgd(self.hparams):
            momentum = self.hparams["momentum"]
            nesterov = self.hparams["optimizer"] == "nesterov" and momentum > 0
            return torch.optim.SGD(parameters, lr, momentum=momentum, weight_decay=decay, nesterov=nesterov)
        adam = torch.optim.AdamW if self.hparams["optimizer"] == "adamw" else torch.optim.Adam
        return adam(parameters, lr, weight_decay=decay)

    def start_averaging(self) -> None:
        """Starts the average from the present weights. Without this call, it starts when the constructor returns."""
        self.average = catalog.make_average(self.network, self._addon_hparams())

    def update_average(self) -> None:
        """Never needed. From its first call, a `step` that calls this decides itself when the average moves."""
        if self.average is not None:
            self.average.follow(self.network)


def _warn_of_unknown_names(algorithm: str, hparams: Hparams, space: Space) -> None:
    """No error, since DomainBed and its forks pass each algorithm their whole dictionary."""
    known = {*space, *RUN_SPACE, *SPEED_SPACE, *DOMAINBED_UNUSED, "data_augmentation"}
    known.update(*(datasets.get_dataset_class(name).hparam_space() for name in datasets.DATASETS))
    for name in sorted(hparams.keys() - known):
        nearest = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, space, n=1))
        warn_once(f"{algorithm} has no hyperparameter {name!r}, so that has no effect.{nearest}")


def descend(loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
    """Takes one step of these optimisers. No other parameter gets a gradient, decay or momentum.

    Args:
        loss: A scalar. Under fp16 it is scaled here.
        *optimizers: Their gradients are zeroed first.

    Examples:
        >>> import torch
        >>> weight = torch.nn.Parameter(torch.ones(()))
        >>> descend(weight**2, torch.optim.SGD([weight], lr=0.25))
        >>> weight.item()
        0.5
    """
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


def uses_sgd(hparams: Hparams) -> bool:
    """Says whether the optimiser is SGD, with plain momentum or Nesterov's."""
    return hparams.get("optimizer") in ("sgd", "nesterov")


def papers_space(context: Context, lr: float) -> Space:
    """The optimiser, batch and averaging that CMCL and VAUE share. `lr` is for a pretrained backbone."""
    return {
        "optimizer": Hparam("adamw", choices=_OPTIMIZERS),
        "lr": Hparam(1e-3, log_uniform(-3.5, -2.5), low=0) if context.small else pretrained_rate(context, lr),
        "weight_decay": Hparam(5e-4, log_uniform(-6, -2), low=0),
        "batch_size": Hparam(64, log2_uniform_int(4, 6.5), low=2, high=limits.BATCH_SIZE),
        "ema_rate": Hparam(0.001, low=0, high=1),
    }
