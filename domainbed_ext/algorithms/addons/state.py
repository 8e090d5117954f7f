"""The record of which add-ons an algorithm has, and of what it is doing at the moment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor

from domainbed_ext.errors import UserError
from domainbed_ext.networks.styles.draws import ImageDomains


class AddonState:
    """Records how the add-ons are attached to one algorithm.

    It does not refer back to the algorithm, whose memory is therefore free as soon as it is dropped.

    Attributes:
        has_average: The algorithm's `average` is the add-on.
        averaged_names: The modules and parameters that are averaged, or None if that is the algorithm's `network`.
        has_schedule: The algorithm's `rate_schedule` is the add-on.
        has_hidden_optimizers: A step may use optimisers other than those in the algorithm's own attributes.
        is_wrapped: `wrapping.wrapped_step` drives the add-ons, in place of `take_step`.
        feature_parameters: The parameters that a gradient step moves, or None if every step is a gradient step.
        image_domains: The source domain of each image of the current step.
        second_view: Those images under another draw of the augmentation, if the algorithm asks for that.
        is_stepping: A training step is under way.
        weights_are_chosen: A block of `averaged_weights` or `online_weights` is open.
    """

    # Constructing the algorithm gives all of this again, so none of it is saved for resuming.
    TRANSIENT = (
        "has_average",
        "averaged_names",
        "has_schedule",
        "has_hidden_optimizers",
        "is_wrapped",
        "feature_parameters",
        "image_domains",
        "second_view",
        "is_stepping",
        "weights_are_chosen",
    )

    def __init__(self) -> None:
        self.has_average = False
        self.averaged_names: list[str] | None = None
        self.has_schedule = False
        self.has_hidden_optimizers = False
        self.is_wrapped = False
        self.feature_parameters: set[Tensor] | None = None
        self.image_domains = ImageDomains()
        self.second_view: Tensor | None = None
        self.is_stepping = False
        self.weights_are_chosen = False

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Marks the block as a training step, in which the algorithm's modules always hold the online weights."""
        was_stepping = self.is_stepping
        self.is_stepping = True
        try:
            yield
        finally:
            self.is_stepping = was_stepping


def refuse(algorithm: Any, addon: str, reason: str) -> NoReturn:
    """Raises the error that says why an algorithm cannot take an add-on."""
    raise UserError(f'{type(algorithm).__name__} cannot take "{addon}": {reason}.')
