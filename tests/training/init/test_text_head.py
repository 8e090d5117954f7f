"""ZeroShot, and the heads that start from the same text."""

import copy
import shutil

import pytest
import torch
import transformers
from torch.nn import functional as F

import domainbed_ext
from domainbed_ext import algorithms, hparams_registry
from domainbed_ext.algorithms import from_domainbed
from domainbed_ext.errors import UserError
from domainbed_ext.networks import Featurizer
from domainbed_ext.networks.backbones import text_tower
from tests.support import hub_models
from tests.support.helpers import (
    ROOT,
    assert_resumes_exactly,
    command,
    exported_scores,
    launch,
    main_tables,
    make_folder,
    minibatches,
    records,
    run_folders,
    train,
)

CLASSES = ["Alarm_Clock", "dog", "SeaLake", "fox"]
WORDS = ["alarm clock", "dog", "sea lake", "fox"]
FROM_TEXT = {"head_init": "text"}
RECIPE = """
n_trials = 1
n_hparams = 2
steps = 3
steps_are_gradient_steps = true
[hparams]
prompt = "one {}"
[[tables]]
dataset = "ImageFolder"
[[rows]]
algorithm = "ZeroShot"
[[rows]]
algorithm = "ERM"
hparams = { head_init = "text" }
[[rows]]
label = "soup"
soup_of = "ERM"
[[rows]]
label = "both"
ensemble_of = ["ZeroShot", "ERM"]
"""


class WithTeacher(algorithms.Algorithm):
    """A plugin in DomainBed's style, which knows nothing of `head_init`."""

    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = Featurizer(input_shape, hparams)
        self.network = torch.nn.Sequential(self.featurizer, torch.nn.Linear(self.featurizer.n_outputs, num_classes))
        self.teacher = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=hparams["lr"])

    def update(self, minibatches, unlabeled=None):
        x, y = (torch.cat(parts) for parts in zip(*minibatches, strict=True))
        self.optimizer.zero_grad()
        F.cross_entropy(self.network(x), y).backward()
        self.optimizer.step()
        return {}

    def predict(self, x):
        return self.network(x)


def build(name, backbone, classes=CLASSES, **overrides):
    hparams = hparams_registry.resolve(name, "ImageFolder", 0, 0, {"backbone": backbone, "image_size": 24} | overrides)
    return algorithms.get_algorithm_class(name).for_classes((3, 24, 24), classes, 3, hparams).eval()


@pytest.fixture
def images():
    return torch.randn(12, 3, 24, 24, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("family", "padding"), [("siglip", "max_length"), ("clip", "longest")])
@pytest.mark.parametrize("prompt", [None, "{}, drawn as a {}"])
def test_the_scores_are_the_models_own_logits(family, padding, prompt, hub_model, images):
    algorithm = build("ZeroShot", hub_model(family), **{"prompt": prompt} if prompt else {})
    texts = [f"{word}, drawn as a {word}" if prompt else f"a photo of a {word}." for word in WORDS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_model(family)[3:])
    tokens = tokenizer(texts, padding=padding, return_tensors="pt")["input_ids"]
    assert family == "clip" or tokens.shape[1] == 64
    expected = hub_models.make(family).double()(input_ids=tokens, pixel_values=images.double()).logits_per_image
    torch.testing.assert_close(algorithm.predict(images).double(), expected, rtol=1e-4, atol=1e-5)
    assert not any(parameter.requires_grad for parameter in algorithm.parameters())


