"""One site, and patients at several sites."""

import re

import numpy as np
import pandas as pd
import pytest

from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training.start import run_dataset
from domainbed_ext.training.start.config import RunConfig
from tests.support.helpers import launch, main_tables, records, train, write_picture


def sheet(folder, **columns):
    frame = pd.DataFrame(columns)
    frame["path"], frame["label"] = [f"{n}.png" for n in frame.index], ["ab"[n % 2] for n in frame.index]
    for number, path in enumerate(frame.path):
        write_picture(folder / path, label=number % 2)
    frame.to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


@pytest.mark.parametrize("heading", ["domain", "note"])
def test_one_site_trains_what_needs_no_domains_and_says_what_that_shows(heading, tmp_path, said):
    labels = sheet(tmp_path, **{heading: ["north"] * 20})
    assert train(labels, tmp_path / "run", dataset="Manifest") == 0
    output = said()
    assert "no evidence about a new site" in output and ("no column named" in output) == (heading == "note")
    assert records(tmp_path / "run")[0]["args"]["test_envs"] == []
    assert train(labels, tmp_path / "cmcl", dataset="Manifest", algorithm="CMCL") == 2 and "such as ERM" in said()
    assert train(labels, tmp_path / "held", dataset="Manifest", test_envs=0) == 2 and "none can be held" in said()
    assert launch(labels, tmp_path / "sweep", datasets="Manifest") == 2 and "none can be held" in said()


def test_a_column_that_may_hold_the_sites_is_not_passed_over_unasked(tmp_path, said):
    labels = sheet(tmp_path, camera=["north", "south"] * 10)
    assert train(labels, tmp_path / "run", dataset="Manifest") == 2
    assert re.search('(?s)"domain_column": "".*"domain_column": "camera"', said())
    assert train(labels, tmp_path / "run", dataset="Manifest", hparams={"domain_column": ""}) == 0


@pytest.mark.parametrize("seed", range(4))
def test_a_patient_at_several_sites_is_on_one_side_of_every_split(seed, tmp_path):
    random = np.random.default_rng(seed)
    labels = sheet(tmp_path, domain=random.choice(list("xyzw"), 160), group=random.integers(70, size=160))
    frame = pd.read_csv(labels).set_index("path")
    config = RunConfig.of(TrainArgs(str(labels), "Manifest", trial_seed=seed, hparams='{"image_size": 16}'))
    dataset, splits = run_dataset.load_dataset(config.args, config.hparams)
    sources = list(zip(dataset.index.domains, splits, strict=True))[1:]
    trained, validated = ([d.paths[at] for d, own in sources for at in getattr(own, part)] for part in ("inner", "out"))
    tested = set(frame.group[frame.domain == "w"])
    sides = set(frame.group[trained]), set(frame.group[validated]), tested
    assert all(sides) and len(set.union(*sides)) == sum(map(len, sides))
    at_sources = frame[frame.domain != "w"]
    assert sorted(trained + validated) == sorted(at_sources.index[~at_sources.group.isin(tested)])
    assert sum(split.left_out for split in splits) == at_sources.group.isin(tested).sum()


def test_the_images_left_out_are_counted_under_the_table(tmp_path, said):
    labels = sheet(tmp_path, domain=["x"] * 20 + ["y"] * 20, group=[*range(20), 0, 0, 1, *range(23, 40)])
    assert train(labels, tmp_path / "run", dataset="Manifest") == 0 and "Left out 3 source images" in said()
    assert "in its target too: 3." in main_tables(tmp_path / "run")[0].notes_text
    own = {"groups_within_domains": True}
    assert train(labels, tmp_path / "run", dataset="Manifest", hparams=own) == 2 and "the data has changed" in said()
