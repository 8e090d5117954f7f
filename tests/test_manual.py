"""The tutorials' commands, on small data with a small DINOv2; the reference; and the links."""

import importlib.util
import io
import json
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
from domainbed_ext.scripts import cli
from tests.helpers import ROOT, main_tables, make_folder, records, run_folders

PACS = ("art_painting", "cartoon", "photo", "sketch")


@pytest.fixture
def follow(hub_model, tmp_path, monkeypatch):
    """Writes a tutorial's files, runs our commands in this process, and returns the other commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    small = {"backbone": hub_model("dinov2"), "image_size": 16}

    def shortened(words):
        if words[0] == "train":
            return ["--steps", "4", "--hparams", json.dumps(json.loads(words[words.index("--hparams") + 1]) | small)]
        flags = ["--steps", "2", "--n_trials", "1", "--hparams", json.dumps(small), "--command_launcher", "in_process"]
        return flags if words[0] == "sweep" else []

    def run(page):
        others = []
        for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
            if named := re.match(r"# (\w+\.\w+)\n", block):
                Path(named[1]).write_text(block)
                importlib.invalidate_caches()
            for line in block.replace("\\\n", "").splitlines() if language == "bash" else []:
                program, *words = shlex.split(line)
                if program == "domainbed-ext":
                    assert cli.main([*words, *shortened(words)]) == 0, line
                else:
                    others.append(line)
        return others

    return run


def test_reproduce_a_table_and_add_your_own_method(follow, said, monkeypatch):
    for registry in ("ALGORITHMS", "_CLASSES"):  # or later tests would sweep the tutorial's method
        monkeypatch.setattr(algorithms, registry, getattr(algorithms, registry).copy())
    make_folder(Path("data/PACS"), PACS, classes="abcdefg", per_class=2)
    assert follow("reproducing.md") == []
    assert re.findall(r"About to launch (\d+) jobs", said()) == ["16", "4"]
    assert all(records(run)[0]["run"]["cached_prefix"] for run in run_folders("runs/pacs"))
    (mine,) = main_tables("runs/pacs", recipe="mine")
    assert mine.rows[1].label == "EvenLosses" and mine.rows[1].against_control is not None
    assert "EvenLosses" in Path("runs/pacs/results_fragment.tex").read_text()


def test_from_a_csv_to_a_deployed_model(follow):
    files = sorted(make_folder(Path("PACS"), PACS).glob("*/*/*"))
    rows = pd.DataFrame({"path": file, "label": file.parts[2], "domain": file.parts[1]} for file in files)
    rows[rows.domain != "sketch"].to_csv("labels.csv", index=False)
    rows[rows.domain == "sketch"].to_csv("new_site.csv", index=False)
    (line,) = follow("deploying.md")
    line = line.replace("python", f"{shlex.quote(sys.executable)} -X importtime", 1)
    done = subprocess.run(line, shell=True, capture_output=True, text=True, check=True)
    assert "| onnxruntime\n" in done.stderr and "| torch\n" not in done.stderr
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(done.stdout)), pd.read_csv("predictions.csv"), atol=1e-5)


def test_the_reference_has_the_registrys_hyperparameters_and_the_whole_api():
    text = (ROOT / "docs/reference.md").read_text()
    assert runpy.run_path(str(ROOT / "docs/fill_reference.py"))["filled"](text) == text
    assert all(f"| `{name}(" in text for name in domainbed_ext.__all__ if not name.startswith("_"))


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", ROOT / "results/README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            broken += [(page.name, file, anchor)] * (not target.exists() or anchor not in {"", *anchors})
    assert broken == []
