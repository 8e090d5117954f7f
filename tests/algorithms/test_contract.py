"""Every algorithm is given the add-ons, resuming and safe scoring, whoever wrote it, and may declare more."""

import copy
import json
import re
import sys

import pytest
import torch
from torch.nn import functional as F

from domainbed_ext import algorithms, hparams_registry, networks
from domainbed_ext.algorithms import descend
from domainbed_ext.algorithms.addons import schedule, wrapping
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparam
from domainbed_ext.networks.styles import draws
from tests.support import shapes_plugin as shapes
from tests.support.helpers import (
    METHODS,
    assert_resumes_exactly,
    assert_same_weights,
    assert_takes_averaging_and_a_schedule,
    command,
    launch,
    main_tables,
    make_algorithm,
    minibatches,
    records,
    run_folders,
    short_cycle,
    train,
    untimed,
    weights,
)

pytestmark = pytest.mark.usefixtures("own_registries")


def make(algorithm_class, **hparams):
    return make_algorithm(algorithms.register_algorithm(algorithm_class).__name__, **hparams)


def trained(algorithm, steps=4):
    for step in range(steps):
        torch.manual_seed(step)
        algorithm.update(minibatches(step))
    return algorithm.eval()


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_any_algorithm_takes_averaging_and_a_schedule(shape):
    assert_takes_averaging_and_a_schedule(algorithms.register_algorithm(shape).__name__)


@pytest.mark.parametrize("averaging", ["ema", "swad"])
@pytest.mark.parametrize("shape", [shapes.Resetting, shapes.Alternating, shapes.Wrapped])
def test_with_them_it_resumes_exactly_and_its_saved_model_gives_the_recorded_scores(shape, averaging, data, tmp_path):
    name = algorithms.register_algorithm(shape).__name__
    assert_resumes_exactly(data, tmp_path, algorithm=name, hparams={"averaging": averaging, "lr_schedule": "cosine"})
    assert command("evaluate", model=tmp_path / "run/model.pkl", output=tmp_path / "scores.json") == 0
    scores = json.loads((tmp_path / "scores.json").read_text())["domains"]
    last = records(tmp_path / "run")[-1]
    assert scores["art (target)"]["calibration_error"] == pytest.approx(last["env0_in_calibration_error"], abs=1e-5)
    assert "online_env1_out_acc" in last


