"""DomainBed's algorithms run on our loop, and ours run on its loop. Most tests need a checkout on PYTHONPATH."""

import copy
import importlib
import json
import re

import numpy as np
import pytest
import torch

from benchmarks.run_domainbed import stand_in_for_wilds
from domainbed_ext import algorithms, hparams_registry
from domainbed_ext.algorithms import from_domainbed
from domainbed_ext.algorithms.forks.hparams import TheirHparams
from domainbed_ext.datasets.checkout import modules
from domainbed_ext.errors import UserError
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.training.speed import optimize
from domainbed_ext.training.speed.settings import without_autotuning
from tests.support import layouts
from tests.support.helpers import (
    ROOT,
    TINY,
    assert_same_weights,
    assert_takes_averaging_and_a_schedule,
    command,
    fill_the_disk_at_write,
    launch,
    make_algorithm,
    make_folder,
    minibatches,
    python,
    records,
    train,
    untimed,
    weights,
    words,
)

needs_checkout = pytest.mark.skipif(not from_domainbed.is_available(), reason="DomainBed is not on PYTHONPATH")
ADDONS = {"averaging": "swad", "swad_evaluations": 4, "swad_n_start": 1, "lr_schedule": "cosine"}
THEIR_ALGORITHMS = importlib.import_module("domainbed.algorithms").ALGORITHMS if from_domainbed.is_available() else []


def test_without_a_checkout_the_message_says_how_to_get_one(data, tmp_path, said, monkeypatch):
    for module in (from_domainbed, modules):
        monkeypatch.setattr(module, "is_available", lambda name="": False)
    assert train(data, tmp_path, algorithm="IRM") == 2 and "git clone" in said()
    assert command("upstream", "train") == 2 and "git clone" in said()


@needs_checkout
@pytest.mark.parametrize("name", ["ERM", "CORAL"])
@pytest.mark.parametrize("network", ["small", "resnet", "resnet with live batch norm"])
def test_from_equal_weights_and_batches_we_follow_domainbeds_losses(name, network, monkeypatch):
    import torchvision

    # Live batch norm over the 1 x 1 maps of two 32 px images would blow rounding errors up.
    dataset, side = ("Debug28", 28) if network == "small" else ("PACS", 64 if "live" in network else 32)
    shared = {
        "weight_decay": 1e-3,
        "resnet18": network != "small",
        "resnet50_augmix": False,
        "freeze_bn": "live" not in network,
    }
    build = torchvision.models.resnet18
    monkeypatch.setattr(torchvision.models, "resnet18", lambda pretrained: build())
    shape = (3, 28, 28) if network == "small" else (3, 224, 224)
    their_hparams = importlib.import_module("domainbed.hparams_registry").default_hparams(name, dataset) | shared
    theirs = getattr(importlib.import_module("domainbed.algorithms"), name)(shape, 5, 3, their_hparams).double()
    ours = algorithms.get_algorithm_class(name)(
        shape, 5, 3, hparams_registry.default_hparams(name, dataset) | shared | {"weights": "random"}
    )
    state = copy.deepcopy(theirs.state_dict())
    if network == "small":
        renamed = {r"conv(\d)": lambda m: f"network.blocks.{int(m[1]) - 1}.0", r"bn(\d)": r"network.blocks.\1.2"}
        for pattern, replacement in renamed.items():
            state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    ours.double().load_state_dict(state)
    cpu = torch.device("cpu")
    optimize.apply(ours, without_autotuning(ours, ours.hparams, cpu), cpu)
    for step in range(20):
        batch = minibatches(step, (2, 2, 2), side, dtype=torch.float64)
        assert ours.update(batch) == pytest.approx(theirs.update(batch), rel=1e-5)


def losses_from_seeded_weights(algorithm):
    """Returns what six steps report. DomainBed names the layers differently, so they are seeded by kind and order."""
    algorithm.double()
    for seed, kind in enumerate((torch.nn.Conv2d, torch.nn.GroupNorm, torch.nn.Linear)):
        random = np.random.default_rng(seed)
        for parameter in (p for layer in algorithm.modules() if type(layer) is kind for p in layer.parameters()):
            parameter.data = torch.from_numpy(random.normal(0, 0.5 if seed else 0.05, parameter.shape))
    return [algorithm.update(minibatches(step, (2, 2, 2), 28, dtype=torch.float64)) for step in range(6)]


