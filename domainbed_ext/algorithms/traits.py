"""What an algorithm declares, and what it is given: the part of the contract that DomainBed's own classes take too."""

from abc import ABCMeta
from collections.abc import Callable, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any, Self

from torch import Tensor

from domainbed_ext.algorithms.addons import bookkeeping, catalog
from domainbed_ext.algorithms.addons.schedule import Schedule
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Space, log2_uniform_int, log_uniform
from domainbed_ext.utils import limits


class _Completing(ABCMeta):
    """Attaches the add-ons once the last constructor has returned, so that no algorithm has to."""

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        return super().__call__(*arguments, **options)._completed()


class AlgorithmTraits(metaclass=_Completing):
    """What an algorithm may declare, and what sweeps and the loop ask of it besides `update` and `predict`.

    Attributes:
        MIN_SOURCES: The fewest source domains that it can train on.
        MIN_BATCH_SIZE: The fewest images of each domain. A penalty on covariances needs two.
        TRANSIENT: Attributes that hold no state of the run, and are not saved for resuming.
        CANNOT_TAKE: The reason why it must refuse `"averaging"` or `"lr_schedule"`, by that name.
        TAKES_CACHED_FEATURES: `x` goes to the featurizer untouched, so it may be the cached output of frozen blocks.
        SCALES_LOSS: Every gradient comes from `descend`, which scales the loss, so fp16 is safe.
        PREDICT_IS_PURE: `predict` changes nothing, so the state need not be saved and restored around scoring.
        STEP_IS_REPLAYABLE: Each stage's `step` does the same tensor operations every time, and reads no Python value
            that changes, such as a counter or `random.random()`. Only then may it run as a CUDA graph.

    The last four speak of a class's own code. A subclass that overrides that code must declare them again.
    """

    MIN_SOURCES = 1
    MIN_BATCH_SIZE = 1
    TRANSIENT: tuple[str, ...] = ()
    CANNOT_TAKE: dict[str, str] = {}
    TAKES_CACHED_FEATURES = False
    SCALES_LOSS = False
    PREDICT_IS_PURE = False
    STEP_IS_REPLAYABLE = False

    hparams: Hparams
    class_names: list[str]
    predict: Callable[..., Tensor]
    _books: bookkeeping.Books
    _num_sources: int
    rate_schedule: Schedule

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        bookkeeping.wrap_methods(cls)

    @classmethod
    def for_classes(
        cls, input_shape: Sequence[int], class_names: Sequence[str], num_domains: int, hparams: Hparams
    ) -> Self:
        """An instance whose constructor can already read `self.class_names`."""
        algorithm: Any = cls.__new__(cls)
        vars(algorithm)["class_names"] = list(class_names)
        algorithm.__init__(input_shape, len(class_names), num_domains, hparams)
        return algorithm._completed()

    def _begin(self, num_classes: int, num_domains: int) -> None:
        vars(self).setdefault("class_names", [str(label) for label in range(num_classes)])
        vars(self).update(_num_sources=num_domains, _books=bookkeeping.Books())

    def _completed(self) -> Self:
        catalog.attach(self, self._addon_hparams(), self._num_sources)
        return self

    def _addon_hparams(self) -> Hparams:
        space = self.whole_space(Context())
        averages = catalog.has(space, "averaging") or self.declares_network()
        return catalog.chosen(self.hparams, space) | ({} if averages else {"averaging": "none"})

    @classmethod
    def whole_space(cls, context: Context) -> Space:
        """`hparam_space`, and the hyperparameters of the add-ons that every algorithm takes."""
        return catalog.completed(cls.hparam_space(context), context)

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        """The hyperparameters, with DomainBed's defaults and search ranges. A subclass adds its own to these.

        Args:
            context: What the defaults may depend on, such as the `dataset` and whether the network is `small`.

        Returns:
            A `Hparam` for each name.
        """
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
        """The length of a run that `--steps` does not set."""
        return context.n_steps

    @classmethod
    def gradient_steps(cls, steps: int, hparams: Hparams) -> int:
        """How many of `steps` move the features: the length of a schedule, and of the matched ERM baseline."""
        return steps

    @classmethod
    def check_sources(cls, num_domains: int) -> None:
        if num_domains < cls.MIN_SOURCES:
            raise UserError(
                f"{cls.__name__} needs at least {cls.MIN_SOURCES} source domains, and has {num_domains}. "
                "Hold out fewer domains, or take a method that needs none, such as ERM."
            )

    @classmethod
    def implied_by(cls, given: Hparams) -> Hparams:
        """Returns the values that other hyperparameters must have for the given ones to take effect."""
        return {}

    @classmethod
    def settled(cls, hparams: Hparams, space: Space) -> Hparams:
        """The values that follow from others, so that two ways to say the same give the same run."""
        return catalog.settled_averaging(hparams) if "ema_rate" in hparams and catalog.has(space, "averaging") else {}

    @classmethod
    def has_other_steps(cls) -> bool:
        """Whether only those steps are gradient steps in which an optimiser moves the featurizer."""
        return next(base for base in cls.__mro__ if "gradient_steps" in vars(base)) is not AlgorithmTraits

    def declares_network(self) -> bool:
        """Whether `network` is all that predicts. Otherwise averaging takes all of the algorithm's weights."""
        return False

    @cached_property
    def run_length(self) -> int:
        """The run's gradient steps. Under DomainBed's own loop, the usual number, until `set_length` gives another."""
        return self.gradient_steps(self.default_steps(Context(), self.hparams), self.hparams)

    def set_length(self, gradient_steps: int) -> None:
        """Called before the first step."""
        self.run_length = gradient_steps
        if self._books.has_schedule:
            self.rate_schedule.length = gradient_steps

    def wants_validation(self, step: int, steps: int) -> bool:
        """Whether `observe_validation` is to be called after this step."""
        return (average := bookkeeping.average_of(self)) is not None and average.wants_loss(step, steps)

    def observe_validation(self, loss: float) -> None:
        """Gets the online model's mean cross-entropy on the source domains' validation images."""
        if (average := bookkeeping.average_of(self)) is not None:
            average.observe(loss)

    @property
    def averages_weights(self) -> bool:
        """Whether `predict` uses an average of the weights."""
        return bookkeeping.average_of(self) is not None

    def predict_online(self, x: Tensor) -> Tensor:
        """As `predict`, with the weights that are being trained in place of their average."""
        with bookkeeping.weights(self, averaged=False):
            return self.predict(x)

    def extract_features(self, x: Tensor) -> Tensor:
        """One row of features per image, from `featurizer` with the weights that predict."""
        found = [self.featurizer] if hasattr(self, "featurizer") else catalog.trained_featurizers(self)
        if len(found) != 1:
            raise UserError(f"{type(self).__name__} has no `featurizer` to take features from.")
        with bookkeeping.weights(self, averaged=True):
            return found[0](x)

    def scales_loss(self) -> bool:
        return self._declared("SCALES_LOSS", "step", "update")

    def takes_cached_prefix(self) -> bool:
        return self._declared("TAKES_CACHED_FEATURES", "__init__", "step", "update", "predict")

    def predict_is_pure(self) -> bool:
        return self._declared("PREDICT_IS_PURE", "__init__", "predict")

    def step_is_replayable(self) -> bool:
        """A step may call any method, so the declaration holds only until a subclass defines one."""
        own = (item for base in type(self).__mro__ for item in vars(base).items())
        methods = {name for name, value in own if isinstance(value, FunctionType | property | staticmethod)}
        return self._declared("STEP_IS_REPLAYABLE", *methods)

    @classmethod
    def _declared(cls, name: str, *about: str) -> bool:
        nearest = next(base for base in cls.__mro__ if not vars(base).keys().isdisjoint([name, *about]))
        return vars(nearest).get(name, False)

    def uncertainty_mass(self, scores: Tensor) -> Tensor | None:
        """The method's own uncertainty for the scores that `predict` gave, if it has one."""
        return None


def pretrained_rate(context: Context, usual: float) -> Hparam:
    """The less of a backbone trains, the higher the rate. docs/backbones.md says where these come from."""
    if context.as_in_papers:
        return Hparam(usual, log_uniform(-5, -3.5), low=0)
    exponent = {"all": -5, "blocks": -4, "adapters": -3, "heads": -3}[context.trains]
    return Hparam(10.0**exponent, log_uniform(exponent - 0.75, exponent + 0.75), low=0)