class FeaturesEveryOtherStep(algorithms.ERM):
    """Moves the whole network in one step, and only the head in the next."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.head_optimizer = self.make_optimizer(self.classifier.parameters())
        self.stage = "head"

    @classmethod
    def gradient_steps(cls, steps, hparams):
        return (steps + 1) // 2

    def next_stage(self):
        self.stage = "network" if self.stage == "head" else "head"
        return self.stage

    def step(self, stage, x, y, sizes):
        loss = F.cross_entropy(self.network(x), y)
        descend(loss, self.optimizer if stage == "network" else self.head_optimizer)
        return {"loss": loss.detach()}


def test_only_gradient_steps_move_the_average_and_the_schedule_whether_or_not_their_stages_are_named():
    class NamesItsStages(FeaturesEveryOtherStep):
        def moves_average(self, stage):
            return stage == "network"

    addons = {"ema_rate": 0.1, "lr_warmup": 5}
    unnamed, named = trained(make(FeaturesEveryOtherStep, **addons)), trained(make(NamesItsStages, **addons))
    assert (named.average.updates, named.rate_schedule.taken) == (2, 2)
    assert_same_weights(unnamed.state_dict(), named.state_dict())


def test_a_plugin_can_keep_the_average_from_following_a_stage():
    class SkipsAStage(algorithms.ERM):
        stages = "ABBA"

        def next_stage(self):
            stage, self.stages = self.stages[0], self.stages[1:]
            return stage

        def moves_average(self, stage):
            return stage == "A"

    assert trained(make(SkipsAStage, ema_rate=0.1)).average.updates == 2


@pytest.mark.parametrize("name", [*METHODS, "SWAD", "FACT", "SAGM"])
def test_a_built_in_method_takes_its_addons_with_no_wrapper_and_no_hook_on_all_optimisers(name, monkeypatch):
    for module in (schedule, wrapping):
        monkeypatch.delattr(module, "register_optimizer_step_pre_hook")
    algorithm = trained(make_algorithm(name, averaging="sma", lr_warmup=5, **short_cycle(name)), steps=3)
    gradient_steps = algorithm.gradient_steps(3, algorithm.hparams)
    assert algorithm.average.updates == algorithm.rate_schedule.taken == gradient_steps
    assert not any(hasattr(getattr(algorithm, method), "__wrapped__") for method in ("step", "update", "predict"))


def test_a_constructor_may_replace_the_network_that_the_addons_act_on():
    class Wider(algorithms.ERM):
        def __init__(self, input_shape, num_classes, num_domains, hparams):
            super().__init__(input_shape, num_classes, num_domains, hparams)
            self.classifier = networks.Classifier(self.featurizer.n_outputs, num_classes, is_nonlinear=True)
            self.network = torch.nn.Sequential(self.featurizer, self.classifier)
            self.optimizer = self.make_optimizer(self.network.parameters())

    assert_takes_averaging_and_a_schedule(algorithms.register_algorithm(Wider).__name__)


def test_an_update_that_comes_from_a_mixin_takes_the_addons():
    class Mixin:
        def update(self, minibatches, unlabeled=None):
            x, y = shapes.joined(minibatches)
            descend(F.cross_entropy(self.network(x), y), self.optimizer)
            return {}

    class Mixed(Mixin, algorithms.ERM):
        pass

    assert_takes_averaging_and_a_schedule(algorithms.register_algorithm(Mixed).__name__)


def test_a_plugin_with_its_own_ema_rate_keeps_it():
    class OwnTeacher(shapes.Plain):
        @classmethod
        def hparam_space(cls, context):
            return super().hparam_space(context) | {"ema_rate": Hparam(0.99)}

    algorithm = make(OwnTeacher)
    assert algorithm.hparams["ema_rate"] == 0.99 and not algorithm.averages_weights
    assert "averaging" not in hparams_registry.space("OwnTeacher", "PACS")


def test_what_cannot_take_an_addon_is_refused_by_name():
    class Declares(shapes.Plain):
        CANNOT_TAKE = {"averaging": "it is an ensemble"}

    class NoOptimizer(shapes.Plain):
        def new_optimizer(self):
            return None

    class OwnRates(shapes.Plain):
        def update(self, minibatches, unlabeled=None):
            self.optimizer.param_groups[0]["lr"] *= 0.9
            return super().update(minibatches)

    class Growing(shapes.Cloning):
        def update(self, minibatches, unlabeled=None):
            self.classifier.extra = torch.nn.Linear(1, 1)
            return {}

    class OwnAverage(algorithms.ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.average = torch.nn.Identity()

    for shape, hparams, addon_and_cause in [
        (Declares, {"averaging": "swad"}, '"averaging".*it is an ensemble'),
        (NoOptimizer, {"lr_warmup": 3}, '"lr_schedule".*optimiser'),
        (OwnRates, {"lr_schedule": "cosine"}, '"lr_schedule".*rates'),
        (Growing, {"ema_rate": 0.1}, '"averaging".*tensors'),
        (OwnAverage, {"ema_rate": 0.1}, '"averaging".*`average`'),
    ]:
        with pytest.raises(UserError, match=f"{shape.__name__}.*{addon_and_cause}"):
            trained(make(shape, **hparams))


def test_styles_act_on_the_declared_network_and_not_on_a_teacher():
    class Distilled(algorithms.ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.teacher = copy.deepcopy(self.featurizer).requires_grad_(False)

    algorithm, x = make(Distilled, style="dsu", tau=1, fourier_mix=1).train(), minibatches(0)[0][0]
    assert torch.equal(algorithm.teacher(x), algorithm.teacher(x))
    assert not torch.equal(algorithm.featurizer(x), algorithm.featurizer(x))


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_step_is_told_the_domains_and_a_doubled_batch_gets_partners_of_other_domains(interleaved, monkeypatch):
    def doubled(tensor):
        return tensor.repeat_interleave(2, 0) if interleaved else torch.cat([tensor, tensor])

    domains, drawn, draw_partners = doubled(torch.arange(12) // 4), [], draws.partners

    def note_partners(*arguments):
        drawn.append(draw_partners(*arguments))
        return drawn[-1]

    class Doubling(algorithms.ERM):
        def step(self, stage, x, y, sizes):
            assert self.image_domains.tolist() == [0] * 4 + [1] * 4 + [2] * 4
            if interleaved:
                self.image_domains = doubled(self.image_domains)
            loss = F.cross_entropy(self.network(doubled(x)), doubled(y))
            descend(loss, self.optimizer)
            return {"loss": loss.detach()}

    monkeypatch.setattr(draws, "partners", note_partners)
    trained(make(Doubling, style="mixstyle", tau=1, mix_partners="cross_domain"), 8)
    assert len(drawn) == 8 and all((domains[partners] != domains).all() for partners in drawn)
    assert all(sorted(partners.tolist()) == list(range(24)) for partners in drawn)


def test_the_constructor_knows_the_class_names(data, tmp_path):
    class Prompted(algorithms.ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            assert self.class_names == ["cat", "dog", "fox"]

    assert train(data, tmp_path, algorithm=algorithms.register_algorithm(Prompted).__name__) == 0
    assert command("evaluate", model=tmp_path) == 0


@pytest.mark.parametrize("module", ["domainbed_ext.algorithms.mine", "my_lab"])
def test_a_declaration_holds_for_the_code_that_makes_it_wherever_that_lives(module):
    def declared(**members):
        algorithm = type("Mine", (algorithms.ERM,), {"__module__": module} | members)((3, 32, 32), 2, 2, {})
        return algorithm.takes_cached_features(), algorithm.scales_loss(), algorithm.predict_is_pure()

    assert declared() == (True, True, True)
    assert declared(step=lambda *_: {}) == (False, False, True)
    assert declared(predict=lambda *_: None) == (False, True, False)
    assert declared(step=lambda *_: {}, TAKES_CACHED_FEATURES=True, SCALES_LOSS=True) == (True, True, True)


def test_a_predict_that_adapts_changes_neither_training_nor_selection(data, tmp_path):
    class Adapting(algorithms.ERM):
        def predict(self, x):
            self.seen = [*getattr(self, "seen", []), torch.rand(())]
            assert len(self.seen) == 1
            scores = self.network(x)
            with torch.enable_grad():
                descend(self.network(x).logsumexp(1).mean(), self.optimizer)
            return scores

    hparams = {"style": "dsu", "tau": 1}
    assert train(data, tmp_path / "erm", hparams=hparams) == 0
    algorithms.register_algorithm(Adapting)
    assert train(data, tmp_path / "adapting", algorithm="Adapting", hparams=hparams) == 0
    assert_same_weights(weights(tmp_path / "adapting"), weights(tmp_path / "erm"))
    for adapting, erm in zip(untimed(tmp_path / "adapting"), untimed(tmp_path / "erm"), strict=True):
        assert adapting | {"run": None} == erm | {"run": None}


@pytest.mark.parametrize("shape", [shapes.Bare, shapes.Plain])
def test_features_are_those_of_the_weights_that_predict(shape):
    algorithm, x = trained(make(shape, ema_rate=0.1, ema_warmup=False)), minibatches(9)[0][0]
    head = algorithm.average.model.head if shape is shapes.Bare else algorithm.average.model.classifier
    torch.testing.assert_close(head(algorithm.extract_features(x)), algorithm.predict(x))


PLUGIN = """
from domainbed_ext import algorithms
from my_helpers.losses import GAIN