@pytest.mark.parametrize("name", ["ERM", "CORAL"])
def test_we_follow_the_losses_that_domainbed_gave(name):
    """This needs no checkout: DomainBed at b93c22a computed the stored losses with `losses_from_seeded_weights`."""
    stored = json.loads((ROOT / "tests/fixtures/domainbed_losses.json").read_text())[name]
    ours = algorithms.get_algorithm_class(name)((3, 28, 28), 5, 3, hparams_registry.default_hparams(name, "Debug28"))
    assert losses_from_seeded_weights(ours) == [pytest.approx(values, rel=1e-6) for values in stored]


@pytest.fixture(scope="module")
def four_domains(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("four"), domains="abcd")


@needs_checkout
@pytest.mark.parametrize("name", [name for name in THEIR_ALGORITHMS if name not in ("ERM", "CORAL")])
@pytest.mark.parametrize("draw", [0, 1])
def test_each_of_domainbeds_algorithms_trains_resumes_and_loads(name, draw, four_domains, tmp_path, said, monkeypatch):
    # Warm-up phases are cut short, so that the penalties and the switch of optimiser are reached.
    early = {
        key: 2 for key in hparams_registry.default_hparams(name, "ImageFolder") if re.search("iters$|linear_steps", key)
    }
    flags = {
        "algorithm": name,
        "hparams_seed": draw,
        "steps": 8,
        "checkpoint_freq": 3,
        "hparams": early | {"batch_size": 8} | (ADDONS if draw and name != "ERMPlusPlus" else {}),
    }
    if name in ("RDM", "TRM"):
        assert train(four_domains, tmp_path, **flags) == 2 and "GPU" in said()
        return
    assert train(four_domains, tmp_path / "whole", **flags) == 0
    with monkeypatch.context() as patch:
        fill_the_disk_at_write(patch, 6)
        assert train(four_domains, tmp_path / "broken", **flags) == 1
    assert train(four_domains, tmp_path / "broken", **flags) == 0 and "Resuming after step 3" in said()
    assert untimed(tmp_path / "broken") == untimed(tmp_path / "whole")
    assert_same_weights(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
    assert command("evaluate", model=tmp_path / "whole") == 0


@needs_checkout
@pytest.mark.parametrize("name", [name for name in THEIR_ALGORITHMS if name not in ("ERM", "CORAL", "RDM", "TRM")])
def test_each_of_domainbeds_algorithms_takes_averaging_and_a_schedule_or_is_refused_by_name(name):
    if name == "ERMPlusPlus":
        with pytest.raises(UserError, match=r'ERMPlusPlus.*"averaging"'):
            make_algorithm(name, averaging="swad")
        return
    defaults = hparams_registry.default_hparams(name, "ImageFolder")
    assert_takes_averaging_and_a_schedule(name, batch_size=8, **{key: 2 for key in defaults if key.endswith("iters")})


@needs_checkout
def test_fishrs_gradients_are_each_images_own_and_reach_the_features():
    fishr = make_algorithm("Fishr").double()
    ((x, y),) = minibatches(0, [4], dtype=torch.float64)
    features = fishr.featurizer(x)
    logits = fishr.classifier(features)
    errors = logits.softmax(1) - torch.eye(5)[y]
    plain = {"weight": (errors[:, :, None] * features[:, None]).flatten(1), "bias": errors}
    ours = fishr._get_grads(logits, y)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(g["weight"].var(), features, retain_graph=True) for g in (ours, plain))
    )


@needs_checkout
def test_mldg_with_no_domain_left_to_train_on_is_refused(data, tmp_path, said):
    assert train(data, tmp_path, algorithm="MLDG") == 2 and "n_meta_test" in said()


