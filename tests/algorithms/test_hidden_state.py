"""What an algorithm keeps outside its attributes and its state dict resumes exactly, or is refused."""

import functools
import io
import itertools
import sys
import types

import pytest
import torch

import domainbed_ext
from domainbed_ext import algorithms, load_model
from domainbed_ext.errors import UserError
from domainbed_ext.training.checkpoint.object_state import ObjectState
from tests.support.helpers import assert_resumes_exactly, command, exported_scores, launch, records
from tests.sweeping.support import launch_recipe

# Each of these gives an algorithm some state, and returns a function that advances it and returns a number.


def in_a_closure(algorithm):
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def in_a_closure_that_a_closure_holds(algorithm):
    inner = in_a_closure(algorithm)
    return lambda: inner() * 2


def in_a_default(algorithm):
    return lambda seen=[]: seen.append(0) or len(seen)


def add_one(total):
    return total.add_(1).item()


def in_a_partial(algorithm):
    return functools.partial(add_one, torch.zeros(()))


class Doubler:
    def __init__(self):
        self.factor = 1

    def __call__(self, module, inputs, output):
        return torch.tensor(self.advance())

    def advance(self):
        self.factor *= 2
        return self.factor


def behind_a_bound_method(algorithm):
    return Doubler().advance


def in_a_hook(algorithm):
    algorithm.layer.register_forward_hook(Doubler())
    return lambda: algorithm.layer(torch.ones(1)).item()


def in_the_class(algorithm):
    def advance():
        type(algorithm).calls += 1
        return algorithm.calls

    return advance


def in_a_buffer_that_is_not_persistent(algorithm):
    algorithm.register_buffer("total", torch.zeros(()), persistent=False)
    return lambda: add_one(algorithm.total)


def in_an_unregistered_module(algorithm):
    algorithm.teachers = [torch.nn.BatchNorm1d(1)]
    return lambda: add_one(algorithm.teachers[0].weight.data) + add_one(algorithm.teachers[0].running_mean)


def in_the_optimiser(algorithm):
    def advance():
        algorithm.optimizer.calls = getattr(algorithm.optimizer, "calls", 0) + 1
        algorithm.optimizer.closure = lambda: None
        return algorithm.optimizer.calls

    return advance


def in_the_gradients(algorithm):
    def advance():
        algorithm.layer.bias.sum().backward()
        return algorithm.layer.bias.grad.item()

    return advance


def in_what_is_frozen(algorithm):
    def advance():
        trained = algorithm.layer.bias.requires_grad
        algorithm.layer.requires_grad_(False)
        return trained

    return advance


def make_keeper(give_state):
    class Keeper(algorithms.Algorithm):
        calls = 0

        def __init__(self):
            super().__init__((3, 32, 32), 2, 1, {})
            self.layer = torch.nn.Linear(1, 1)
            self.optimizer = torch.optim.SGD(self.parameters(), 0.1)

        def hook_late(self):
            self.layer.register_forward_hook(lambda *_: None)

    keeper = Keeper()
    keeper.advance = give_state(keeper)
    return keeper


@pytest.mark.parametrize(
    "give_state",
    [
        in_a_closure,
        in_a_closure_that_a_closure_holds,
        in_a_default,
        in_a_partial,
        behind_a_bound_method,
        in_a_hook,
        in_the_class,
        in_a_buffer_that_is_not_persistent,
        in_an_unregistered_module,
        in_the_optimiser,
        in_the_gradients,
        in_what_is_frozen,
    ],
)
def test_hidden_state_resumes_exactly(give_state):
    first, second, file = make_keeper(give_state), make_keeper(give_state), io.BytesIO()
    state = ObjectState(first)
    at_the_start = first.advance()
    torch.save(state.capture(), file)
    file.seek(0)
    ObjectState(second).restore(torch.load(file, weights_only=True), torch.device("cpu"))
    assert second.advance() == first.advance() != at_the_start


def in_a_generator(algorithm):
    numbers = (number for number in itertools.count())
    return lambda: next(numbers)


@pytest.mark.parametrize(
    ("give_state", "name"),
    [
        (in_a_generator, "numbers"),
        (lambda keeper: lambda: setattr(keeper, "counter", in_a_closure(keeper)), "counter"),
        (lambda keeper: keeper.hook_late, "hook_late"),
    ],
)
def test_hidden_state_that_cannot_resume_is_refused_by_name(give_state, name):
    keeper = make_keeper(give_state)
    state = ObjectState(keeper)
    keeper.advance()
    with pytest.raises(UserError, match=name):
        state.capture()


