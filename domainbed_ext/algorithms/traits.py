"""What an algorithm declares and what it is given. DomainBed's own classes take this part of the contract too."""

from abc import ABCMeta
from collections.abc import Callable, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any, Self

from torch import Tensor

from domainbed_ext.algorithms.addons import averages, catalog, layers, schedule, styling, text_head, wrapping
from domainbed_ext.algorithms.addons.state import AddonState, refuse
from domainbed_ext.algorithms.state import unregistered
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Space, log2_uniform_int, log_uniform
from domainbed_ext.networks.styles.restyling import Restyling
from domainbed_ext.utils import limits


class _AttachesAddons(ABCMeta):
    """Calls `_attach_addons` once the last constructor has returned.

    No constructor can make that call, since a subclass may still replace the network or copy it for a teacher.
    """

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        algorithm = super().__call__(*arguments, **options)
        algorithm._attach_addons()
        return algorithm


class AlgorithmTraits(metaclass=_AttachesAddons):
    """Holds what an algorithm may declare, and what sweeps and the loop ask of it besides `update` and `predict`.

    Attributes:
        MIN_SOURCES: The fewest source domains that it can train on.
        MIN_BATCH_SIZE: The fewest images of each domain in a step. A penalty on covariances needs two.
        SECOND_VIEW: Each step also gets `second_view`.
        TRANSIENT: The attributes and global variables that hold no state of the run, and are not saved.
        CANNOT_TAKE: Maps `"averaging"` or `"lr_schedule"` to the reason why the algorithm must refuse it.
        TAKES_CACHED_FEATURES: `x` goes to the featurizer untouched, so it may be the cached output of frozen blocks.
        SCALES_LOSS: Every gradient comes from `descend`, which scales the loss, so fp16 is safe.
        PREDICT_IS_PURE: `predict` changes nothing, so the state need not be saved and restored around scoring.
        STEP_IS_REPLAYABLE: Each stage's `step` does the same tensor operations every time, and reads no Python value
            that changes, such as a counter or `random.random()`. Only then may it run as a CUDA graph.

    The last four speak of a class's own code. A subclass that overrides that code must declare them again.
    """

    MIN_SOURCES = 1
    MIN_BATCH_SIZE = 1
    SECOND_VIEW = False
    TRANSIENT: tuple[str, ...] = ()
    CANNOT_TAKE: dict[str, str] = {}
    TAKES_CACHED_FEATURES = False
    SCALES_LOSS = False
    PREDICT_IS_PURE = False
    STEP_IS_REPLAYABLE = False

    hparams: Hparams
    class_names: list[str]
    predict: Callable[..., Tensor]
    rate_schedule: schedule.Schedule
    _addon_state: AddonState
    _num_sources: int

    # Construction

    def __init_subclass__(cls, drives_addons: bool = False, **options: Any) -> None:
        """Wraps an `update` or a `predict` that the class defines, or takes from a class that is no algorithm.

        Args:
            drives_addons: The class's own two methods see to the add-ons, and need no wrapping.
            **options: The keywords for other base classes.
        """
        super().__init_subclass__(**options)
        if drives_addons:
            return
        for name, wrap in (("update", wrapping.wrap_update), ("predict", wrapping.wrap_predict)):
            if not hasattr(cls, name):
                continue
            definer = cls._nearest_definer(name)
            if definer is cls or not issubclass(definer, AlgorithmTraits):
                setattr(cls, name, wrap(getattr(cls, name)))

    @classmethod
    def for_classes(
        cls, input_shape: Sequence[int], class_names: Sequence[str], num_domains: int, hparams: Hparams
    ) -> Self:
        """Returns a new instance, whose constructor could already read `self.class_names`."""
        algorithm: Any = cls.__new__(cls)
        vars(algorithm)["class_names"] = list(class_names)
        algorithm.__init__(input_shape, len(class_names), num_domains, hparams)
        algorithm._attach_addons()
        return algorithm

    def _init_traits(self, num_classes: int, num_domains: int) -> None:
        """Sets the attributes that this class needs. It may run before `nn.Module`'s constructor."""
        vars(self).setdefault("class_names", [str(label) for label in range(num_classes)])
        vars(self).update(_num_sources=num_domains, _addon_state=AddonState())

    def _attach_addons(self) -> None:
        """Attaches the add-ons that the hyperparameters ask for."""
        unregistered.register_modules(self)
        unregistered.register_frozen_copies(self._predicts_with())
        hparams = self._addon_hparams()
        # The average comes first, so that its copy of the network has no style in it.
        averages.attach_average(self, hparams)
        styling.attach_style(self, self.make_style(hparams), hparams)
        styling.attach_fourier_mixing(self, hparams)
        schedule.attach_schedule(self, hparams)
        if hparams["head_init"] != "random" and not layers.linear_heads(self):
            refuse(self, "head_init", "it has no linear layer from one featurizer's features to the classes")
        if hparams["head_init"] == "text":
            text_head.start_from_text(self, hparams)
        state = self._addon_state
        has_other_steps = self._nearest_definer("gradient_steps") is not AlgorithmTraits
        if has_other_steps and (state.has_average or state.has_schedule):
            state.feature_parameters = layers.feature_parameters(self)

    def _addon_hparams(self) -> Hparams:
        space = self.whole_space(Context())
        hparams = catalog.addon_hparams(self.hparams, space)
        if not catalog.is_addon_switch(space, "averaging") and not self.declares_network():
            hparams["averaging"] = "none"  # its `ema_rate` is the algorithm's own
        return hparams | catalog.settled_averaging(hparams)

    def make_style(self, hparams: Hparams) -> Restyling | None:
        """Returns what restyles the featurizer's feature maps in training, or None."""
        return styling.chosen_style(hparams, self._num_sources, self._addon_state.image_domains)

    def declares_network(self) -> bool:
        """Says whether `network` is all that predicts. Otherwise averaging takes all of the algorithm's weights."""
        return False

    def _predicts_with(self) -> Any:
        """Returns the module outside of which `predict` is known to use nothing."""
        return self

    @property
    def second_view(self) -> Tensor:
        """The images of the current step, concatenated, under another draw of the augmentation. The loop sets it."""
        view = self._addon_state.second_view
        if view is None:
            name = type(self).__name__
            raise UserError(
                f"{name} has `second_view` only in the loop's steps, and if it declares SECOND_VIEW = True."
            )
        return view

    @second_view.setter
    def second_view(self, images: Tensor | None) -> None:
        self._addon_state.second_view = images

    # Hyperparameters and the length of a run

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        """Returns the hyperparameters, with DomainBed's defaults and search ranges. A subclass adds its own to these.

        Args:
            context: What the defaults may depend on, such as the `dataset` and whether the network is `small`.

        Returns:
            A `Hparam` for each name.
        """
        if context.small:
            return {
                "lr": Hparam(1e-3, log_uniform(-4.5, -2.5), low=0),
                "weight_decay": Hparam(0.0, low=0),
                "batch_size": Hparam(64, log2_uniform_int(3, 9), low=cls.MIN_BATCH_SIZE, high=limits.BATCH_SIZE),
            }
        draw_batch_size = log2_uniform_int(3, 5 if context.dataset == "DomainNet" else 5.5)
        return {
            "lr": pretrained_rate(context, 5e-5),
            "weight_decay": Hparam(0.0, log_uniform(-6, -2), low=0),
            "batch_size": Hparam(32, draw_batch_size, low=cls.MIN_BATCH_SIZE, high=limits.BATCH_SIZE),
        }

    @classmethod
    def whole_space(cls, context: Context) -> Space:
        """Returns `hparam_space` together with the hyperparameters of the add-ons that every algorithm takes."""
        return catalog.with_addons(cls.hparam_space(context), context)

    @classmethod
    def joint_draw(cls, context: Context, seed: int) -> Hparams:
        """Returns the values of a random search's sample that are not drawn one name at a time."""
        return {}

    @classmethod
    def check_given(cls, given: Hparams) -> None:
        """Raises if a run with these hyperparameters would not be what it claims to be."""

    @classmethod
    def why_unsuited(cls, hparams: Hparams, has_parent: bool = False) -> str | None:
        """Says why the method has no meaning on a run's backbone, if so. Then `train` refuses, and a sweep skips it.

        Args:
            hparams: All of the run's hyperparameters.
            has_parent: Whether the run starts from another run's model, with `--init_from`.

        Returns:
            Whole sentences that name the method, the cause and the remedy, or None.
        """
        return None

    @classmethod
    def implied_by(cls, given: Hparams) -> Hparams:
        """Returns the values that other hyperparameters must have for the given ones to take effect."""
        return {}

    @classmethod
    def settled(cls, hparams: Hparams, space: Space) -> Hparams:
        """Returns the values that follow from others, so that two ways to say the same thing give the same run."""
        if "ema_rate" in hparams and catalog.is_addon_switch(space, "averaging"):
            return catalog.settled_averaging(hparams)
        return {}

    @classmethod
    def check_sources(cls, num_domains: int) -> None:
        """Raises if the algorithm cannot train on so few source domains."""
        if num_domains < cls.MIN_SOURCES:
            raise UserError(
                f"{cls.__name__} needs at least {cls.MIN_SOURCES} source domains, and has {num_domains}. "
                "Hold out fewer domains, or choose a method that can train on one, such as ERM."
            )

    @classmethod
    def default_steps(cls, context: Context, hparams: Hparams) -> int:
        """Returns the length of a run for which `--steps` is not given."""
        return context.n_steps

    @classmethod
    def gradient_steps(cls, steps: int, hparams: Hparams) -> int:
        """Returns how many of `steps` move the features. That is the length of a schedule, and of a matched control."""
        return steps

    @cached_property
    def run_length(self) -> int:
        """The run's gradient steps. Until `set_length` is called, it is the algorithm's usual number."""
        return self.gradient_steps(self.default_steps(Context(), self.hparams), self.hparams)

    def set_length(self, gradient_steps: int) -> None:
        """Tells the algorithm and its schedule how long the run is. Call it before the first step."""
        self.run_length = gradient_steps
        if self._addon_state.has_schedule:
            self.rate_schedule.length = gradient_steps

    # What the loop and the scorer ask

    def wants_validation(self, step: int, steps: int) -> bool:
        """Says whether the loop should call `observe_validation` after this step."""
        average = averages.average_of(self)
        return average is not None and average.wants_loss(step, steps)

    def observe_validation(self, loss: float) -> None:
        """Receives the online model's mean cross-entropy on the source domains' validation images."""
        average = averages.average_of(self)
        if average is not None:
            average.observe(loss)

    @property
    def averages_weights(self) -> bool:
        """Says whether `predict` uses an average of the weights."""
        return averages.average_of(self) is not None

    def predict_online(self, x: Tensor) -> Tensor:
        """Predicts with the weights that are being trained, in place of their average."""
        with averages.online_weights(self):
            return self.predict(x)

    def extract_features(self, x: Tensor) -> Tensor:
        """Returns one row of features per image, from `featurizer` with the weights that predict."""
        featurizers = [self.featurizer] if hasattr(self, "featurizer") else layers.trained_featurizers(self)
        if len(featurizers) != 1:
            raise UserError(f"{type(self).__name__} has no `featurizer` to take features from.")
        with averages.averaged_weights(self):
            return featurizers[0](x)

    def uncertainty_mass(self, scores: Tensor) -> Tensor | None:
        """Returns the method's own uncertainty for scores that `predict` gave, or None if it has none."""
        return None

    # Whether a declaration holds for this class

    def scales_loss(self) -> bool:
        """Says whether `SCALES_LOSS` holds."""
        return self._declaration_holds("SCALES_LOSS", about=["step", "update"])

    def takes_cached_features(self) -> bool:
        """Says whether `TAKES_CACHED_FEATURES` holds."""
        return self._declaration_holds("TAKES_CACHED_FEATURES", about=["__init__", "step", "update", "predict"])

    def predict_is_pure(self) -> bool:
        """Says whether `PREDICT_IS_PURE` holds."""
        return self._declaration_holds("PREDICT_IS_PURE", about=["__init__", "predict"])

    def step_is_replayable(self) -> bool:
        """Says whether `STEP_IS_REPLAYABLE` holds. A step may call any method, so any new method ends it."""
        methods = []
        for base in type(self).__mro__:
            for name, member in vars(base).items():
                if isinstance(member, FunctionType | property | staticmethod):
                    methods.append(name)
        return self._declaration_holds("STEP_IS_REPLAYABLE", about=methods)

    @classmethod
    def _declaration_holds(cls, declaration: str, about: Sequence[str]) -> bool:
        """Says whether a declaration is true, and no subclass has since overridden a method that it is about."""
        return vars(cls._nearest_definer(declaration, *about)).get(declaration, False)

    @classmethod
    def _nearest_definer(cls, *names: str) -> type:
        """Returns this class, or the nearest of its bases, that defines any of the names."""
        return next(base for base in cls.__mro__ if not vars(base).keys().isdisjoint(names))


def pretrained_rate(context: Context, usual_rate: float) -> Hparam:
    """Returns the learning rate for a pretrained backbone, which is higher the less of the backbone trains."""
    if context.as_in_papers:
        return Hparam(usual_rate, log_uniform(-5, -3.5), low=0)
    exponent = {"all": -5, "blocks": -4, "adapters": -3, "heads": -3}[context.trains]
    return Hparam(10.0**exponent, log_uniform(exponent - 0.75, exponent + 0.75), low=0)
