"""Gives the add-ons to classes in DomainBed's style, which have their own `update` or `predict`.

Such a class knows nothing of averages and schedules, so those two methods are wrapped. The built-in methods, and
plugins that only define `step`, are not wrapped: `BatchedAlgorithm` drives their add-ons itself.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from domainbed_ext.algorithms.addons.averages import averaged_weights, move_average
from domainbed_ext.algorithms.addons.schedule import scheduled_rates


def wrap_update(update: Callable[..., Any]) -> Callable[..., Any]:
    """Returns an `update` that also advances the schedule and moves the average."""

    @functools.wraps(update)
    def wrapped(algorithm: Any, *arguments: Any, **options: Any) -> Any:
        minibatches = arguments[0] if arguments else options.get("minibatches")
        if minibatches and algorithm.declares_network():
            sizes = [len(images) for images, _ in minibatches]
            algorithm._addon_state.image_domains.begin(sizes, minibatches[0][0].device)
        with wrapped_step(algorithm):
            return update(algorithm, *arguments, **options)

    return wrapped


def wrap_predict(predict: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `predict` that sees the averaged weights, except inside a training step."""

    @functools.wraps(predict)
    def wrapped(algorithm: Any, *arguments: Any, **options: Any) -> Any:
        with averaged_weights(algorithm):
            return predict(algorithm, *arguments, **options)

    return wrapped


@contextmanager
def wrapped_step(algorithm: Any) -> Iterator[None]:
    """Treats the block as one training step, however many calls of `update` and `take_step` are nested in it."""
    state = algorithm._addon_state
    if state.is_stepping:
        yield
        return
    with state.stepping(), _average_hidden(algorithm):
        if state.feature_parameters is None:
            with scheduled_rates(algorithm, advances=True):
                yield
            is_gradient_step = True
        else:
            detector = _GradientStepDetector(algorithm)
            # The detector's hook comes first, so that the schedule has advanced when the rates are scaled.
            with (
                register_optimizer_step_pre_hook(detector.before_optimizer),
                scheduled_rates(algorithm, advances=False),
            ):
                yield
            is_gradient_step = detector.finish()
    if is_gradient_step:
        move_average(algorithm)


class _GradientStepDetector:
    """Finds out whether a step moves the features, by watching which optimisers step. If so, the schedule advances."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self._saw_an_optimizer = False
        self._is_gradient_step = False

    def before_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        self._saw_an_optimizer = True
        features = self._algorithm._addon_state.feature_parameters
        if any(not features.isdisjoint(group["params"]) for group in optimizer.param_groups):
            self._count()

    def finish(self) -> bool:
        """Returns whether it was a gradient step. One that used no optimiser moved the weights by hand, and counts."""
        if not self._saw_an_optimizer:
            self._count()
        return self._is_gradient_step

    def _count(self) -> None:
        if self._algorithm._addon_state.has_schedule and not self._is_gradient_step:
            self._algorithm.rate_schedule.advance()
        self._is_gradient_step = True


@contextmanager
def _average_hidden(algorithm: Any) -> Iterator[None]:
    """Takes the average out of the algorithm's modules, since its `update` may train all of `self.parameters()`."""
    state = algorithm._addon_state
    if not state.has_average or state.averaged_names is None:
        yield
        return
    average = algorithm._modules.pop("average")
    try:
        yield
    finally:
        algorithm._modules["average"] = average