def test_a_run_that_accumulates_gradients_under_a_hook_with_a_counter_resumes(data, tmp_path, own_registries):
    @algorithms.register_algorithm
    class Accumulating(algorithms.ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            count = in_a_closure(self)
            self.featurizer.register_forward_hook(lambda module, _, out: out / count() if module.training else out)
            self.steps = 0

        def step(self, stage, x, y, sizes):
            loss = torch.nn.functional.cross_entropy(self.network(x), y)
            loss.backward()
            self.steps += 1
            if self.steps % 4 == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
            return {"loss": loss.detach()}

    assert_resumes_exactly(data, tmp_path, algorithm="Accumulating")


GLOBAL_STATES = {
    "a number": ("COUNT = 0", "global COUNT; COUNT += 1; return COUNT"),
    "a late variable": ("", "global LATE; LATE = LATE + 1 if 'LATE' in globals() else 1; return LATE"),
    "a container": ("SEEN = {'sums': torch.zeros(())}", "return SEEN['sums'].add_(1).item()"),
    "a generator": ("RANDOM = np.random.default_rng(0)", "return RANDOM.random()"),
    "a helper's variable": ("N = []\ndef tick(): N.append(0); return len(N)", "return tick()"),
    "a helper's default": ("def tick(seen=[]): seen.append(0); return len(seen)", "return tick()"),
    "another class": ("class Clock: now = 0", "Clock.now += 1; return Clock.now"),
    "a late class attribute": ("", "type(self).calls = getattr(self, 'calls', 0) + 1; return self.calls"),
    "an object": ("class Clock: ...\nCLOCK = Clock(); CLOCK.now = 0", "CLOCK.now += 1; return CLOCK.now"),
    "another module": ("import lab_store", "lab_store.total += 1; return lab_store.total"),
    "a module imported late": ("", "import lab_store; lab_store.total += 1; return lab_store.total"),
}


def plugin_in_a_new_process(monkeypatch, definitions, advance, transient=()):
    """Returns an algorithm from a plugin whose modules have just been imported."""
    plugin, store = types.ModuleType("lab_plugin"), types.ModuleType("lab_store")
    store.total = 0
    for module in (plugin, store):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    source = f"import itertools, torch, numpy as np\nfrom domainbed_ext.algorithms import Algorithm\n{definitions}\n"
    exec(f"{source}class Keeper(Algorithm):\n TRANSIENT = {transient}\n def advance(self): {advance}", vars(plugin))
    return plugin.Keeper((3, 32, 32), 2, 1, {})


@pytest.mark.parametrize("kind", GLOBAL_STATES)
def test_global_and_class_variables_resume_exactly(kind, monkeypatch):
    first, file = plugin_in_a_new_process(monkeypatch, *GLOBAL_STATES[kind]), io.BytesIO()
    state = ObjectState(first)
    at_the_start = first.advance()
    torch.save(state.capture(), file)
    file.seek(0)
    expected = first.advance()
    second = plugin_in_a_new_process(monkeypatch, *GLOBAL_STATES[kind])
    ObjectState(second).restore(torch.load(file, weights_only=True), torch.device("cpu"))
    assert second.advance() == expected != at_the_start


@pytest.mark.parametrize("kind", GLOBAL_STATES)
def test_a_change_that_the_next_run_would_find_is_noticed(kind, monkeypatch):
    keeper = plugin_in_a_new_process(monkeypatch, *GLOBAL_STATES[kind])
    state = ObjectState(keeper)
    keeper.advance()
    assert state.outlives_run()


def test_constants_and_a_runs_own_attributes_leave_its_process_fit_for_the_next(monkeypatch):
    keeper = plugin_in_a_new_process(monkeypatch, "WEIGHTS = [1, 2]", "self.total = torch.tensor(WEIGHTS)")
    state = ObjectState(keeper)
    keeper.advance()
    assert not state.outlives_run()


def test_a_job_of_a_sweep_finds_nothing_that_the_one_before_it_left_in_a_global(
    data, tmp_path, own_registries, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "banking.py").write_text(
        "from domainbed_ext import algorithms\nBANK = []\n"
        "@algorithms.register_algorithm\nclass Banking(algorithms.ERM):\n"
        "    def step(self, stage, x, y, sizes):\n"
        "        BANK.append(y)\n"
        "        return super().step(stage, x, y, sizes) | {'banked': y.new_tensor(len(BANK))}\n"
    )
    flags = {"plugins": "banking", "algorithms": "Banking", "test_envs": 0, "n_trials": 2, "parallel_jobs": 1}
    assert launch(data, tmp_path / "sweep", command_launcher="local", **flags) == 0
    assert [records(file.parent)[0]["banked"] for file in (tmp_path / "sweep").glob("*/done")] == [1, 1]


def test_a_global_variable_that_cannot_resume_is_refused_until_it_is_transient(monkeypatch):
    def capture(transient):
        keeper = plugin_in_a_new_process(monkeypatch, "TICKS = (n for n in range(9))", "next(TICKS)", transient)
        state = ObjectState(keeper)
        keeper.advance()
        return state.capture()

    with pytest.raises(UserError, match="TICKS"):
        capture(())
    assert not capture(("TICKS",))["hidden"]


class ListedHeads(torch.nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.heads = [torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(width, classes)) for _ in range(2)]
        self.scales = {"all": torch.nn.Parameter(torch.ones(()))}

    def forward(self, features):
        return self.scales["all"] * sum(head(features) for head in self.heads)


class Listing(algorithms.ERM):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.classifier = heads = ListedHeads(self.featurizer.n_outputs, num_classes)
        self.network = torch.nn.Sequential(self.featurizer, heads)
        listed = [heads.scales["all"], *(weight for head in heads.heads for weight in head.parameters())]
        self.optimizer = self.make_optimizer([*self.featurizer.parameters(), *listed])


def test_modules_in_plain_containers_are_averaged_resumed_saved_and_exported(data, tmp_path, own_registries):
    algorithms.register_algorithm(Listing)
    assert_resumes_exactly(data, tmp_path, algorithm="Listing", hparams={"averaging": "sma", "sma_start": 1})
    file, images = tmp_path / "run/model.pkl", torch.rand(3, 3, 16, 16)
    models = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        models.append(load_model(file))
    assert torch.equal(models[0](images), models[1](images))
    assert models[0].algorithm.average.model[1].scales["all"] != 1
    assert command("export", model=file, output=tmp_path / "model.pt2") == 0
    torch.testing.assert_close(exported_scores(tmp_path / "model.pt2", images), models[0](images))


class NearestMean(algorithms.ERM):
    """Predicts by plain attributes that training sets, and keeps one that `predict` does not read."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.means, self.scales, self.last_features = None, {"all": 1.0}, None

    def step(self, stage, x, y, sizes):
        self.last_features = self.featurizer(x).detach()
        self.means = torch.nn.functional.one_hot(y, len(self.class_names)).float().T @ self.last_features
        self.scales["all"] /= 2
        return super().step(stage, x, y, sizes)

    def similarities(self, features):
        return features @ self.means.T * self.scales["all"]

    @torch.no_grad()
    def predict(self, x):
        return self.similarities(self.featurizer(x))


def test_a_saved_model_has_the_plain_attributes_that_it_predicts_with(data, tmp_path, own_registries):
    algorithms.register_algorithm(NearestMean)
    recipe = 'n_trials = 1\nn_hparams = 2\nsteps = 3\n[[tables]]\ndataset = "ImageFolder"\n'
    recipe += '[[rows]]\nalgorithm = "NearestMean"\n[[rows]]\nensemble_of = "NearestMean"\n'
    assert launch_recipe(recipe, data, tmp_path) == 0
    models = {file.parent: load_model(file) for file in (tmp_path / "sweep").glob("*/model_best.pkl")}
    assert len(models) == 3
    for run, model in models.items():
        member = getattr(model.algorithm, "members", [model.algorithm])[0]
        assert member.scales["all"] < 1 and member.last_features is None
        (selected,) = [record for record in records(run) if record["step"] == model.step]
        scores = domainbed_ext.evaluate(run)["art (target)"]
        assert scores["calibration_error"] == pytest.approx(selected["env0_in_calibration_error"], rel=1e-4)
    images = torch.rand(3, 3, 16, 16)
    assert command("export", model=run, output=tmp_path / "model.pt2") == 0
    torch.testing.assert_close(exported_scores(tmp_path / "model.pt2", images), model(images))


def test_a_model_that_lacks_such_modules_opens_and_says_so(caplog):
    algorithm = Listing((3, 16, 16), 5, 3, {"backbone": "convnet"})
    algorithm.load_state_dict({key: value for key, value in algorithm.state_dict().items() if "listed" not in key})
    assert "heads" in caplog.text


def test_a_module_that_enters_a_plain_list_in_training_is_refused_by_name():
    keeper = make_keeper(lambda keeper: lambda: setattr(keeper, "teachers", [torch.nn.Linear(1, 1)]))
    state = ObjectState(keeper)
    keeper.advance()
    with pytest.raises(UserError, match="teachers"):
        state.capture()
