"""The tutorials' commands, on small data with a small DINOv2; the reference; and the links."""

import doctest
import importlib.util
import io
import json
import pydoc
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import domainbed_ext
from domainbed_ext import algorithms
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.scripts import cli
from tests.support.helpers import ROOT, make_folder, records, run_folders, train
from tests.support.shapes_plugin import Plain

PACS = ("art_painting", "cartoon", "photo", "sketch")


@pytest.fixture
def follow(hub_model, tmp_path, monkeypatch):
    """Writes a tutorial's files, runs our commands in this process, and returns the other commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    small = {"backbone": hub_model("dinov2"), "image_size": 16}

    def shortened(words):
        if "--init_from" in words:
            return []
        if words[0] == "train":
            return ["--steps", "4", "--hparams", json.dumps(json.loads(words[words.index("--hparams") + 1]) | small)]
        if words[0] == "inspect_site":
            return ["--sample_size", "24"]
        flags = ["--steps", "2", "--n_trials", "1", "--hparams", json.dumps(small), "--command_launcher", "in_process"]
        return flags if words[0] == "sweep" else []

    def run(page):
        others = []
        for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
            if named := re.match(r"# (\w+\.\w+)\n", block):
                Path(named[1]).write_text(block)
                importlib.invalidate_caches()
            if language == "csv":
                Path("lit.csv").write_text(block)
            for line in block.replace("\\\n", "").splitlines() if language == "bash" else []:
                program, *words = shlex.split(line)
                if program == "domainbed-ext":
                    assert cli.main([*words, *shortened(words)]) == 0, line
                    for sheet in re.findall(r"--to_(?:label|train) (\S+)", line):
                        rows = pd.read_csv(sheet)
                        rows.assign(label=[Path(path).parent.name for path in rows.path]).to_csv(sheet, index=False)
                else:
                    others.append(line)
        return others

    return run


def test_reproduce_a_table_and_add_your_own_method(follow, said, own_registries):
    make_folder(Path("data/PACS"), PACS, classes="abcdefg", per_class=2)
    make_folder(Path("data/VLCS"), ("Caltech101", "LabelMe", "SUN09", "VOC2007"), classes="abcde", per_class=2)
    assert follow("reproducing.md") == []
    assert re.findall(r"About to launch (\d+) jobs", said()) == ["16", "28"]
    assert all(records(run)[0]["run"]["cached_prefix"] for run in run_folders("runs/pacs"))
    summary = build_report(Path("runs/pacs"), recipe="mine").tables[-1]
    assert [row.label for row in summary.rows if row.cells[-1]] == ["ERM with averaging", "EvenLosses", "CORAL", "VREx"]
    assert summary.rows[1].against_control is not None
    main, appendix = (Path(f"paper/{name}.tex").read_text() for name in ("main", "appendix"))
    assert r"\label{tab:main}" in main and (main.count(r"\textsc"), appendix.count(r"\textsc")) == (1, 2)


def test_from_a_csv_to_a_deployed_model(follow):
    files = sorted(make_folder(Path("PACS"), PACS[:3], per_class=7).glob("*/*/*"))
    rows = pd.DataFrame({"path": file, "label": file.parts[2], "domain": file.parts[1]} for file in files)
    rows.to_csv("labels.csv", index=False)
    make_folder(Path("PACS"), ["sketch"], per_class=17)
    (line,) = follow("deploying.md")
    line = line.replace("python", f"{shlex.quote(sys.executable)} -X importtime", 1)
    done = subprocess.run(line, shell=True, capture_output=True, text=True, check=True)
    assert "| onnxruntime\n" in done.stderr and "| torch\n" not in done.stderr
    served, predicted = (pd.read_csv(file, index_col="path") for file in (io.StringIO(done.stdout), "predictions.csv"))
    pd.testing.assert_frame_equal(served, predicted[served.columns], atol=1e-5, check_like=True)

    notebook = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S)[-1], notebook)
    # No image of the sample has trained the updated model, and both commands find the same accuracy on it.
    assert notebook["report"]["sample"]["labelled"] == 24
    assert notebook["report"]["verdict"].replace("sketch", "sample") in Path("evaluation.html").read_text()


def test_the_plugin_page_and_the_readmes_method_run_as_written(tmp_path, monkeypatch, own_registries, data):
    monkeypatch.syspath_prepend(tmp_path)
    for module, page in (("my_lab", "docs/extending.md"), ("readme_method", "README.md")):
        (tmp_path / f"{module}.py").write_text(
            "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S))
        )
    algorithms.register_algorithm(Plain)
    for name in ("SmoothedERM", "Smoothed", "Plain"):
        assert train(data, tmp_path / name, algorithm=name, plugins=["my_lab", "readme_method"]) == 0
        first, *_, last = records(tmp_path / name)
        assert last["lowest_loss"] <= first["loss"] and last["env0_in_top2_accuracy"] >= last["env0_in_acc"]
    flags = {"algorithm": "Anchored", "plugins": "my_lab", "hparams": {"data_augmentation": True}}
    assert train(data, tmp_path / "anchored", **flags) == 0


API_PAGE = runpy.run_path(str(ROOT / "docs/fill_api.py"))
DOCUMENTED = API_PAGE["NAMES"]


@pytest.fixture(scope="module")
def with_a_run(tmp_path_factory):
    home, hparams = tmp_path_factory.mktemp("examples"), {"backbone": "convnet", "image_size": 16, "batch_size": 4}
    domainbed_ext.train(dataset="DemoDigits", test_envs="photo", steps=1, hparams=hparams, output_dir=home / "runs/erm")
    return home


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_examples_in_the_docstrings_run(name, with_a_run, monkeypatch, own_registries):
    monkeypatch.chdir(with_a_run)
    documented = pydoc.locate(name)
    assert documented.__doc__
    for example in doctest.DocTestFinder().find(documented, extraglobs={"__name__": "example"}):
        assert doctest.DocTestRunner().run(example).failed == 0


def test_the_reference_has_the_registrys_hyperparameters_and_the_whole_api():
    text = (ROOT / "docs/reference.md").read_text()
    assert runpy.run_path(str(ROOT / "docs/fill_reference.py"))["filled"](text) == text
    assert all(f"domainbed_ext.{name}" in DOCUMENTED for name in domainbed_ext.__all__ if not name.startswith("_"))


def test_the_api_page_has_the_docstrings():
    text = (ROOT / "docs/api.md").read_text()
    assert API_PAGE["filled"](text) == text, "Run python docs/fill_api.py."


def test_the_api_pages_first_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)
    exec(example.replace("steps=100", "steps=1"), {})
    assert Path("model.pt2").exists()


# The import paths that the manual of release 0.3.0 shows, beside those of the API's page.
@pytest.mark.parametrize(
    "name",
    [
        "algorithms.cmcl.CMCL.step",
        "algorithms.cmcl_losses",
        "algorithms.evidence.combine_dempster",
        "algorithms.evidence.decorrelation_loss",
        "algorithms.evidence.evidential_loss",
        "algorithms.evidence.uncertainty_mass",
        "algorithms.moments.moment_gaps",
        "algorithms.vaue.BeliefEnsemble.loss",
        "command_launchers.REGISTRY",
        "errors.UserError",
        "hparam.log_uniform",
        "networks.averaging.WeightAverage",
        "networks.styles.alignment",
    ],
)
def test_a_name_that_an_earlier_manual_shows_still_imports(name):
    assert pydoc.locate(f"domainbed_ext.{name}") is not None


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), ROOT / "results/README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            if not target.exists() or anchor not in {"", *anchors}:
                broken.append((page.name, file, anchor))
    assert broken == []
