"""The base classes of algorithms: DomainBed's contract, and a variant of it that never waits for the device."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext import datasets, hparam, networks
from domainbed_ext.algorithms.addons import averages, catalog, schedule, wrapping
from domainbed_ext.algorithms.traits import AlgorithmTraits, pretrained_rate
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Needs, Space, log2_uniform_int, log_uniform
from domainbed_ext.networks.averaging import WeightAverage
from domainbed_ext.runs.settings import DOMAINBED_UNUSED, RUN_SPACE, SPEED_SPACE
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn_once

Minibatches = Sequence[tuple[Tensor, Tensor]]
_OPTIMIZERS = ("adam", "adamw", "sgd", "nesterov")
_MOMENTUM = 0.9


class Algorithm(nn.Module, AlgorithmTraits, drives_addons=True):
    """A domain generalization method, as in DomainBed: it owns its optimisers, and has `update` and `predict`.

    Args:
        input_shape: The channels, height and width of one image.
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
        self._init_traits(num_classes, num_domains)

    def update(self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None) -> dict[str, float]:
        """Takes one training step.

        Args:
            minibatches: One `(x, y)` per source domain. `x` is augmented and normalised.
            unlabeled: One batch of images per target domain, under `--task domain_adaptation`.

        Returns:
            Numbers for the records, under the same keys on every call.
        """
        raise NotImplementedError

    def predict(self, x: Tensor) -> Tensor:
        """Returns one row of class scores per normalised image. Outside a step it sees any averaged weights."""
        raise NotImplementedError

    def make_optimizer(self, parameters: Iterable[nn.Parameter] | Iterable[dict[str, Any]]) -> torch.optim.Optimizer:
        """Returns the optimiser that `optimizer`, `lr`, `weight_decay` and `momentum` ask for. By default it is Adam.

        Args:
            parameters: Parameters, or groups of them with settings of their own, as torch's optimisers take. Those of
                a backbone's frozen blocks are left out.

        Returns:
            A new optimiser. Keep it in an attribute, so that it follows the schedule and resumes.
        """
        given: list[Any] = list(parameters)
        groups = [dict(group) for group in given] if given and isinstance(given[0], dict) else [{"params": given}]
        for group in groups:
            members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
            group["params"] = [member for member in members if not self._has_frozen_part or member.requires_grad]
        if not any(group["params"] for group in groups):
            raise UserError(f"{type(self).__name__} gives `make_optimizer` no parameter that trains.")
        lr, decay = self.hparams["lr"], self.hparams["weight_decay"]
        if uses_sgd(self.hparams):
            momentum = self.hparams.get("momentum", _MOMENTUM)
            nesterov = self.hparams["optimizer"] == "nesterov" and momentum > 0
            return torch.optim.SGD(groups, lr, momentum=momentum, weight_decay=decay, nesterov=nesterov)
        if self.hparams.get("optimizer") == "adamw":
            return torch.optim.AdamW(groups, lr, weight_decay=decay)
        return torch.optim.Adam(groups, lr, weight_decay=decay)


