"""Models that are made from trained ones: a weight soup, an ensemble, and T3A. `training.deriving` fills them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext.algorithms.base import Algorithm, Minibatches
from domainbed_ext.hparam import Context, Hparam, Hparams, Space
from domainbed_ext.networks import frozen
from domainbed_ext.networks.backbones.build import RANDOM_WEIGHTS
from domainbed_ext.utils import limits


class Member(NamedTuple):
    """What it takes to build a member again, as a saved model holds it."""

    algorithm: str
    hparams: Hparams
    num_domains: int


class Derived(Algorithm):
    """It does not train. Its state dict says what its members are, so it loads as any other model does."""

    # By name. The registry sets it, since it imports this module.
    find_class: Any = None

    @classmethod
    def whole_space(cls, context: Context) -> Space:
        return cls.hparam_space(context)

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return {
            "batch_size": Hparam(32, low=1, high=limits.BATCH_SIZE),
            # The parents' algorithms with a digest of their settings, and how many parents there are.
            "derived_from": Hparam(""),
            "parent_runs": Hparam(0, low=0),
        }

    @classmethod
    def default_steps(cls, context: Context, hparams: Hparams) -> int:
        return 1

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.input_shape = tuple(input_shape)
        self.members: Any = nn.ModuleList()
        self.described: list[tuple[str, Hparams, int]] = []

    def build(self, member: Member, weights: dict[str, Any]) -> Algorithm:
        """With these weights, and not yet a member."""
        hparams = member.hparams | {"weights": RANDOM_WEIGHTS}
        with torch.random.fork_rng(devices=[]):
            built = Derived.find_class(member.algorithm).for_classes(
                self.input_shape, self.class_names, member.num_domains, hparams
            )
        frozen.load_weights(built, weights)
        return built

    def add(self, member: Member, built: Algorithm) -> None:
        if self.members:
            frozen.share_equal(built, self.members[0])
        self.members.append(built)
        self.described.append(tuple(member))  # type: ignore[arg-type]

    def get_extra_state(self) -> list[tuple[str, Hparams, int]]:
        return self.described

    def set_extra_state(self, state: Any) -> None:
        """Done by `_load_from_state_dict`, which has the members' weights too."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for number, member in list(enumerate(state.get(f"{prefix}_extra_state", ())))[len(self.members) :]:
            own = f"{prefix}members.{number}."
            weights = {key.removeprefix(own): value for key, value in state.items() if key.startswith(own)}
            self.add(Member(*member), self.build(Member(*member), weights))
        super()._load_from_state_dict(state, prefix, *arguments)

    def update(self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None) -> dict[str, float]:
        return {}

    def extract_features(self, x: Tensor) -> Tensor:
        return torch.cat([member.extract_features(x) for member in self.members], dim=1)

    def takes_cached_prefix(self) -> bool:
        """If the members share their frozen blocks."""
        shared = {tuple(map(id, frozen.tensors(member))) for member in self.members}
        return len(shared) == 1 and all(member.takes_cached_prefix() for member in self.members)

    def predict_is_pure(self) -> bool:
        return all(member.predict_is_pure() for member in self.members)


class Soup(Derived):
    """One member, with the mean of the parents' weights (Wortsman et al. 2022; Rame et al. 2022)."""

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return super().hparam_space(context) | {"greedy": Hparam(False)}

    def predict(self, x: Tensor) -> Tensor:
        return self.members[0].predict(x)

    def uncertainty_mass(self, scores: Tensor) -> Tensor | None:
        return self.members[0].uncertainty_mass(scores)


class Ensemble(Derived):
    """The logarithm of the mean of the members' probabilities."""

    def predict(self, x: Tensor) -> Tensor:
        each = torch.stack([member.predict(x).log_softmax(1) for member in self.members])
        return each.logsumexp(0) - math.log(len(each))


class T3A(Derived):
    """The member's features against a prototype of each class (Iwasawa and Matsuo 2021).

    It holds the prototypes as they are after the target's last image, and adapts no further.
    """

    prototypes: Tensor

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        # The images that arrive at once, as in the authors' code. With 0 the whole target does, which is offline.
        return super().hparam_space(context) | {"t3a_batch_size": Hparam(32, low=0)}

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.register_buffer("prototypes", torch.empty(0))

    def predict(self, x: Tensor) -> Tensor:
        return F.linear(self.extract_features(x), self.prototypes)


class Supports:
    """T3A's supports of each class: its row of the head, and the features of the images that the head gave to it.

    Of those it keeps the `limit` with the least entropy, or all. A class's prototype is their normalised sum.
    """

    def __init__(self, weight: Tensor, bias: Tensor, limit: int | None) -> None:
        self._limit, self._sums = limit, F.normalize(weight, dim=1)
        self._vectors = list(self._sums.clone().split(1))
        self._entropies = list(_entropy(F.linear(weight, weight, bias)).split(1))

    @property
    def prototypes(self) -> Tensor:
        return F.normalize(self._sums, dim=1)

    def add(self, features: Tensor, scores: Tensor) -> None:
        """Takes in some images, by their features and the head's scores."""
        vectors, entropies, labels = F.normalize(features, dim=1), _entropy(scores), scores.argmax(1)
        if self._limit is None:
            self._sums.index_add_(0, labels, vectors)
            return
        for label in labels.unique().tolist():
            all_entropies = torch.cat([self._entropies[label], entropies[labels == label]])
            kept = all_entropies.argsort(stable=True)[: self._limit]
            self._entropies[label] = all_entropies[kept]
            self._vectors[label] = torch.cat([self._vectors[label], vectors[labels == label]])[kept]
            self._sums[label] = self._vectors[label].sum(0)

    def classify(self, features: Tensor, scores: Tensor, batch_size: int) -> Tensor:
        """Takes in one batch after another, and scores each against the prototypes as they then are."""
        adapted = []
        for batch_features, batch_scores in zip(features.split(batch_size), scores.split(batch_size), strict=True):
            self.add(batch_features, batch_scores)
            adapted.append(F.linear(batch_features, self.prototypes))
        return torch.cat(adapted)


def _entropy(scores: Tensor) -> Tensor:
    return torch.special.entr(scores.softmax(1)).sum(1)
