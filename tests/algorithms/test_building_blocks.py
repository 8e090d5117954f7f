"""What methods are built from: feature maps, a frozen copy, a second view, and `make_optimizer`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from domainbed_ext import algorithms, hparams_registry, load_model, networks
from domainbed_ext.errors import UserError
from domainbed_ext.training.checkpoint.object_state import ObjectState
from domainbed_ext.training.speed import optimize
from domainbed_ext.training.speed.settings import SpeedSettings
from domainbed_ext.training.stepper import Stepper
from tests.support import hub_models
from tests.support.helpers import (
    SMALL_RESNET,
    assert_resumes_exactly,
    assert_same_weights,
    command,
    exported_scores,
    make_algorithm,
    minibatches,
    open_run,
    train,
    weights,
)

IMAGES = minibatches(0, [2], side=32)[0][0]
AUGMENTED = {"data_augmentation": True}


def featurizer_of(backbone, **hparams):
    return networks.Featurizer((3, 32, 32), {"backbone": backbone, "weights": "random"} | hparams).eval()


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_vit"])
def test_the_maps_of_timms_networks_are_timms_intermediates(backbone):
    featurizer = featurizer_of(backbone)
    features, maps = featurizer.feature_maps(IMAGES)
    options = {"output_fmt": "NLC"} if backbone == "test_vit" else {}
    expected = featurizer.network.forward_intermediates(IMAGES, len(maps), intermediates_only=True, **options)
    assert torch.equal(features, featurizer(IMAGES)) and len(maps) >= 4 and maps[0].requires_grad
    torch.testing.assert_close([tokens[:, 1:] for tokens in maps] if options else maps, expected)


@pytest.mark.parametrize("family", ["dinov2", "siglip", "resnet"])
def test_the_maps_of_hugging_faces_models_are_their_hidden_states(family, hub_model):
    featurizer = networks.Featurizer((3, 24, 24), {"backbone": hub_model(family)}).eval()
    model, x = hub_models.make(family), IMAGES[..., :24, :24]
    tower = getattr(model, "vision_model", model.base_model)
    features, maps = featurizer.feature_maps(x, [featurizer.stem_name(), *featurizer.stage_names()])
    torch.testing.assert_close(maps, list(tower(x, output_hidden_states=True).hidden_states))
    torch.testing.assert_close(features, hub_models.reference_features(family, x))


def test_maps_come_unstyled_and_in_full_precision():
    algorithm = make_algorithm("MixStyle", 32, tau=1)
    plain = algorithm.featurizer.network.blocks[0].forward(IMAGES)
    optimize.apply(algorithm, SpeedSettings("bf16"), torch.device("cpu"))
    _, maps = algorithm.featurizer.feature_maps(IMAGES)
    assert [tuple(one.shape[1:]) for one in maps] == [(64, side, side) for side in (16, 8, 4, 2)]
    torch.testing.assert_close(maps[0], plain, atol=0.05, rtol=0.02)


def test_a_stage_that_is_unknown_or_before_the_cached_features_is_refused_by_name():
    featurizer = featurizer_of("test_resnet", train_last_blocks=2)
    cached = featurizer.cut.frozen_output(featurizer.network, IMAGES)
    for x, stage in ((IMAGES, "layer9"), (cached, "layer2")):
        with pytest.raises(UserError, match=stage):
            featurizer.feature_maps(x, [stage])
    trained = featurizer.trained_stage_names()
    torch.testing.assert_close(featurizer.feature_maps(cached, trained)[1], featurizer.feature_maps(IMAGES)[1][2:])


class Pyramid(algorithms.ERM):
    """It predicts from its first feature map too."""

    def predict(self, x):
        features, maps = self.featurizer.feature_maps(x)
        return self.classifier(features) + maps[0].mean((2, 3))[:, :3]


def test_a_model_that_predicts_from_feature_maps_exports(data, tmp_path, own_registries):
    algorithms.register_algorithm(Pyramid)
    assert train(data, tmp_path / "run", algorithm="Pyramid", steps=1) == 0
    assert command("export", model=tmp_path / "run", output=tmp_path / "model.pt2") == 0
    images = torch.rand(3, 3, 16, 16)
    torch.testing.assert_close(exported_scores(tmp_path / "model.pt2", images), load_model(tmp_path / "run")(images))


class Anchored(algorithms.Algorithm):
    """It has a frozen copy, and hands all its parameters to the optimiser."""

    TRANSIENT = ("anchor",)

    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = networks.Featurizer(input_shape, self.hparams)
        self.anchor = self.featurizer.frozen_copy()
        self.classifier = networks.Classifier(self.featurizer.n_outputs, num_classes)
        self.optimizer = self.make_optimizer(self.parameters())

    def update(self, minibatches, unlabeled=None):
        x, y = map(torch.cat, zip(*minibatches, strict=True))
        loss = F.cross_entropy(self.predict(x), y) + F.mse_loss(self.featurizer(x), self.anchor(x))
        algorithms.descend(loss, self.optimizer)
        return {"loss": loss.item()}

    def predict(self, x):
        return self.classifier(self.featurizer(x))


class Blended(Anchored):
    TRANSIENT = ()

    def predict(self, x):
        return self.classifier(self.featurizer(x) + self.anchor(x))


@pytest.mark.parametrize("kind", [Anchored, Blended])
def test_a_frozen_copy_never_changes_and_is_saved_only_if_it_may_predict(kind, data, tmp_path, own_registries):
    name = algorithms.register_algorithm(kind).__name__
    hparams = SMALL_RESNET | {"freeze_bn": False, "resnet_dropout": 0.5, "weight_decay": 0.1, "averaging": "sma"}
    assert_resumes_exactly(data, tmp_path, algorithm=name, hparams=hparams)
    algorithm = open_run(data, name, **hparams).algorithm
    at_the_start = algorithm.featurizer.eval()(IMAGES)
    algorithm.train().update(minibatches(0, side=32, classes=3))
    assert torch.equal(algorithm.anchor(IMAGES), at_the_start) and not algorithm.anchor(IMAGES).requires_grad
    assert not torch.equal(algorithm.featurizer.eval()(IMAGES), at_the_start)
    assert not any("anchor" in key for key in algorithm.average.state_dict())
    loaded = load_model(tmp_path / "run").algorithm
    if kind is Blended:
        assert torch.equal(loaded.anchor(IMAGES), at_the_start)
    else:
        assert not any("anchor" in key for key in weights(tmp_path / "run", "model_best.pkl"))
        with pytest.raises(UserError, match="TRANSIENT"):
            loaded.anchor(IMAGES)


def test_a_frozen_copy_that_is_made_in_training_is_refused_by_name():
    algorithm = Blended((3, 32, 32), 3, 2, {})
    state = ObjectState(algorithm)
    algorithm.anchor = algorithm.featurizer.frozen_copy()
    with pytest.raises(UserError, match="anchor"):
        state.capture()


class TwoViews(algorithms.ERM):
    SECOND_VIEW = TAKES_CACHED_FEATURES = STEP_IS_REPLAYABLE = True

    def step(self, stage, x, y, sizes):
        loss = F.cross_entropy(self.network(x), y) + F.mse_loss(self.network(x), self.network(self.second_view))
        algorithms.descend(loss, self.optimizer)
        return {"loss": loss.detach()}


class TwoViewsInUpdate(algorithms.ERM):
    SECOND_VIEW = True

    def update(self, minibatches, unlabeled=None):
        return {"gap": torch.dist(torch.cat([x for x, _ in minibatches]), self.second_view).item()}


@pytest.fixture
def two_views(own_registries):
    algorithms.register_algorithm(TwoViews)
    algorithms.register_algorithm(TwoViewsInUpdate)


def batches_of(run):
    Stepper(run.algorithm, run.data, 2, SpeedSettings())
    return list(run.data.training_batches(run.sources, 0, range(3)))


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_second_view_shows_the_same_images_and_leaves_the_first_alone(is_cached, two_views, data, hub_model):
    hparams = {"backbone": hub_model("vit"), "train_last_blocks": 1, "cached_views": 2} if is_cached else AUGMENTED
    plain, run = (open_run(data, name, **hparams) for name in ("ERM", "TwoViews"))
    assert run.info.cached_prefix == is_cached
    other_view_of = {}
    for expected, batch in zip(batches_of(plain), batches_of(run), strict=True):
        first, second = run.data.prepare(batch.inputs, batch.draws), run.data.prepare(*batch[3:])
        assert torch.equal(first, plain.data.prepare(expected.inputs, expected.draws))
        assert expected.second_inputs is None and (first != second).flatten(1).any(1).all()
        assert is_cached or torch.equal(batch.second_inputs, batch.inputs)
        for one, other in zip(first.flatten(1).sum(1).tolist(), second.flatten(1).sum(1).tolist(), strict=True):
            assert other_view_of.setdefault(one, other) == other and other_view_of.setdefault(other, one) == one


@pytest.mark.parametrize("name", ["TwoViews", "TwoViewsInUpdate"])
def test_a_run_with_a_second_view_resumes_exactly(name, two_views, data, tmp_path):
    assert_resumes_exactly(data, tmp_path, algorithm=name, hparams=AUGMENTED)


def test_a_graph_replays_each_steps_own_second_view(two_views, gpu, data):
    states = []
    for settings in (SpeedSettings(), SpeedSettings(cuda_graphs=True)):
        run = open_run(data, "TwoViews", "cuda", batch_size=2, **AUGMENTED)
        run.apply_speed(settings, "")
        stepper = Stepper(run.algorithm, run.data, 2, settings)
        for batch in run.data.training_batches(run.sources, 0, range(6)):
            stepper(batch)
        states.append({key: tensor.cpu() for key, tensor in run.algorithm.state_dict().items()})
    assert gpu.replays == 3
    assert_same_weights(*states)


@pytest.mark.parametrize(
    ("dataset", "hparams", "cause"),
    [
        ("PACS", {"train_last_blocks": 1}, "data_augmentation"),
        ("PACS", {"train_last_blocks": 1, "cached_views": 1}, "cached_views"),
        ("Debug28", AUGMENTED, "Debug28"),
    ],
)
def test_a_second_view_that_would_equal_the_first_is_refused(dataset, hparams, cause, two_views):
    with pytest.raises(UserError, match=cause):
        hparams_registry.resolve("TwoViews", dataset, 0, 0, hparams)


def test_a_second_view_that_was_not_declared_is_refused():
    with pytest.raises(UserError, match="SECOND_VIEW"):
        _ = make_algorithm("ERM").second_view


def test_make_optimizer_takes_groups_and_leaves_frozen_blocks_out():
    algorithm = make_algorithm("ERM", train_last_blocks=1, optimizer="adamw", lr=0.5, weight_decay=0.25)
    extra = nn.Parameter(torch.ones(1))
    optimizer = algorithm.make_optimizer([{"params": algorithm.featurizer.parameters()}, {"params": extra, "lr": 2}])
    groups = [(len(group["params"]), group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
    assert type(optimizer) is torch.optim.AdamW and groups == [(2, 0.5, 0.25), (1, 2, 0.25)]
    with pytest.raises(UserError, match="make_optimizer"):
        algorithm.make_optimizer(algorithm.featurizer.network.blocks[0].parameters())