@pytest.mark.parametrize(
    ("name", "family", "overrides"),
    [
        ("ERM", "siglip", {"train_last_blocks": 0, "ema_rate": 0.1}),
        ("ERM", "clip", {"lora_rank": 2}),
        ("CORAL", "clip", {"train_last_blocks": 1}),
        ("CMCL", "clip", {}),
        *[(name, "clip", {}) for name in ("MixStyle", "SWAD", "FACT", "SAGM", "MIRO", "DANN", "Fish", "SagNet")],
    ],
)
def test_a_method_starts_as_zero_shot_and_then_trains(name, family, overrides, hub_model, images):
    if name not in algorithms.ALGORITHMS and not from_domainbed.is_available():
        pytest.skip("no DomainBed checkout")
    expected = build("ZeroShot", hub_model(family)).predict(images)
    algorithm = build(name, hub_model(family), **FROM_TEXT | overrides)
    torch.testing.assert_close(algorithm.predict(images), expected, rtol=1e-4, atol=1e-5)
    for head in getattr(algorithm, "domain_heads", []):
        torch.testing.assert_close(head(algorithm.featurizer(images)), expected, rtol=1e-4, atol=1e-5)
    for step in range(2):
        algorithm.train().update(minibatches(step, side=24, classes=4))
    assert not torch.equal(algorithm.eval().predict_online(images), expected)
    torch.testing.assert_close(algorithm.predict_online(images).softmax(1), expected.softmax(1), rtol=0, atol=0.1)


def test_a_plugin_starts_from_text_and_so_does_its_teacher(hub_model, images, own_registries):
    algorithms.register_algorithm(WithTeacher)
    expected = build("ZeroShot", hub_model("clip")).predict(images)
    plugin = build("WithTeacher", hub_model("clip"), **FROM_TEXT)
    torch.testing.assert_close(plugin.predict(images), expected, rtol=1e-4, atol=1e-5)
    plugin.update(minibatches(0, side=24, classes=4))
    torch.testing.assert_close(plugin.teacher(images), expected, rtol=1e-4, atol=1e-5)
    assert not torch.equal(plugin.predict(images), plugin.teacher(images))


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_vaues_heads_start_with_zero_shots_order_of_classes_and_with_a_mean_score_of_zero(family, hub_model, images):
    expected = build("ZeroShot", hub_model(family)).predict(images)
    vaue = build("VAUE", hub_model(family), **FROM_TEXT)
    assert torch.equal(vaue.predict(images).argsort(1), expected.argsort(1))
    for log_evidence in vaue.classifier.log_evidence(vaue.featurizer(images)):
        torch.testing.assert_close(log_evidence.float(), expected - expected.mean(1, keepdim=True), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("names", "texts"),
    [
        (["Alarm_Clock", "golden-retriever", " TV "], ["alarm clock", "golden retriever", "tv"]),
        (["AnnualCrop", "iPhone", "Boeing_747", "a{b}"], ["annual crop", "iphone", "boeing 747", "a{b}"]),
        (["001.Black_Tern", "002.Blue_Jay"], ["black tern", "blue jay"]),
        (["1_door", "2_door", "3_wheeler"], ["1 door", "2 door", "3 wheeler"]),
    ],
)
def test_class_names_are_read_as_words(names, texts):
    assert text_tower.class_texts(names, "{}") == texts


@pytest.mark.parametrize(
    ("classes", "overrides", "named"),
    [
        (["0", "1"], {}, "0, 1"),
        (["cat", "-1.5"], {}, "-1.5"),
        (["n01440764", "n01443537"], {}, "n01440764"),
        (["class_9", "class_10"], {}, "class_10"),
        (["猫", "犬", "fox"], {}, "犬"),
        (CLASSES, {"prompt": "very " * 20 + "{}"}, "prompt"),
        (CLASSES, {"nonlinear_classifier": True}, "head_init"),
    ],
)
def test_what_gives_no_head_is_refused(classes, overrides, named, hub_model):
    with pytest.raises(UserError, match=named):
        build("ERM", hub_model("siglip"), classes, **FROM_TEXT | overrides)


def test_a_featurizer_that_was_not_told_of_the_text_is_refused(hub_model):
    class Untold(algorithms.ERM):
        def __init__(self, input_shape, num_classes, num_domains, hparams):
            super().__init__(input_shape, num_classes, num_domains, hparams)
            self.network[0] = self.featurizer = Featurizer(input_shape, {"backbone": hparams["backbone"]})

    with pytest.raises(UserError, match="Untold"):
        Untold.for_classes((3, 24, 24), CLASSES, 2, FROM_TEXT | {"backbone": hub_model("siglip")})