class BatchedAlgorithm(Algorithm, drives_addons=True):
    """An algorithm whose step is tensor work alone, so that it can run ahead of a GPU or inside a CUDA graph.

    The constructor, which takes `Algorithm`'s arguments, sets `network` (images to class scores) and the optimisers.
    Styles and averaging act on that network. A subclass defines `step`, and `take_step` adds the add-ons to it.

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
    # The weight average of `network`, which predicts. It is made once the constructor has returned.
    average: WeightAverage | None
    # The backbone's stages after which a style acts.
    aligned_stages: list[str] = []

    def next_stage(self) -> str:
        """Returns the name of the next step's stage. All steps of one stage must run the same operations."""
        return "train"

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        """Computes the loss and steps the optimisers, without reading any tensor back.

        Args:
            stage: What `next_stage` returned.
            x: The source domains' images, concatenated, augmented and normalised.
            y: Their labels.
            sizes: The number of images of each domain, in their order.

        Returns:
            Detached scalar tensors for the records, under the same keys on every call.
        """
        raise NotImplementedError

    def moves_average(self, stage: str) -> bool:
        """Says whether the weight average follows a step of this stage. A schedule counts the same steps."""
        return True

    def take_step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        """Runs `step` at the scheduled learning rates, and then moves the weight average."""
        state = self._addon_state
        state.image_domains.begin(sizes, x.device)
        if state.is_wrapped:
            with wrapping.wrapped_step(self):
                return self.step(stage, x, y, sizes)

        is_gradient_step = self.moves_average(stage)
        with state.stepping(), schedule.scheduled_rates(self, advances=is_gradient_step):
            values = self.step(stage, x, y, sizes)
        if is_gradient_step:
            averages.move_average(self)
        return values

    def update(self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None) -> dict[str, float]:
        images, labels = zip(*minibatches, strict=True)
        sizes = [len(domain_labels) for domain_labels in labels]
        values = self.take_step(self.next_stage(), torch.cat(images), torch.cat(labels), sizes)
        return {name: value.item() for name, value in values.items()}

    def predict(self, x: Tensor) -> Tensor:
        average = averages.average_of(self)
        # An `update` in DomainBed's style takes its loss from `predict`, and needs the online weights for that.
        is_for_a_loss = self._addon_state.is_stepping and self._has_own_update() and torch.is_grad_enabled()
        if average is None or is_for_a_loss:
            return self.network(x)
        return average(x)

    def predict_online(self, x: Tensor) -> Tensor:
        return self.network(x) if self.declares_network() else super().predict_online(x)

    @property
    def image_domains(self) -> Tensor:
        """The source domain of each image of `x` during a step, counted from 0.

        Copies of the batch that follow one another are understood. A step that arranges its images in another way
        sets this, so that `"mix_partners": "cross_domain"` stays right.
        """
        return self._addon_state.image_domains.of_batch()

    @image_domains.setter
    def image_domains(self, domains: Tensor) -> None:
        self._addon_state.image_domains.declared = domains

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return super().hparam_space(context) | {
            "optimizer": Hparam("adam", choices=_OPTIMIZERS),
            "momentum": Hparam(_MOMENTUM, low=0, high=1, needs=Needs('"optimizer": "sgd"', uses_sgd)),
            **catalog.EMA_SPACE,
            **catalog.space(context),
        }

    def declares_network(self) -> bool:
        return "network" in self._modules

    def _predicts_with(self) -> nn.Module:
        return self.network if self.declares_network() and type(self).predict is BatchedAlgorithm.predict else self

    def _attach_addons(self) -> None:
        super()._attach_addons()
        if not hasattr(self, "average"):
            self.average = None
        # A class may say how many of its steps are gradient steps, and leave it to the wrapping to find out which.
        names_its_gradient_steps = "moves_average" in vars(self._nearest_definer("moves_average", "gradient_steps"))
        self._addon_state.is_wrapped = self._has_own_update() or not names_its_gradient_steps

    def _has_own_update(self) -> bool:
        return type(self).update is not BatchedAlgorithm.update


def _warn_of_unknown_names(algorithm: str, hparams: Hparams, space: Space) -> None:
    """Warns of hyperparameters that nothing reads. DomainBed passes its whole dictionary, so they are no error."""
    known = {*space, *RUN_SPACE, *SPEED_SPACE, *DOMAINBED_UNUSED, "data_augmentation"}
    for dataset in datasets.DATASETS:
        known.update(datasets.get_dataset_class(dataset).hparam_space())
    for name in sorted(hparams.keys() - known):
        message = f"{algorithm} has no hyperparameter {name!r}, so that has no effect."
        nearest = difflib.get_close_matches(name, space, n=1)
        if nearest:
            message += f" Did you mean {nearest[0]!r}?"
        warn_once(message)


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
    parameters = []
    for optimizer in optimizers:
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            parameters += [parameter for parameter in group["params"] if parameter.requires_grad]
    scaler = getattr(optimizers[0], "loss_scaler", None)  # the loop sets it under fp16
    if scaler is None:
        loss.backward(inputs=parameters)
        for optimizer in optimizers:
            optimizer.step()
    else:
        scaler.scale(loss).backward(inputs=parameters)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()


def uses_sgd(hparams: Hparams) -> bool:
    """Says whether the optimiser is SGD, with plain momentum or Nesterov's."""
    return hparams.get("optimizer") in ("sgd", "nesterov")


def papers_space(context: Context, lr: float) -> Space:
    """Returns the optimiser, batch and moving average that CMCL and VAUE share. `lr` is for a pretrained backbone."""
    return {
        "optimizer": Hparam("adamw", choices=_OPTIMIZERS),
        "lr": Hparam(1e-3, log_uniform(-3.5, -2.5), low=0) if context.small else pretrained_rate(context, lr),
        "weight_decay": Hparam(5e-4, log_uniform(-6, -2), low=0),
        "batch_size": Hparam(64, log2_uniform_int(4, 6.5), low=2, high=limits.BATCH_SIZE),
        "ema_rate": Hparam(catalog.PAPERS_EMA_RATE, low=0, high=1),
    }
