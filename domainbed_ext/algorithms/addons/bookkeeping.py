"""What is done around every algorithm's `step`, `update` and `predict`, so that no algorithm has to remember it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from domainbed_ext.algorithms.addons import schedule
from domainbed_ext.errors import UserError
from domainbed_ext.networks.averaging import WeightAverage, float_tensors
from domainbed_ext.networks.styles.draws import ImageDomains

_WRAPPED = "keeps_books"


class Books:
    """An algorithm's add-ons, and how far its present step has come. It does not refer back to the algorithm."""

    TRANSIENT = ("domains", "features", "depth", "innermost", "counted", "stepped", "weights_chosen")

    def __init__(self) -> None:
        self.domains = ImageDomains()
        # Without a declared `network`, the names of all the modules and parameters that the constructor made.
        self.averaged_names: list[str] | None = None
        self.has_average = self.has_schedule = False
        # If not every step is a gradient step: the parameters that one moves.
        self.features: set[Tensor] | None = None
        # The methods that call `update_average` themselves, and so decide when the average moves.
        self.averaging_by_hand: set[str] = set()
        self.depth, self.innermost = 0, ""
        self.counted = self.stepped = self.weights_chosen = False


def average_of(algorithm: Any) -> WeightAverage | None:
    average = getattr(algorithm, "average", None) if algorithm._books.has_average else None
    return average if isinstance(average, WeightAverage) else None


def online_model(algorithm: Any) -> nn.Module:
    """What the average is a copy of."""
    if algorithm._books.averaged_names is None:
        return algorithm.network
    whole = nn.Module()
    for name in algorithm._books.averaged_names:
        setattr(whole, name, getattr(algorithm, name))
    return whole


@contextmanager
def training_step(algorithm: Any, method: str = "") -> Iterator[None]:
    """Moves the schedule and the average once, however many calls of `step` and `update` are made inside."""
    books = algorithm._books
    books.depth, books.innermost = books.depth + 1, method
    try:
        outermost = books.depth == 1 and (books.has_average or books.has_schedule)
        with _with_addons(algorithm, books) if outermost else nullcontext():
            yield
    finally:
        books.depth -= 1


@contextmanager
def _with_addons(algorithm: Any, books: Books) -> Iterator[None]:
    books.counted = books.stepped = False
    before = _average_version(algorithm)
    with ExitStack() as stack:
        if books.features is None:
            _count_gradient_step(algorithm, books)
        if books.features is not None or books.has_schedule:
            # For all optimisers, since an algorithm may wrap its own, or make new ones as it goes.
            stack.enter_context(register_optimizer_step_pre_hook(functools.partial(_before_optimizer, algorithm)))
        if books.averaged_names is not None:
            # The algorithm may take all of `self.parameters()` to be its own.
            stack.callback(algorithm._modules.__setitem__, "average", algorithm._modules.pop("average"))
        yield
    if not books.stepped:
        _count_gradient_step(algorithm, books)
    if _average_version(algorithm) != before:
        books.averaging_by_hand.add(books.innermost)
    elif books.counted and books.innermost not in books.averaging_by_hand:
        _follow(algorithm)


def _average_version(algorithm: Any) -> object:
    """Changes whenever the average follows, without reading from the device."""
    average = average_of(algorithm)
    return average is not None and (id(average), average.updates._version)


def _count_gradient_step(algorithm: Any, books: Books) -> None:
    if books.has_schedule and not books.counted:
        algorithm.rate_schedule.advance()
        # Now too, for code that reads a rate without calling `step`.
        for optimizer in vars(algorithm).values():
            if isinstance(optimizer, torch.optim.Optimizer):
                _scale_rates(algorithm, optimizer)
    books.counted = True


def _before_optimizer(algorithm: Any, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    books = algorithm._books
    books.stepped = True
    if books.features and any(p in books.features for group in optimizer.param_groups for p in group["params"]):
        _count_gradient_step(algorithm, books)
    if books.has_schedule:
        _scale_rates(algorithm, optimizer)


def _scale_rates(algorithm: Any, optimizer: torch.optim.Optimizer) -> None:
    refuse(algorithm, "lr_schedule", "it sets its own rates" if schedule.was_changed(optimizer) else None)
    algorithm.rate_schedule.scale(optimizer, as_tensor=algorithm.declares_network())


def _follow(algorithm: Any) -> None:
    if (average := average_of(algorithm)) is None:
        return
    online = online_model(algorithm)
    if algorithm._books.averaged_names is not None and _shapes(online) != _shapes(average.model):
        refuse(algorithm, "averaging", "its modules gain or resize tensors as it trains. Make them in the constructor")
    average.follow(online)


def refuse(algorithm: Any, addon: str, reason: str | None) -> None:
    if reason:
        raise UserError(f'{type(algorithm).__name__} cannot take "{addon}": {reason}.')


@contextmanager
def weights(algorithm: Any, averaged: bool) -> Iterator[None]:
    """Meanwhile the algorithm's own modules hold the average, or else not. A step always has the online weights."""
    books, average = algorithm._books, average_of(algorithm)
    if average is None or books.depth or books.weights_chosen:
        yield
        return
    online = float_tensors(online_model(algorithm)) if averaged else []
    own = [tensor.data for tensor in online]
    books.weights_chosen = True
    try:
        for tensor, mean in zip(online, float_tensors(average.model), strict=averaged):
            tensor.data = mean.data
        yield
    finally:
        books.weights_chosen = False
        for tensor, data in zip(online, own, strict=True):
            tensor.data = data


@torch.no_grad()
def adopt_average(algorithm: Any) -> None:
    """Ends training: the average becomes the only weights, so that `predict` can be traced."""
    if (average := average_of(algorithm)) is not None:
        torch._foreach_copy_(float_tensors(online_model(algorithm)), float_tensors(average.model))
        algorithm.average, algorithm._books.has_average = None, False


def _shapes(model: nn.Module) -> list[torch.Size]:
    return [tensor.shape for tensor in float_tensors(model)]


def wrap_methods(cls: type) -> None:
    """The `step`, `update` and `predict` that this class defines, or takes from a class that is no algorithm."""
    wrappers = {"update": _as_step, "predict": _with_average} | (
        {"step": _as_step} if hasattr(cls, "next_stage") else {}
    )
    for name, wrap in wrappers.items():
        method = getattr(cls, name, None)
        if callable(method) and (name in vars(cls) or not hasattr(method, _WRAPPED)):
            wrapped = functools.wraps(method)(wrap(method))
            setattr(wrapped, _WRAPPED, True)
            setattr(cls, name, wrapped)


def _as_step(method: Callable[..., Any]) -> Callable[..., Any]:
    name = method.__qualname__

    def step(algorithm: Any, *arguments: Any, **options: Any) -> Any:
        _note_domains(algorithm._books.domains, [*arguments, *options.values()])
        with training_step(algorithm, name):
            return method(algorithm, *arguments, **options)

    return step


def _note_domains(domains: ImageDomains, arguments: Sequence[Any]) -> None:
    match arguments:
        case [str(), Tensor() as x, Tensor(), [*sizes]]:
            domains.begin(sizes, x.device)
        case [[(Tensor() as x, _), *_] as minibatches, *_]:
            domains.begin([len(images) for images, _ in minibatches], x.device)


def _with_average(method: Callable[..., Any]) -> Callable[..., Any]:
    def predict(algorithm: Any, *arguments: Any, **options: Any) -> Any:
        with nullcontext() if hasattr(method, "reads_average") else weights(algorithm, averaged=True):
            return method(algorithm, *arguments, **options)

    return predict
