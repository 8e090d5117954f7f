"""MIRO agrees with a plain float64 transcription of its loss, and works with everything around it."""

import copy
import math

import pytest
import torch

from domainbed_ext import hparams_registry, load_model, networks
from domainbed_ext.algorithms.rivals.miro import compared_stages
from domainbed_ext.runs.equivalence import why_erm
from domainbed_ext.training.speed import optimize
from domainbed_ext.training.speed.settings import SpeedSettings
from domainbed_ext.training.stepper import Stepper
from tests.algorithms.test_fact_and_sagm import ADDONS, cross_entropy
from tests.support.helpers import (
    SMALL_RESNET,
    TINY,
    assert_resumes_exactly,
    assert_same_weights,
    command,
    make_algorithm,
    minibatches,
    open_run,
    records,
    run_folders,
    train,
    weights,
)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """The hyperparameters of a small ResNet from a file of weights."""
    file = tmp_path_factory.mktemp("miro") / "resnet.pth"
    torch.manual_seed(0)
    network = networks.Featurizer((3, 32, 32), SMALL_RESNET).network
    for name, tensor in network.state_dict().items():
        if "bn" in name and tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 2)
    torch.save(network.state_dict(), file)
    return SMALL_RESNET | {"weights": str(file)}


def resnet_maps(network, x):
    maps = [network.maxpool(network.act1(network.bn1(network.conv1(x))))]
    for layer in (network.layer1, network.layer2, network.layer3, network.layer4):
        maps.append(layer(maps[-1]))
    return maps


def test_miro_follows_its_equations(resnet):
    model = make_algorithm("MIRO", 32, **resnet, optimizer="sgd", momentum=0, lr=0.01, miro_lambda=0.3).double()
    student, oracle = (copy.deepcopy(model.featurizer.network).eval() for _ in range(2))
    head = copy.deepcopy(model.classifier)
    first = torch.tensor(math.log(math.exp(0.1 - 1e-5) - 1)).item()
    raws = [
        torch.full((maps.shape[1],), first).double() for maps in resnet_maps(oracle, torch.zeros(1, 3, 32, 32).double())
    ]
    trained = [*student.parameters(), *head.parameters()]
    for step in range(3):
        batches = minibatches(step, side=32, dtype=torch.float64)
        x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
        maps, penalty = resnet_maps(student, x), 0
        for ours, theirs, raw in zip(maps, resnet_maps(oracle, x), raws, strict=True):
            variance = (1 + raw.requires_grad_().exp()).log() + 1e-5
            terms = (ours - theirs).permute(0, 2, 3, 1) ** 2 / variance + variance.log()
            penalty = penalty + terms.sum() / terms.numel() / 2
        loss = cross_entropy(head(maps[-1].mean((2, 3))), y)
        assert model.update(batches) == pytest.approx({"loss": loss.item(), "penalty": penalty.item()}, rel=1e-9)
        gradients = torch.autograd.grad(loss + 0.3 * penalty, trained + raws)
        rates = [0.01] * len(trained) + [0.1] * len(raws)
        for parameter, gradient, rate in zip(trained + raws, gradients, rates, strict=True):
            parameter.data -= rate * gradient
    torch.testing.assert_close(model.featurizer.network.state_dict(), student.state_dict())
    torch.testing.assert_close([gaussian.raw_variance.flatten() for gaussian in model.gaussians], raws)


def test_it_compares_the_stem_and_the_end_of_each_quarter_where_they_train():
    def stages(**hparams):
        return compared_stages(networks.Featurizer((3, 32, 32), {"weights": "random"} | hparams))

    assert stages(backbone="vit_tiny_patch16_224") == ["patch_embed", "blocks.2", "blocks.5", "blocks.8", "blocks.11"]
    assert stages(backbone="test_resnet", train_last_blocks=2) == ["layer3", "layer4"]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [("PACS", (3e-5, 0, 0, 0.01)), ("VLCS", (1e-5, 0.5, 1e-6, 0.01)), ("ImageFolder", (5e-5, 0, 0, 0.1))],
)
def test_it_has_its_authors_settings(dataset, expected):
    hparams = hparams_registry.resolve("MIRO", dataset, 0, 0, {})
    assert tuple(hparams[name] for name in ("lr", "resnet_dropout", "weight_decay", "miro_lambda")) == expected


def test_it_takes_the_addons_resumes_and_saves_and_exports_no_oracle(resnet, data, tmp_path):
    hparams = resnet | ADDONS | {"fourier_mix": 0.5, "precision": "bf16", "fold_bn": True}
    assert_resumes_exactly(data, tmp_path, algorithm="MIRO", hparams=hparams)
    erm = make_algorithm("ERM", 32, **hparams).state_dict()
    for file in ("model.pkl", "model_best.pkl"):
        assert {key.split(".")[0] for key in weights(tmp_path / "run", file).keys() ^ erm.keys()} == {"gaussians"}
    assert command("export", model=tmp_path / "run", output=tmp_path / "model.pt2") == 0
    program = torch.export.load(tmp_path / "model.pt2")
    # ERM, given the same weights, predicts the same.
    model, images = load_model(tmp_path / "run"), torch.rand(2, 3, 32, 32)
    as_erm = make_algorithm("ERM", 32, classes=3, **hparams).eval()
    as_erm.load_state_dict({key: model.algorithm.state_dict()[key] for key in erm})
    assert torch.equal(as_erm.predict(images), model.algorithm.predict(images))
    torch.testing.assert_close(program.module()(images), model(images), atol=1e-4, rtol=1e-4)
    assert not any("oracle" in key or "gaussians" in key for key in [*program.state_dict, *program.constants])


