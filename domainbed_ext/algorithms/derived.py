"""Models that are made from trained ones: a weight soup, an ensemble, and T3A. `training.init.derive` fills them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext.algorithms import evidence
from domainbed_ext.algorithms.addons import layers
from domainbed_ext.algorithms.base import Algorithm, Minibatches
from domainbed_ext.algorithms.state import unregistered
from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Context, Hparam, Hparams, Space
from domainbed_ext.networks import frozen
from domainbed_ext.networks.backbones.build import RANDOM_WEIGHTS
from domainbed_ext.utils import limits


class MemberSpec(NamedTuple):
    """What a saved model holds about a member, so that the member can be built again."""

    algorithm: str
    hparams: Hparams
    num_domains: int
    # The member's column for each class, if it has the classes in another order.
    columns: list[int] | None = None


class Derived(Algorithm):
    """An algorithm that does not train. Its state dict describes its members, so it loads as any other model does."""

    # Returns an algorithm's class by its name. The registry sets this, because it imports this module.
    find_class: Any = None

    @classmethod
    def whole_space(cls, context: Context) -> Space:
        return cls.hparam_space(context)

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return {
            "batch_size": Hparam(32, low=1, high=limits.BATCH_SIZE),
            # The parents' algorithms with a digest of their settings, and the number of parents.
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
        # Each member's MemberSpec as a plain tuple, which loads with `weights_only=True`. Resume states hold this name.
        self.described: list[tuple[Any, ...]] = []

    def build(self, spec: MemberSpec, weights: dict[str, Any]) -> Algorithm:
        """Returns an algorithm with these weights. It becomes a member only through `add`."""
        algorithm_class = Derived.find_class(spec.algorithm)
        hparams = spec.hparams | {"weights": RANDOM_WEIGHTS}
        with torch.random.fork_rng(devices=[]):
            member = algorithm_class.for_classes(self.input_shape, self.class_names, spec.num_domains, hparams)
        unregistered.drop_unsaved_copies(member)
        frozen.load_weights(member, weights)
        return member

    def add(self, spec: MemberSpec, member: Algorithm) -> None:
        """Adds a member. Frozen weights that equal the first member's are shared with it."""
        if self.members:
            frozen.share_equal(member, self.members[0])
        self.members.append(member)
        self.described.append(tuple(spec))

    def get_extra_state(self) -> list[tuple[Any, ...]]:
        return self.described

    def set_extra_state(self, state: Any) -> None:
        """Does nothing. `_load_from_state_dict` reads this state, because it has the members' weights too."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Builds the members that the state describes and that this model still lacks."""
        specs = [MemberSpec(*fields) for fields in state.get(f"{prefix}_extra_state", ())]
        for number in range(len(self.members), len(specs)):
            start = f"{prefix}members.{number}."
            weights = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
            self.add(specs[number], self.build(specs[number], weights))
        super()._load_from_state_dict(state, prefix, *arguments)

    def update(self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None) -> dict[str, float]:
        return {}

    def extract_features(self, x: Tensor) -> Tensor:
        return torch.cat([member.extract_features(x) for member in self.members], dim=1)

    def takes_cached_features(self) -> bool:
        """Says whether all members take cached features, and share the frozen blocks that compute them."""
        frozen_parts = {tuple(map(id, frozen.tensors(member))) for member in self.members}
        return len(frozen_parts) == 1 and all(member.takes_cached_features() for member in self.members)

    def predict_is_pure(self) -> bool:
        return all(member.predict_is_pure() for member in self.members)


class Soup(Derived):
    """One member whose weights are the mean of the parents' (Wortsman et al. 2022; Rame et al. 2022)."""

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return super().hparam_space(context) | {"greedy": Hparam(False)}

    def predict(self, x: Tensor) -> Tensor:
        return self.members[0].predict(x)

    def uncertainty_mass(self, scores: Tensor) -> Tensor | None:
        return self.members[0].uncertainty_mass(scores)


class Ensemble(Derived):
    """Several members whose probabilities are averaged, and their uncertainty masses too if all have one."""

    def predict(self, x: Tensor) -> Tensor:
        member_scores = [member.predict(x) for member in self.members]
        scores = ensemble_scores(member_scores, [MemberSpec(*fields).columns for fields in self.described])
        mass = mean_uncertainty_mass(self.members, member_scores)
        if mass is None:
            return scores
        # These are the log(alpha) of the Dirichlet that has the mean probabilities and the mean mass, as VAUE's are.
        log_strength = math.log(scores.shape[1]) - mass.clamp_min(torch.finfo(mass.dtype).tiny).log()
        return scores + log_strength[:, None].to(scores)

    def uncertainty_mass(self, scores: Tensor) -> Tensor | None:
        if any(member.uncertainty_mass(scores) is None for member in self.members):
            return None
        return evidence.uncertainty_mass(evidence.precise(scores))


def ensemble_scores(member_scores: Sequence[Tensor], columns: Sequence[list[int] | None]) -> Tensor:
    """Returns the logarithm of the mean of the members' probabilities, given each member's `class_columns`.

    This is the one ensemble, both for a recipe's `ensemble_of` and for several runs after `--model`.
    """
    log_probabilities = []
    for scores, order in zip(member_scores, columns, strict=True):
        log_probabilities.append((scores if order is None else scores[:, order]).log_softmax(1))
    return torch.stack(log_probabilities).logsumexp(0) - math.log(len(member_scores))


