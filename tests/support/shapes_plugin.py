"""Small algorithms in the shapes that people write: DomainBed's, and those of papers' forks."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from domainbed_ext import algorithms, networks
from domainbed_ext.algorithms import descend


def joined(minibatches):
    return [torch.cat(parts) for parts in zip(*minibatches, strict=True)]


class Plain(algorithms.Algorithm):
    """Has only `update` and `predict`. It takes its loss from `predict`, and trains all of `self.parameters()`."""

    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = networks.Featurizer(input_shape, self.hparams)
        self.classifier = networks.Classifier(self.featurizer.n_outputs, num_classes)
        self.optimizer = self.new_optimizer()

    def new_optimizer(self):
        return torch.optim.Adam(self.parameters(), self.hparams["lr"])

    def update(self, minibatches, unlabeled=None):
        x, y = joined(minibatches)
        loss = F.cross_entropy(self.predict(x), y)
        parameters = list(self.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient
        self.optimizer.step()
        return {"loss": loss.item()}

    def predict(self, x):
        return self.classifier(self.featurizer(x))


class Resetting(Plain):
    """Makes a new optimiser on the way, as IRM does, and sizes a buffer in its first step, as GroupDRO does."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("q", torch.empty(0))

    def update(self, minibatches, unlabeled=None):
        self.q = self.q + 1 if len(self.q) else torch.ones(len(minibatches))
        if self.q[0] == 3:
            self.optimizer = self.new_optimizer()
        return super().update(minibatches)


class Alternating(Plain):
    """Has two optimisers that take turns, as DANN does."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.optimizers = [torch.optim.SGD(part.parameters(), self.hparams["lr"]) for part in self.children()]
        self.turn = 0
        del self.optimizer

    def update(self, minibatches, unlabeled=None):
        x, y = joined(minibatches)
        self.turn = 1 - self.turn
        loss = F.cross_entropy(self.predict(x), y)
        descend(loss, self.optimizers[self.turn])
        return {"loss": loss.item()}


class Cloning(Plain):
    """Trains a copy with an optimiser made for the step, and then moves its weights by hand, as Fish does."""

    def update(self, minibatches, unlabeled=None):
        x, y = joined(minibatches)
        network = nn.Sequential(self.featurizer, self.classifier)
        inner = copy.deepcopy(network)
        loss = F.cross_entropy(inner(x), y)
        descend(loss, torch.optim.SGD(inner.parameters(), self.hparams["lr"]))
        network.load_state_dict(inner.state_dict())
        return {"loss": loss.item()}


class Wrapper(torch.optim.Optimizer):
    """Shares its inner optimiser's groups, as SAM's optimiser does. Its own `step` is never called."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.inner = torch.optim.Adam(self.param_groups, lr)
        self.param_groups = self.inner.param_groups


class Wrapped(algorithms.ERM):
    def make_optimizer(self, parameters):
        return Wrapper(parameters, self.hparams["lr"])

    def step(self, stage, x, y, sizes):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.network(x), y)
        loss.backward()
        self.optimizer.inner.step()
        return {"loss": loss.detach()}


class Restarting(algorithms.ERM):
    """Makes a new optimiser inside each `step`."""

    def step(self, stage, x, y, sizes):
        loss = F.cross_entropy(self.network(x), y)
        descend(loss, torch.optim.SGD(self.network.parameters(), self.hparams["lr"]))
        return {"loss": loss.detach()}


class Twice(algorithms.ERM):
    def step(self, stage, x, y, sizes):
        super().step(stage, x, y, sizes)
        return super().step(stage, x, y, sizes)


class OwnUpdate(algorithms.ERM):
    def update(self, minibatches, unlabeled=None):
        x, y = joined(minibatches)
        loss = F.cross_entropy(self.predict(x), y)
        descend(loss, self.optimizer)
        return {"loss": loss.item()}


class OwnPredict(algorithms.ERM):
    def predict(self, x):
        return self.network(x)


class Tower(nn.Module):
    def __init__(self, input_shape, num_classes, hparams):
        super().__init__()
        self.body = networks.Featurizer(input_shape, hparams)
        self.head = nn.Linear(self.body.n_outputs, num_classes)

    def forward(self, x):
        return self.head(self.body(x))


class Bare(algorithms.BatchedAlgorithm):
    """Its network is no `Sequential`, and it names no featurizer."""

    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.network = Tower(input_shape, num_classes, self.hparams)
        self.optimizer = self.make_optimizer(self.network.parameters())

    def step(self, stage, x, y, sizes):
        loss = F.cross_entropy(self.network(x), y)
        descend(loss, self.optimizer)
        return {"loss": loss.detach()}


SHAPES = [Plain, Resetting, Alternating, Cloning, Wrapped, Restarting, Twice, OwnUpdate, OwnPredict, Bare]