@pytest.mark.parametrize("fault", ["convnet", "vit", "prompt", "weights", "tokenizer", "numbers"])
def test_a_mistake_stops_train_before_an_image_is_decoded_and_a_sweep_before_any_job(
    fault, hub_model, tmp_path, said, monkeypatch
):
    monkeypatch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path / "cache"))
    data = make_folder(tmp_path / "data", classes=("1", "2") if fault == "numbers" else ("cat", "dog"))
    bare = tmp_path / "bare"
    shutil.copytree(hub_model("clip")[3:], bare, ignore=shutil.ignore_patterns("tokenizer*"))
    mistake = {
        "convnet": {"backbone": "convnet"},
        "vit": {"backbone": hub_model("vit")},
        "prompt": {"prompt": "a photo"},
        "weights": {"weights": "random"},
        "tokenizer": {"backbone": f"hf:{bare}"},
    }
    hparams = {"backbone": hub_model("clip"), "image_size": 24} | mistake.get(fault, {})
    assert train(data, tmp_path / "run", algorithm="ZeroShot", hparams=hparams) == 2
    assert fault in said() and not list(tmp_path.glob("cache/images*/*"))
    assert launch(data, tmp_path / "sweep", algorithms=["ERM", "ZeroShot"], hparams=hparams) == 2
    assert fault in said() and not run_folders(tmp_path / "sweep")


def test_zero_shot_is_an_ordinary_model_that_needs_no_file_of_its_backbone(data, tmp_path):
    folder, run = hub_models.save("clip", tmp_path / "clip"), tmp_path / "run"
    hparams = {"backbone": f"hf:{folder}", "image_size": 24}
    assert train(data, run, algorithm="ZeroShot", hparams=hparams, steps=500) == 0
    assert [record["step"] for record in records(run)] == [0]
    x = torch.rand(5, 3, 24, 24)
    normalised = (x - torch.tensor(hub_models.MEAN)[:, None, None]) / torch.tensor(hub_models.STD)[:, None, None]
    expected = build("ZeroShot", f"hf:{folder}", ["cat", "dog", "fox"]).predict(normalised)
    shutil.rmtree(folder)
    torch.testing.assert_close(domainbed_ext.load_model(run)(x), expected, rtol=1e-4, atol=1e-5)
    assert command("predict", model=run, images=data / "art", output=tmp_path / "out.csv") == 0
    assert command("evaluate", model=run) == command("export", model=run, output=tmp_path / "m.onnx") == 0
    torch.testing.assert_close(exported_scores(tmp_path / "m.onnx", x), expected, rtol=1e-4, atol=1e-4)


def test_a_plain_sweep_scores_zero_shot_once_for_each_target_whatever_its_length(data, hub_model, tmp_path):
    hparams = {"backbone": hub_model("siglip"), "image_size": 24}
    for flags in ({"steps": 50}, {"steps": 7, "checkpoint_freq": 3}):
        assert launch(data, tmp_path, algorithms="ZeroShot", n_hparams=3, hparams=hparams, **flags) == 0
        assert [len(records(folder)) for folder in run_folders(tmp_path)] == [1, 1, 1]
    ((row,),) = [table.rows for table in main_tables(tmp_path)]
    assert row.label == "ZeroShot" and row.trial_averages