def mean_uncertainty_mass(members: Sequence[Algorithm], member_scores: Sequence[Tensor]) -> Tensor | None:
    """Returns the mean of the members' uncertainty masses, or None unless all have one."""
    masses = []
    for member, scores in zip(members, member_scores, strict=True):
        mass = member.uncertainty_mass(scores)
        if mass is None:
            return None
        masses.append(mass)
    return torch.stack(masses).mean(0)


def class_columns(class_names: Sequence[str], wanted: Sequence[str], subject: str) -> list[int] | None:
    """Returns a model's column for each wanted class, or None if it has them in this order already.

    Classes are matched by name, and failing that whatever their letter case and separators. If the classes differ, it
    raises a UserError that begins with `subject`.
    """
    for key in (str, _class_key):
        column_of = {key(name): column for column, name in enumerate(class_names)}
        columns = [column_of.get(key(name), -1) for name in wanted]
        if sorted(columns) == list(range(len(class_names))):
            return None if columns == sorted(columns) else columns
    unshared = examples(sorted(set(class_names) ^ set(wanted)))
    raise UserError(f"{subject} cannot be used together, because only one of them has the classes {unshared}.")


def _class_key(name: str) -> tuple[bool, str]:
    # A leading minus is a sign, which name_key would drop as a separator.
    return name.startswith("-"), name_key(name)


class T3A(Derived):
    """One member whose features are compared with a prototype of each class (Iwasawa and Matsuo 2021).

    `predict` uses the prototypes as they are after the target's last image, and adapts no further.
    """

    prototypes: Tensor

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        # The number of images that arrive at once, as in the authors' code. With 0 the whole target does (offline).
        return super().hparam_space(context) | {"t3a_batch_size": Hparam(32, low=0)}

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.register_buffer("prototypes", torch.empty(0))

    def predict(self, x: Tensor) -> Tensor:
        return F.linear(self.extract_features(x), self.prototypes)

    def head(self) -> tuple[Tensor, Tensor]:
        """Returns the weight and bias of the member's linear head. The several heads of VAUE and CMCL are averaged."""
        member = self.members[0]
        trained = member.members[0] if isinstance(member, Soup) else member
        heads = layers.linear_heads(trained)
        if not heads:
            raise UserError(f"T3A needs a linear head, and {type(trained).__name__} has none here.")
        weight = torch.stack([head.weight.detach() for head in heads]).mean(0)
        biases = [weight.new_zeros(len(weight)) if head.bias is None else head.bias.detach() for head in heads]
        bias = torch.stack(biases).mean(0)
        return weight.cpu().double(), bias.cpu().double()

    def new_supports(self, limit: int | None) -> "Supports":
        """Returns the supports as they are before the first image."""
        return Supports(*self.head(), limit)

    def classify_while_adapting(self, features: Tensor, scores: Tensor, limit: int | None) -> Tensor:
        """Returns the class scores of a stream of images, given the member's features and scores for them."""
        batch_size = self.hparams["t3a_batch_size"] or len(features)
        return self.new_supports(limit).classify(features, scores, batch_size)


class Supports:
    """T3A's supports of each class: its row of the head, and the features of the images that the head assigned to it.

    Each class keeps the `limit` supports with the least entropy, or all. Its prototype is their normalised sum.
    """

    def __init__(self, weight: Tensor, bias: Tensor, limit: int | None) -> None:
        self._limit = limit
        self._sums = F.normalize(weight, dim=1)
        self._vectors = list(self._sums.clone().split(1))
        self._entropies = list(_entropy(F.linear(weight, weight, bias)).split(1))

    @property
    def prototypes(self) -> Tensor:
        """One unit vector for each class."""
        return F.normalize(self._sums, dim=1)

    def add(self, features: Tensor, scores: Tensor) -> None:
        """Adds some images, given their features and the head's scores."""
        vectors = F.normalize(features, dim=1)
        labels = scores.argmax(1)
        if self._limit is None:
            self._sums.index_add_(0, labels, vectors)
            return
        entropies = _entropy(scores)
        for label in labels.unique().tolist():
            class_entropies = torch.cat([self._entropies[label], entropies[labels == label]])
            class_vectors = torch.cat([self._vectors[label], vectors[labels == label]])
            kept = class_entropies.argsort(stable=True)[: self._limit]
            self._entropies[label] = class_entropies[kept]
            self._vectors[label] = class_vectors[kept]
            self._sums[label] = self._vectors[label].sum(0)

    def classify(self, features: Tensor, scores: Tensor, batch_size: int) -> Tensor:
        """Adds one batch after another, and returns each image's scores against the prototypes of that moment."""
        adapted_scores = []
        for batch_features, batch_scores in zip(features.split(batch_size), scores.split(batch_size), strict=True):
            self.add(batch_features, batch_scores)
            adapted_scores.append(F.linear(batch_features, self.prototypes))
        return torch.cat(adapted_scores)


def _entropy(scores: Tensor) -> Tensor:
    return torch.special.entr(scores.softmax(1)).sum(1)
