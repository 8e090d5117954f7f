"""A run builds each of its parts once, and opens with a few short lines."""

import dataclasses
import os
from collections import Counter

import pytest

import domainbed_ext
from domainbed_ext import datasets, hparam, hparams_registry, plugins
from domainbed_ext.runs import arguments
from domainbed_ext.training.start import fingerprints, run_info
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.training.trainer import Trainer
from tests.support.helpers import make_folder, open_run, records, train, train_flags

ONCE = {
    "load": 1,
    "parse_overrides": 1,
    "resolve": 1,
    "list_domains": 1,
    "build_index": 1,
    "data_of": 1,
    "build_algorithm": 1,
    "describe": 1,
    "__init__": 1,
}


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls that build a run's parts, by the function's name."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*positional, **keywords):
            counts[name] += 1
            return original(*positional, **keywords)

        is_classmethod = getattr(original, "__self__", None) is owner
        monkeypatch.setattr(owner, name, staticmethod(counted) if is_classmethod else counted)

    plugins.load_installed()
    count(plugins, "load")
    count(hparam, "parse_overrides")
    count(hparams_registry, "resolve")
    count(datasets, "list_domains")
    count(datasets.ImageFolder, "build_index")
    count(fingerprints, "data_of")
    count(RunConfig, "build_algorithm")
    count(run_info, "describe")
    count(Trainer, "__init__")
    return counts


@pytest.mark.parametrize("resumes", [False, True])
def test_each_part_of_a_run_is_built_once(resumes, calls, data, tmp_path, monkeypatch):
    flags = train_flags(data, tmp_path)
    if resumes:
        domainbed_ext.train(**flags, stop_after=2)
    calls.clear()
    arguments._parsed.cache_clear()
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path=".": listed.append(str(path)) or scandir(path))

    domainbed_ext.train(**flags)
    assert calls == ONCE
    # One listing gives the names that --test_envs may use, one looks for split folders, and one is part of the index.
    assert listed.count(str(data)) <= 3
    assert ("Resuming" in (tmp_path / "out.txt").read_text()) == resumes


def test_the_header_is_frozen(data):
    header = open_run(data, "ERM").header
    with pytest.raises(dataclasses.FrozenInstanceError):
        header.hparams = {}
    with pytest.raises(AttributeError):
        header.info.precision = "bf16"


def opening_lines(folder):
    lines = (folder / "out.txt").read_text().splitlines()
    return lines[: next(number for number, line in enumerate(lines) if line.startswith("step"))]


def test_a_run_opens_with_what_trains_and_only_the_settings_that_differ(data, tmp_path):
    hparams = {"tau": 0.5, "momentum": 0.9}
    assert train(data, tmp_path, algorithm="VAUE", trial_seed=2, test_envs="photo", hparams=hparams) == 0
    lines = opening_lines(tmp_path)
    text = "\n".join(lines)
    assert len(lines) <= 8 and max(map(len, lines)) <= 120
    assert "VAUE on ImageFolder (animals)" in text and "Trial 2" in text and "sample 0" in text
    assert "Sources: art (15), sketch (15)" in text and "Target: photo (15)" in text
    settings = {word.strip(",.") for word in text.split() if "=" in word}
    assert settings == {"batch_size=4", "checkpoint_freq=2", "tau=0.5"}


def test_a_sample_shows_what_was_drawn(data, tmp_path):
    assert train(data, tmp_path, hparams_seed=3, steps=1) == 0
    text = "\n".join(opening_lines(tmp_path))
    assert "sample 3" in text and f"lr={records(tmp_path)[0]['hparams']['lr']:.4g}" in text


def test_many_sites_and_classes_do_not_lengthen_the_opening(tmp_path):
    names = [f"n{number:02}" for number in range(14)]
    data = make_folder(tmp_path / "data", domains=names, classes=names, per_class=1)
    assert train(data, tmp_path / "run", steps=1, hparams={"domains_per_batch": 2}) == 0
    text = "\n".join(opening_lines(tmp_path / "run"))
    assert "and 3 more" in text and "and 4 more" in text and "n13" not in text