@algorithms.register_algorithm
class Mine(algorithms.ERM):
    def step(self, *batch):
        return {"loss": GAIN + 0 * super().step(*batch)["loss"]}
"""


def test_an_edit_to_a_module_that_a_plugin_imports_is_marked_and_one_flag_trains_anew(
    data, tmp_path, monkeypatch, said
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_helpers").mkdir()
    (tmp_path / "my_plugin.py").write_text(PLUGIN)
    sweep = tmp_path / "sweep"

    def launched(gain, **flags):
        (tmp_path / "my_helpers/losses.py").write_text(f"GAIN = {gain}")
        for name in ("my_plugin", "my_helpers", "my_helpers.losses"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        assert launch(data, sweep, algorithms=["ERM", "Mine"], plugins="my_plugin", test_envs=0, **flags) == 0
        return said(), main_tables(sweep)[0].notes_text

    assert "edited" not in "".join(launched(1))
    output, notes = launched(2, n_trials=2)
    assert "my_helpers.losses" in output and re.search(r"\b1\b.*Mine.*edited", notes)
    output, notes = launched(2, n_trials=2, retrain_edited=True)
    assert "About to launch 1 job" in output and "edited" not in notes
    first_records = [records(run)[0] for run in run_folders(sweep)]
    assert [record["loss"] for record in first_records if record["args"]["algorithm"] == "Mine"] == [2, 2]
    assert [records(run)[0]["loss"] for run in run_folders(sweep / "superseded")] == [1]
