"""What an algorithm keeps outside its attributes and its state dict resumes exactly, or is refused."""

import functools
import io
import itertools

import pytest
import torch

from domainbed_ext import algorithms
from domainbed_ext.errors import UserError
from domainbed_ext.training.checkpoint.object_state import ObjectState
from tests.support.helpers import assert_resumes_exactly

# Each of these gives an algorithm some state, and returns a function that advances it and returns a number.


def in_a_closure(algorithm):
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def in_a_closure_that_a_closure_holds(algorithm):
    inner = in_a_closure(algorithm)
    return lambda: inner() * 2


def in_a_default(algorithm):
    return lambda seen=[]: seen.append(0) or len(seen)


def add_one(total):
    return total.add_(1).item()


def in_a_partial(algorithm):
    return functools.partial(add_one, torch.zeros(()))


class Doubler:
    def __init__(self):
        self.factor = 1

    def __call__(self, module, inputs, output):
        return torch.tensor(self.advance())

    def advance(self):
        self.factor *= 2
        return self.factor


def behind_a_bound_method(algorithm):
    return Doubler().advance


def in_a_hook(algorithm):
    algorithm.layer.register_forward_hook(Doubler())
    return lambda: algorithm.layer(torch.ones(1)).item()


def in_the_class(algorithm):
    def advance():
        type(algorithm).calls += 1
        return algorithm.calls

    return advance


def in_a_buffer_that_is_not_persistent(algorithm):
    algorithm.register_buffer("total", torch.zeros(()), persistent=False)
    return lambda: add_one(algorithm.total)


def in_an_unregistered_module(algorithm):
    algorithm.teachers = [torch.nn.BatchNorm1d(1)]
    return lambda: add_one(algorithm.teachers[0].weight.data) + add_one(algorithm.teachers[0].running_mean)


def in_the_optimiser(algorithm):
    def advance():
        algorithm.optimizer.calls = getattr(algorithm.optimizer, "calls", 0) + 1
        algorithm.optimizer.closure = lambda: None
        return algorithm.optimizer.calls

    return advance


def in_the_gradients(algorithm):
    def advance():
        algorithm.layer.bias.sum().backward()
        return algorithm.layer.bias.grad.item()

    return advance


def in_what_is_frozen(algorithm):
    def advance():
        trained = algorithm.layer.bias.requires_grad
        algorithm.layer.requires_grad_(False)
        return trained

    return advance


def make_keeper(give_state):
    class Keeper(algorithms.Algorithm):
        calls = 0

        def __init__(self):
            super().__init__((3, 32, 32), 2, 1, {})
            self.layer = torch.nn.Linear(1, 1)
            self.optimizer = torch.optim.SGD(self.parameters(), 0.1)

        def hook_late(self):
            self.layer.register_forward_hook(lambda *_: None)

    keeper = Keeper()
    keeper.advance = give_state(keeper)
    return keeper


@pytest.mark.parametrize(
    "give_state",
    [
        in_a_closure,
        in_a_closure_that_a_closure_holds,
        in_a_default,
        in_a_partial,
        behind_a_bound_method,
        in_a_hook,
        in_the_class,
        in_a_buffer_that_is_not_persistent,
        in_an_unregistered_module,
        in_the_optimiser,
        in_the_gradients,
        in_what_is_frozen,
    ],
)
def test_hidden_state_resumes_exactly(give_state):
    first, second, file = make_keeper(give_state), make_keeper(give_state), io.BytesIO()
    state = ObjectState(first)
    at_the_start = first.advance()
    torch.save(state.capture(), file)
    file.seek(0)
    ObjectState(second).restore(torch.load(file, weights_only=True), torch.device("cpu"))
    assert second.advance() == first.advance() != at_the_start


def in_a_generator(algorithm):
    numbers = (number for number in itertools.count())
    return lambda: next(numbers)


@pytest.mark.parametrize(
    ("give_state", "name"),
    [
        (in_a_generator, "numbers"),
        (lambda keeper: lambda: setattr(keeper, "counter", in_a_closure(keeper)), "counter"),
        (lambda keeper: keeper.hook_late, "hook_late"),
    ],
)
def test_hidden_state_that_cannot_resume_is_refused_by_name(give_state, name):
    keeper = make_keeper(give_state)
    state = ObjectState(keeper)
    keeper.advance()
    with pytest.raises(UserError, match=name):
        state.capture()


def test_a_run_that_accumulates_gradients_under_a_hook_with_a_counter_resumes(data, tmp_path, own_registries):
    @algorithms.register_algorithm
    class Accumulating(algorithms.ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            count = in_a_closure(self)
            self.featurizer.register_forward_hook(lambda module, _, out: out / count() if module.training else out)
            self.steps = 0

        def step(self, stage, x, y, sizes):
            loss = torch.nn.functional.cross_entropy(self.network(x), y)
            loss.backward()
            self.steps += 1
            if self.steps % 4 == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
            return {"loss": loss.detach()}

    assert_resumes_exactly(data, tmp_path, algorithm="Accumulating")