@pytest.mark.parametrize("speed", [{"fold_bn": True}, {"activation_checkpointing": True}, {"compile": True}])
def test_speed_settings_leave_its_losses_alone(speed, resnet, data, monkeypatch):
    def never_called(graph, inputs):
        raise AssertionError("Each step would compile the backbone again.")

    monkeypatch.setattr(optimize, "compiled", lambda function: torch.compile(function, backend=never_called))
    values = []
    for settings in (SpeedSettings(), SpeedSettings(**speed)):
        run = open_run(data, "MIRO", **resnet, lr=1e-3, data_augmentation=False)
        run.apply_speed(settings, "")
        stepper = Stepper(run.algorithm.train(), run.data, 2, settings)
        values.append([stepper(batch) for batch in run.data.training_batches(run.sources, 0, range(3))])
    torch.testing.assert_close(*values, rtol=1e-3, atol=1e-3)


def test_it_is_the_same_under_graph_replay_and_never_waits(resnet, gpu, data):
    states = []
    for settings in (SpeedSettings(), SpeedSettings(cuda_graphs=True)):
        run = open_run(data, "MIRO", "cuda", **resnet, batch_size=2, data_augmentation=False)
        run.apply_speed(settings, "")
        stepper = Stepper(run.algorithm, run.data, 2, settings)
        for step, batch in enumerate(run.data.training_batches(run.sources, 0, range(5))):
            gpu.waits_raise = step > 0
            stepper(batch)
            gpu.waits_raise = False
        states.append({key: tensor.cpu() for key, tensor in run.algorithm.state_dict().items()})
    assert gpu.replays == 2
    assert_same_weights(*states)


@pytest.mark.parametrize("extra", [{"activation_checkpointing": True}, {"lora_rank": 2, "style": "mixstyle"}])
def test_it_trains_the_same_on_cached_features(extra, hub_model, data, tmp_path):
    hparams = {"backbone": hub_model("dinov2"), "train_last_blocks": 2, "precision": "fp32", "lr": 1e-2} | extra
    penalties = []
    for is_cached in (True, False):
        folder = tmp_path / str(is_cached)
        assert train(data, folder, algorithm="MIRO", hparams=hparams | {"cache_prefix": is_cached}) == 0
        assert records(folder)[0]["run"]["cached_prefix"] is is_cached
        penalties.append([record["penalty"] for record in records(folder)])
    assert penalties[0] == pytest.approx(penalties[1], rel=1e-3) and len(set(penalties[0])) > 1
    assert load_model(folder)(torch.rand(2, 3, 16, 16)).shape == (2, 3)


def test_it_is_refused_without_pretrained_blocks_that_train_and_takes_those_of_a_parent(resnet, data, tmp_path, said):
    for hparams, cause in (
        ({}, "pretrained"),
        (SMALL_RESNET, "pretrained"),
        (resnet | {"train_last_blocks": 0}, "last"),
    ):
        assert train(data, tmp_path / "miro", algorithm="MIRO", hparams=hparams) == 2
        assert cause in said()
    assert train(data, tmp_path / "parent") == 0
    assert train(data, tmp_path / "miro", algorithm="MIRO", init_from=tmp_path / "parent") == 0
    # In the first step the four stages equal the oracle's, so only the variances count.
    first_step = next(record for record in records(tmp_path / "miro") if "penalty" in record)
    assert first_step["penalty"] == pytest.approx(4 * math.log(0.1) / 2)


def test_a_sweep_runs_it_on_a_pretrained_backbone_only_and_derived_models_hold_no_oracle(resnet, data, tmp_path, said):
    recipe = tmp_path / "miro.toml"
    rows = '{ algorithm = "ERM" }, { algorithm = "MIRO", hparams = { head_init = "linear_probe" } }'
    derived = '{ soup_of = "MIRO" }, { ensemble_of = "MIRO" }, { adapted_from = "MIRO" }'
    header = 'format_version = 4\ntitle = "MIRO"\nsearch = { lr = [1e-4, 2e-4] }\n'
    recipe.write_text(f'{header}rows = [{rows}, {derived}]\n[[tables]]\ndataset = "ImageFolder"\n')
    flags = {"recipe": recipe, "data_dir": data, "steps": 2, "n_trials": 1, "test_envs": 0}
    flags |= {"command_launcher": "in_process", "skip_confirmation": True}
    assert command("sweep", "launch", **flags, output_dir=tmp_path / "random", hparams=TINY) == 0
    assert "MIRO needs a pretrained" in said() and len(run_folders(tmp_path / "random")) == 2
    assert command("sweep", "launch", **flags, output_dir=tmp_path / "pretrained", hparams=TINY | resnet) == 0
    models = [load_model(folder).algorithm for folder in run_folders(tmp_path / "pretrained")]
    assert len(models) == 7
    assert not any(getattr(module, "is_frozen_copy", False) for model in models for module in model.modules())


def test_without_its_weight_it_equals_erm(resnet, data):
    assert [bool(why_erm(open_run(data, "MIRO", **resnet, miro_lambda=w).header)) for w in (0, 0.1)] == [True, False]