def test_the_manuals_rows_search_the_prompt_and_give_a_method_from_text_its_control(data, hub_model, tmp_path):
    rows = (ROOT / "docs/backbones.md").read_text().split("```toml\n")[1].split("```")[0]
    (tmp_path / "text.toml").write_text(f'n_trials = 1\nsteps = 2\n[[tables]]\ndataset = "ImageFolder"\n{rows}')
    hparams = {"backbone": hub_model("siglip"), "image_size": 24, "train_last_blocks": 0, "batch_size": 4}
    flags = {"data_dir": data, "output_dir": tmp_path / "sweep", "hparams": hparams, "keep_models": "none"}
    flags |= {"command_launcher": "in_process", "skip_confirmation": True}
    assert command("sweep", "launch", recipe=tmp_path / "text.toml", **flags) == 0
    (table,) = main_tables(tmp_path / "sweep")
    zero_shot, vaue, control = table.rows
    assert {run.header.hparams["prompt"] for run in zero_shot.runs} == {"a photo of a {}.", "a picture of a {}."}
    assert vaue.control is control and {run.header.hparams["head_init"] for run in control.runs} == {"text"}
    assert all(zero_shot.cells) and zero_shot.control is None


def test_a_recipe_reuses_its_text_rows_and_a_run_goes_on_from_them(data, hub_model, tmp_path, said):
    (tmp_path / "text.toml").write_text(RECIPE)
    hparams = {"backbone": hub_model("clip"), "image_size": 24, "train_last_blocks": 0, "batch_size": 4}
    flags = {"data_dir": data, "output_dir": tmp_path / "sweep", "hparams": hparams, "test_envs": 0}
    flags |= {"keep_models": "best", "command_launcher": "in_process", "skip_confirmation": True}
    assert command("sweep", "launch", recipe=tmp_path / "text.toml", **flags) == 0
    folders = run_folders(tmp_path / "sweep")
    by_algorithm = {records(folder)[0]["args"]["algorithm"]: folder for folder in folders}
    assert len(folders) == 5 and len(by_algorithm) == 4
    assert {records(by_algorithm[name])[0]["hparams"]["prompt"] for name in ("ZeroShot", "ERM")} == {"one {}"}

    x, flags = torch.rand(5, 3, 24, 24), {"dataset": "ImageFolder", "data_dir": data, "steps": 1, "test_envs": 0}
    flags["keep_models"] = "all"
    for name in ("ZeroShot", "DerivedSoup"):
        parent, child = by_algorithm[name], tmp_path / name
        assert command("train", algorithm="ERM", init_from=parent, output_dir=child, hparams={"lr": 0}, **flags) == 0
        # The selected model may be the parent's own file, and the last one is the child's.
        last = domainbed_ext.load_model(child / "model.pkl")
        torch.testing.assert_close(last(x), domainbed_ext.load_model(parent)(x))
    said()
    assert command("train", algorithm="ZeroShot", init_from=child, output_dir=tmp_path / "no", **flags) == 2
    assert "--init_from" in said()
    flags |= {"algorithm": "ERM", "hparams": {"head_init": "random"}}
    assert command("train", init_from=child, output_dir=tmp_path / "no", **flags) == 2
    assert "head_init" in said()


@pytest.mark.parametrize("name", ["ZeroShot", "VAUE"])
def test_a_gpu_gives_the_cpus_scores(name, data, hub_model, tmp_path, request):
    flags = {"algorithm": name, "steps": 1, "hparams": FROM_TEXT | {"backbone": hub_model("clip"), "precision": "fp32"}}
    assert train(data, tmp_path / "cpu", device="cpu", **flags) == 0
    request.getfixturevalue("gpu")
    assert train(data, tmp_path / "cuda", device="cuda", **flags) == 0
    on_cpu, on_gpu = (records(tmp_path / device)[0] for device in ("cpu", "cuda"))
    assert on_gpu["env1_out_acc"] == on_cpu["env1_out_acc"] and on_gpu["env0_in_acc"] == on_cpu["env0_in_acc"]


def test_a_run_from_text_resumes_exactly(data, hub_model, tmp_path):
    hparams = FROM_TEXT | {"backbone": hub_model("clip"), "train_last_blocks": 1}
    assert_resumes_exactly(data, tmp_path, algorithm="VAUE", hparams=hparams)


def test_other_runs_have_no_prompt_in_their_settings():
    assert "prompt" not in hparams_registry.default_hparams("ERM", "PACS")
