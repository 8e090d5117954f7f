"""The featurizer, from images to features, and the classifier, from features to class scores."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from domainbed_ext import hparam
from domainbed_ext.errors import UnknownName, UserError, raise_if_out_of_memory
from domainbed_ext.hparam import Context, Hparam, Hparams, Needs, Space
from domainbed_ext.networks import class_token, frozen
from domainbed_ext.networks.backbones import build, hub, hub_files, text_tower
from domainbed_ext.networks.cut import Cut, freeze
from domainbed_ext.utils import extras, limits

Backbone = Callable[[Tensor], Tensor]

_PRETRAINED = Needs("a timm or hf: backbone", lambda hparams: hparams["backbone"] not in build.SMALL_NETWORKS)
SPACE: Space = {
    "backbone": Hparam("auto"),
    "weights": Hparam(None, kind=str),
    "keep_head": Hparam(False),
    "resnet18": Hparam(False),
    "resnet50_augmix": Hparam(False),
    "freeze_bn": Hparam(True, needs=_PRETRAINED),
    "resnet_dropout": Hparam(0.0, hparam.one_of(0.0, 0.1, 0.5), low=0, high=0.99, needs=_PRETRAINED),
    "nonlinear_classifier": Hparam(False),
    "train_last_blocks": Hparam(None, kind=int, low=0),
    "lora_rank": Hparam(0, low=0, high=limits.LORA_RANK),
}
# A backbone that trains only in part needs no more steps to fit, and this keeps a run on a CPU short.
_STEPS_IF_PARTLY_FROZEN = 1001
# The module that ends the stem: in timm's ResNets, its later convolutional networks, its transformers, and in `hf:`.
_STEMS = ("maxpool", "stem", "patch_embed", "embeddings")


class _BuiltBackbone(NamedTuple):
    network: nn.Module
    cut: Cut | None
    n_outputs: int


# The partly frozen backbone that was built last, under all that it depends on. A worker's next job copies it.
_last_frozen: dict[object, _BuiltBackbone] = {}


def context(hparams: Hparams, side: int, dataset: str = "", n_steps: int = Context.n_steps) -> Context:
    """Returns the facts about a run on which the defaults of its hyperparameters depend."""
    hparams = hparam.defaults(SPACE) | hparams
    name, trains = build.chosen_name(hparams, side), _trained_part(hparams)
    trains_all = trains == "all"
    is_transformer = build.is_transformer(name)
    # A whole timm transformer trains at the same settings as a ResNet.
    as_in_papers = trains_all and not (is_transformer and hub_files.is_hub(name))
    steps = n_steps if trains_all else min(n_steps, _STEPS_IF_PARTLY_FROZEN)
    is_pretrained_resnet = trains_all and hparams["weights"] != build.RANDOM_WEIGHTS and build.is_resnet(name)
    is_small = name in build.SMALL_NETWORKS
    return Context(dataset, is_small, steps, trains, is_transformer, as_in_papers, is_pretrained_resnet)


def _trained_part(hparams: Hparams) -> str:
    blocks = hparams["train_last_blocks"]
    if hparams["lora_rank"]:
        extras.require("lora", '"lora_rank"')
        if blocks == 0:
            raise UserError('"lora_rank" puts adapters on the blocks that train, and "train_last_blocks" is 0.')
        return "adapters"
    if blocks is None:
        return "all"
    return "blocks" if blocks else "heads"


class Featurizer(nn.Module):
    """A backbone without its classifier. Features leave it in full precision.

    Args:
        input_shape: One image's channels, height and width.
        hparams: The hyperparameters of the backbone, such as `backbone`, `weights` and `train_last_blocks`.

    Attributes:
        n_outputs: The number of features.

    Examples:
        >>> featurizer = Featurizer((3, 32, 32), {"backbone": "convnet"})
        >>> featurizer(torch.rand(2, 3, 32, 32)).shape == (2, featurizer.n_outputs)
        True
    """

    # Only in a frozen copy is `network` a plain attribute, and not a submodule.
    TRANSIENT = ("runner", "network")
    network: nn.Module
    n_outputs: int
    is_frozen_copy = False

    def __init__(self, input_shape: Sequence[int], hparams: Hparams) -> None:
        super().__init__()
        hparams = hparam.defaults(SPACE) | hparams
        self.input_shape = tuple(input_shape)
        self.name = build.full_name(hparams, input_shape[-1])
        # It is kept, since a saved model may outlive the folder that says so.
        self.is_transformer = build.is_transformer(self.name)
        self.network = nn.Identity()  # holds the first place among the submodules
        self.freeze_bn = hparams["freeze_bn"]
        # As in DomainBed, the small networks have no dropout.
        self.dropout = nn.Dropout(0.0 if self.name in build.SMALL_NETWORKS else hparams["resnet_dropout"])
        self.activation: nn.Module = nn.Identity()  # DomainBed's URM replaces it
        # training/speed/optimize.py sets this to run the network in a faster way.
        self.runner: Callable[[Backbone, Tensor], Tensor] | None = None
        self.cut: Cut | None = None
        build.warn_of_unused_settings(hparams, input_shape[-1])
        if _has_fixed_frozen_blocks(self.name, hparams):
            self._copy_last_frozen(hparams)
        else:
            self._build(hparams)
        self.rescale: nn.Module = nn.Identity()
        if hparams.get("head_init") == "text":
            self.rescale = text_tower.UnitLength(self.name, self.n_outputs, hparams["weights"] != build.RANDOM_WEIGHTS)

    def _copy_last_frozen(self, hparams: Hparams) -> None:
        """Takes a copy of the backbone that was built last, and builds it first if that was another."""
        weights = build.describe(hparams | {"backbone": self.name})
        key = self.name, weights, self.input_shape, hparams["train_last_blocks"], self.freeze_bn
        if key not in _last_frozen:
            _last_frozen.clear()
            self._build(hparams)
            _last_frozen[key] = _BuiltBackbone(self.network, self.cut, self.n_outputs)
        network, self.cut, self.n_outputs = _last_frozen[key]
        self.network = frozen.copy_on_write(network)
        self.train()

    def _build(self, hparams: Hparams) -> None:
        self.network = build.build(self.input_shape, hparams)
        self.n_outputs = self.probe().shape[1]
        if hparams["train_last_blocks"] is not None or hparams["lora_rank"]:
            self._freeze(hparams["train_last_blocks"], hparams["lora_rank"])
        if self.cut or hub_files.is_hub(self.name):
            class_token.shorten_last_block(self.network)

    def _freeze(self, trained_stages: int | None, lora_rank: int) -> None:
        if trained_stages and isinstance(self.network, hub.WholeHubNetwork):
            raise UserError(
                f'The blocks of {self.name} are not known, so it trains as a whole. Leave "train_last_blocks" out, or '
                "set it to 0 to train the heads alone."
            )
        stages = self.stage_names()
        if trained_stages is None:
            trained_stages = len(stages)
        if not stages or trained_stages > len(stages):
            raise UserError(
                f'"train_last_blocks" is {trained_stages}, and {self.name} has {len(stages)} blocks or stages.'
            )
        image = torch.randn(1, *self.input_shape, generator=torch.Generator().manual_seed(0))
        self.cut = freeze(self.network, stages, trained_stages, lora_rank, image)
        self.train()

    @property
    def backbone(self) -> Backbone:
        """The network as a function of images, or of the frozen blocks' output if there are any."""
        return self.network if self.cut is None else functools.partial(self.cut.run, self.network)

    def forward(self, x: Tensor) -> Tensor:
        features = self.backbone(x) if self.runner is None else self.runner(self.backbone, x)
        return self.activation(self.dropout(self.rescale(features)))

    def feature_maps(self, x: Tensor, stages: Sequence[str] | None = None) -> tuple[Tensor, list[Tensor]]:
        """Returns the features, and the outputs of some stages on the way to them. The pass is never compiled.

        Args:
            x: What the featurizer itself takes.
            stages: The names of submodules of `network`. By default they are all of `stage_names()`.

        Returns:
            The features, and each stage's output in full precision, before any style acts on it. A map has the shape
            (images, channels, height, width), and a transformer's tokens have (images, tokens, channels).

        Examples:
            >>> features, maps = Featurizer((3, 32, 32), {}).feature_maps(torch.rand(2, 3, 32, 32))
            >>> len(maps), maps[0].shape
            (4, torch.Size([2, 64, 16, 16]))
        """
        modules = dict(self.network.named_modules())
        stages = self.stage_names() if stages is None else stages
        outputs: dict[str, Any] = {}
        thread = threading.get_ident()

        def keep(stage: str, module: nn.Module, inputs: object, output: Any) -> None:
            if threading.get_ident() == thread:  # a server's threads may share the model
                outputs[stage] = output

        class_token.keep_all_tokens(self.network)
        with ExitStack() as stack:
            # New hooks in each step would make torch compile the backbone again in each step. An export traces it once.
            if not torch.compiler.is_compiling():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for stage in stages:
                if stage not in modules:
                    raise UnknownName(f"stage of {self.name}", stage, self.stage_names())
                stack.enter_context(modules[stage].register_forward_hook(functools.partial(keep, stage), prepend=True))
            features = self(x)

        maps = []
        for stage in stages:
            output = outputs.get(stage)
            if self.cut and x.shape[1:] == self.cut.shape and stage in self.cut.frozen_modules:
                raise UserError(
                    f"The stage {stage} is frozen and its output is not cached. Ask only for `trained_stage_names()`, "
                    'or set "cache_prefix": false.'
                )
            if not isinstance(output, Tensor):
                raise UserError(f"The stage {stage} of {self.name} gives no feature map. Choose another backbone.")
            layout = getattr(modules[stage], "output_fmt", getattr(self.network, "output_fmt", None))
            if output.ndim == 4 and layout == "NHWC":
                output = output.movedim(-1, 1)
            maps.append(output.to(features.dtype))
        return features, maps

    def frozen_copy(self) -> Self:
        """Returns a copy that never changes, and is always in evaluation mode. Make it in an algorithm's constructor.

        Its weights are not among its `parameters()` or in its state dict, so nothing trains, averages or saves them.

        Examples:
            >>> copy = Featurizer((3, 32, 32), {}).frozen_copy().train()
            >>> copy.training, copy(torch.rand(2, 3, 32, 32)).requires_grad
            (False, False)
        """
        copy = frozen.copy_sharing(self).requires_grad_(False).eval()
        frozen.mark(copy.network, keep=())
        vars(copy).update(network=copy._modules.pop("network"), is_frozen_copy=True)
        return copy

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `to` reach a frozen copy's network too."""
        if recurse and "network" not in self._modules:
            self.network._apply(convert)
        return super()._apply(convert, recurse)

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. Frozen blocks stay in evaluation mode, and under `freeze_bn` so does all batch norm."""
        if self.is_frozen_copy:
            return self
        if frozen.is_wholly_frozen(self.network) and not self.network.training:
            # Every checkpoint changes the mode twice, and a frozen tower has hundreds of modules.
            self.training = mode
            for child in self.children():
                if child is not self.network:
                    child.train(mode)
            return self
        super().train(mode)
        if mode and (self.freeze_bn or self.cut):
            frozen_names = set(self.cut.frozen_modules if self.cut else ())
            for name, module in self.network.named_modules():
                if isinstance(module, nn.BatchNorm2d) and (self.freeze_bn or frozen.is_frozen(module)):
                    module.eval()
                elif name in frozen_names:
                    module.training = False
        return self

    def stage_names(self) -> list[str]:
        """Returns the names of the network's submodules that each end a stage, in order."""
        if hasattr(self.network, "STAGES"):
            return list(self.network.STAGES)  # type: ignore[arg-type]
        # timm lists a ResNet's stem before layer1.
        listed = [stage["module"] for stage in getattr(self.network, "feature_info", [])]
        return [name for name in listed if name and name != "act1" and not name.startswith("stem")]

    def trained_stage_names(self) -> list[str]:
        """Returns the stages that follow the frozen ones. Only these run when the feature cache is used."""
        return self.stage_names()[self.cut.frozen_stages if self.cut else 0 :]

    def stem_name(self) -> str | None:
        """Returns the name of the submodule that ends the stem or embeds the patches, if that is known."""
        children = {name for name, child in self.network.named_children() if not isinstance(child, nn.Identity)}
        return next((name for name in _STEMS if name in children), None)

    def probe(self) -> Tensor:
        """Returns the features of one blank image, and changes nothing in the network."""
        training = self.training
        try:
            with torch.no_grad():
                return self.eval().network(torch.zeros(1, *self.input_shape))
        except (RuntimeError, AssertionError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise_if_out_of_memory(error)
            raise UserError(f"{self.name} cannot take images of shape {self.input_shape}: {error}") from None
        finally:
            self.train(training)


def _has_fixed_frozen_blocks(name: str, hparams: Hparams) -> bool:
    """Says whether part of the backbone is frozen, and building it draws no random weights."""
    is_random = name in build.SMALL_NETWORKS or hparams["weights"] == build.RANDOM_WEIGHTS
    return hparams["train_last_blocks"] is not None and not (is_random or hparams["lora_rank"])


def Classifier(in_features: int, out_features: int, is_nonlinear: bool = False) -> nn.Module:
    """Returns a head from features to class scores, as in DomainBed.

    Args:
        in_features: A featurizer's `n_outputs`.
        out_features: The number of classes.
        is_nonlinear: Whether it has three layers in place of one.

    Examples:
        >>> Classifier(512, 7)(torch.rand(2, 512)).shape
        torch.Size([2, 7])
    """
    if not is_nonlinear:
        return nn.Linear(in_features, out_features)
    half, quarter = in_features // 2, in_features // 4
    return nn.Sequential(
        nn.Linear(in_features, half),
        nn.ReLU(),
        nn.Linear(half, quarter),
        nn.ReLU(),
        nn.Linear(quarter, out_features),
    )