@needs_checkout
def test_none_of_domainbeds_own_hyperparameters_is_taken_for_unused():
    registry = from_domainbed.checkout_module("hparams_registry")
    for name in THEIR_ALGORITHMS:
        their_hparams = TheirHparams(name, registry, has_config=False)
        their_hparams.check_given({})
        assert their_hparams.unused == {}, name


def their_scripts(*calls):
    """Runs DomainBed's scripts in a new process, since registering changes its modules. Returns their output."""
    code = f"""if True:
        from benchmarks.run_domainbed import stand_in_for_wilds
        from domainbed_ext.scripts import upstream
        stand_in_for_wilds()
        import domainbed.datasets, domainbed_ext.datasets
        for module in (domainbed.datasets, domainbed_ext.datasets):
            module.MultipleDomainDataset.N_WORKERS = 0
        for call in {list(calls)!r}:
            assert upstream.main(call) == 0"""
    return python(code)


@needs_checkout
def test_domainbeds_train_runs_our_methods_and_datasets(tmp_path):
    for name in ("DigitsDG", "miniDomainNet"):
        layouts.build(tmp_path / "data", name, "dassl")
    cases = [("CMCL", "DigitsDG"), ("VAUE", "miniDomainNet"), ("VAUE", "Debug28"), ("IRM", "DigitsDG")]
    calls = []
    for number, (name, dataset) in enumerate(cases):
        flags = {
            "algorithm": name,
            "dataset": dataset,
            "data_dir": tmp_path / "data",
            "output_dir": tmp_path / "runs" / str(number),
        }
        hparams = TINY if dataset == "miniDomainNet" else {"batch_size": 4}
        calls.append(["train", *words(flags | {"steps": 3, "hparams_seed": number % 2, "hparams": hparams})])
    output = their_scripts(*calls, ["collect_results", "--input_dir", str(tmp_path / "runs")])
    assert "Dataset: miniDomainNet" in output and build_report(tmp_path / "runs").finished_runs == 4
    assert (
        "cov_gap" in records(tmp_path / "runs" / "0")[0]
        and records(tmp_path / "runs" / "0")[0]["hparams"]["lr"] == 0.05
    )


@needs_checkout
def test_domainbeds_collector_reads_our_runs_to_the_same_cells(tmp_path, said):
    root, sweep = layouts.build(tmp_path / "data", "PACS", "domainbed"), tmp_path / "sweep"
    flags = {"datasets": "PACS", "algorithms": ["ERM", "VAUE"], "n_trials": 2, "n_hparams": 2, "single_test_envs": None}
    assert launch(root, sweep, **flags, steps=3, checkpoint_freq=1, skip_model_save=True) == 0
    said()
    assert command("collect_results", input_dir=sweep) == 0

    def cells(text):
        return [line.split() for line in text.splitlines() if re.match(r"(ERM|VAUE) ", line)]

    ours, theirs = cells(said()), cells(their_scripts(["collect_results", "--input_dir", str(sweep)]))
    assert len(ours) == 12 and [row[: len(other)] for row, other in zip(ours, theirs, strict=True)] == theirs


@needs_checkout
def test_launching_into_domainbeds_sweep_trains_only_what_is_new(tmp_path, said):
    stand_in_for_wilds()
    their_sweep = importlib.import_module("domainbed.scripts.sweep")
    planned = their_sweep.make_args_list(
        1, ["Debug28"], ["ERM", "CORAL"], 0, 1, 1, "data/", "domain_generalization", 0.2, True, '{"batch_size":2}'
    )
    their_scripts(*(["train", *words(their_sweep.Job(args, str(tmp_path)).train_args)] for args in planned))
    flags = {"datasets": "Debug28", "algorithms": ["ERM", "CORAL", "CMCL"], "steps": 1, "hparams": {"batch_size": 2}}
    assert launch("data", tmp_path, **flags) == 0 and "9 jobs: 6 done, 3 not started." in said()
    table = build_report(tmp_path).tables[0]
    assert [row.label for row in table.rows] == ["ERM", "CORAL", "CMCL"] and all(all(row.cells) for row in table.rows)
