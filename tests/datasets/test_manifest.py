"""Images that a CSV file lists."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.datasets.domain_split import split_domain
from domainbed_ext.errors import UserError
from domainbed_ext.utils import limits
from tests.support.helpers import ROOT, command, index_of, launch, main_tables, records, train, untimed, write_picture

LABELS = {"cat": "007", "dog": "NA", "fox": "é, ü"}


@pytest.fixture(scope="module")
def home(data, tmp_path_factory):
    return shutil.copytree(data, tmp_path_factory.mktemp("listed") / "my images")


def rows_of(home, labels=LABELS):
    files = sorted(path.relative_to(home) for path in home.glob("*/*/*.png"))
    return pd.DataFrame(
        {"path": file.as_posix(), "label": labels.get(file.parts[1], file.parts[1]), "domain": file.parts[0]}
        for file in files
    )


def saved(home, content, name="labels.csv"):
    content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
    (home / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return home / name


def content_of(index):
    return index.classes, [(d.name, list(d.paths), d.labels.tolist(), d.parts.tolist()) for d in index.domains]


def csv(rows, **options):
    return rows.to_csv(index=False, **options)


AS_SAVED = {
    "semicolons": lambda rows, home: csv(rows, sep=";"),
    "tabs": lambda rows, home: csv(rows, sep="\t"),
    "Excel's CSV UTF-8": lambda rows, home: csv(rows, lineterminator="\r\n").encode("utf-8-sig"),
    "Excel's CSV (Macintosh) line ends": lambda rows, home: csv(rows, lineterminator="\r"),
    "Excel's hint": lambda rows, home: "sep=;\n" + csv(rows, sep=";"),
    "letter case": lambda rows, home: csv(rows, header=["Path", " LABEL ", "Domain"]),
    "backslashes": lambda rows, home: csv(rows.assign(path=".\\" + rows.path.str.replace("/", "\\"))),
    "absolute paths": lambda rows, home: csv(rows.assign(path=f"{home}/" + rows.path)),
    "empty rows": lambda rows, home: csv(rows).replace("\n", "\n\n,,\n"),
    "a title": lambda rows, home: "Images by path, label; 2024,,\n,,\n" + csv(rows),
    "all quoted": lambda rows, home: csv(rows, quoting=1),
    "spaces after commas": lambda rows, home: csv(rows, quoting=1).replace('","', '", "'),
    "pandas' index, and notes": lambda rows, home: rows.assign(notes='two\nlines, "quoted"').to_csv(),
    "a heading on two lines": lambda rows, home: csv(rows.assign(**{"date\n(local)": "May", "by": "me"})),
    "commas after the rows": lambda rows, home: csv(rows).replace("photo\n", "photo,,\n"),
    "another order": lambda rows, home: csv(rows.iloc[::-1, ::-1]),
    "two files joined": lambda rows, home: csv(rows[:30]) + csv(rows[20:]),
    "two of Excel's files joined": lambda rows, home: "\ufeff" + csv(rows[:30]) + "\ufeff" + csv(rows[30:]),
    "zeros kept by a formula": lambda rows, home: csv(rows.replace("007", '="007"')),
    "decomposed accents": lambda rows, home: csv(rows).replace("é", "e\u0301", 3),
}


@pytest.mark.parametrize("way", AS_SAVED)
def test_a_manifest_as_people_save_it_gives_the_clean_ones_index(way, home):
    clean = content_of(index_of("Manifest", saved(home, rows_of(home), "clean.csv")))
    assert clean[0] == ["007", "NA", "é, ü"] and [len(paths) for _, paths, *_ in clean[1]] == [15] * 3
    assert content_of(index_of("Manifest", saved(home, AS_SAVED[way](rows_of(home), home)))) == clean


def changed(rows, line, **cells):
    rows = rows.copy()
    rows.loc[line - 2, list(cells)] = list(cells.values())
    return rows


REFUSED = {
    "art/gone.png (line 4)": lambda rows: changed(rows, 4, path="art/gone.png"),
    "art/cat/0.png ('007' in line 2, 'NA' in line 9)": lambda rows: changed(rows, 9, path="art/cat/0.png"),
    "('label') in line 5": lambda rows: changed(rows, 5, label=""),
    "'art' (line 2) and 'Art' (line 7)": lambda rows: changed(rows, 7, domain="Art"),
    r"'007' (line 2) and '007\u200e' (line 3)": lambda rows: changed(rows, 3, label="007\u200e"),
    r"'art' (line 2) and 'art\x00' (line 7)": lambda rows: changed(rows, 7, domain="art\0"),
    '"domain_column": "place"': lambda rows: csv(rows, header=["path", "label", "place"]),
    "two columns are named 'label'": lambda rows: rows.assign(Label="x"),
    "line 12 has 4 cells": lambda rows: csv(rows).replace('"', ""),
    "line 3: a double quote": lambda rows: csv(rows).replace("art/cat/1", '"art/cat/1'),
    "UTF-8": lambda rows: csv(rows).encode("cp1252"),
    "utf-16": lambda rows: csv(rows).encode("utf-16"),
    "one domain, x": lambda rows: rows.assign(domain="x"),
    "one label, 'x'": lambda rows: rows.assign(label="x"),
    "no rows": lambda rows: rows[:0],
    "'later' in line 6": lambda rows: changed(rows.assign(split="train"), 6, split="later"),
    "groups_within_domains": lambda rows: rows.assign(group="p"),
    "art ('train' in line 2, 'val' in line 3)": lambda rows: changed(
        rows.assign(split="train", group=rows.domain), 3, split="val"
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_fault_is_named_with_its_line_before_any_work(message, home, tmp_path, said):
    manifest = saved(home, REFUSED[message](rows_of(home)))
    assert launch(manifest, tmp_path / "sweep", datasets="Manifest") == 2
    assert message in said() and not (tmp_path / "sweep").exists()


def test_a_workbook_and_a_folder_get_advice(home, tmp_path, said):
    assert train(saved(home, b"PK", "labels.ods"), tmp_path, dataset="Manifest") == 2 and "CSV UTF-8" in said()
    assert train(home, tmp_path, dataset="Manifest") == 2 and "--dataset ImageFolder" in said()


@pytest.mark.parametrize("name", ["MANIFEST_LINES", "MANIFEST_LABELS", "MANIFEST_DOMAINS", "MANIFEST_BYTES"])
def test_a_size_past_its_limit_is_refused(name, home, monkeypatch):
    assert name.endswith("BYTES") or f"{getattr(limits, name):,}" in (ROOT / "docs/limits.md").read_text()
    monkeypatch.setattr(limits, name, 2)
    with pytest.raises(UserError, match="the limit is 2"):
        index_of("Manifest", saved(home, rows_of(home), f"{name}.csv"))


def test_it_trains_as_the_same_folder_does_under_any_headings(home, tmp_path):
    manifest = saved(home, csv(rows_of(home, {}), header=["File name", "Animal", "Place"]))
    columns = {"path_column": "file name", "label_column": "Animal", "domain_column": "Place"}
    assert train(home, tmp_path / "folder", test_envs="photo") == 0
    assert train(manifest, tmp_path / "listed", dataset="Manifest", test_envs="photo", hparams=columns) == 0
    folder, listed = (pd.DataFrame(untimed(tmp_path / name)) for name in ("folder", "listed"))
    pd.testing.assert_frame_equal(*(frame.drop(columns=["hparams", "run"]) for frame in (folder, listed)))

    flags = {"model": tmp_path / "listed", "output": tmp_path / "out"}
    scores = []
    for images in (home, manifest):
        assert command("evaluate", images=images, **flags) == 0
        scores.append(json.loads((tmp_path / "out").read_text()))
    assert scores[0] == scores[1] and list(scores[0]["domains"]) == ["art", "photo", "sketch"]
    assert command("evaluate", **flags) == 0
    unlabelled = saved(home, "picture\nsketch/dog/1.png\nart/cat/0.png\n", "new.csv")
    assert command("predict", images=unlabelled, path_column="picture", **flags) == 0
    assert list(pd.read_csv(tmp_path / "out").picture) == ["sketch/dog/1.png", "art/cat/0.png"]
    sheets = {"output_dir": tmp_path / "sheets", "hparams": columns | {"image_size": 16}}
    assert command("inspect_data", dataset="Manifest", data_dir=manifest, **sheets) == 0
    assert any((tmp_path / "sheets").iterdir())


def test_predict_never_writes_over_its_manifest(home, said):
    manifest = saved(home, rows_of(home))
    assert command("predict", model=ROOT / "tests/fixtures/v1/model", images=manifest, output=manifest) == 2
    assert "would be lost" in said() and manifest.read_text() == csv(rows_of(home))


def test_a_split_column_decides_and_the_table_says_so(home, tmp_path):
    rows = rows_of(home).assign(split=["Train", "train", "training", "Val", "test"] * 9)
    assert launch(saved(home, rows), tmp_path, datasets="Manifest", test_envs="art") == 0
    (run,) = tmp_path.glob("*/results.jsonl")
    info = records(run.parent)[0]["run"]
    assert (info["inner_counts"], info["validation_counts"][1:]) == ([15, 9, 9], [3, 3])
    assert "the manifest's split" in main_tables(tmp_path)[0].notes_text


def test_an_edited_label_or_group_makes_other_runs_and_another_spelling_does_not(home, tmp_path, said):
    rows = rows_of(home).assign(group=lambda rows: rows.domain + rows.path.str[-5])

    def jobs(content, **flags):
        said()
        assert launch(saved(home, content), tmp_path, datasets="Manifest", test_envs=0, **flags) == 0
        return "About to launch 0 jobs" not in said()

    assert jobs(rows) and "split by group" in main_tables(tmp_path)[0].notes_text
    assert not jobs(csv(rows[::-1].assign(group="patient " + rows.group), sep=";"))
    assert jobs(changed(rows, 20, label="NA"), command_launcher="dummy")
    assert jobs(changed(rows, 20, group="photo0"), command_launcher="dummy")


@pytest.mark.parametrize("seed", range(12))
def test_no_group_is_on_both_sides_of_a_split(seed, tmp_path):
    random = np.random.default_rng(seed)
    source = write_picture(tmp_path / "source.png")
    rows = [
        {"label": random.choice(["a", "b"]), "domain": domain, "group": f"{domain}{group}", "split": "train"}
        for domain in "xy"
        for group in range(random.integers(3, 12))
        for _ in range(random.geometric(0.2) + 2)
    ]
    rows = pd.DataFrame(rows).sample(frac=1, random_state=seed).assign(path=[f"{n}.png" for n in range(len(rows))])
    for path in rows.path:
        (tmp_path / path).hardlink_to(source)
    protocol = ["domainbed", "official"][seed % 2]
    hparams = hparams_registry.resolve("ERM", "Manifest", 0, 0, {"backbone": "convnet", "split": protocol})
    dataset = datasets.Manifest(str(saved(tmp_path, rows)), [0], hparams)
    for trial in range(20):
        for env, domain in enumerate(dataset.index.domains):
            split = split_domain(dataset, env, env == 0, protocol, trial, random.uniform(0.15, 0.5), 0.3)
            # Under the official protocol a target is tested on all of its images, and selects nothing.
            sides = [split.inner, split.unlabeled] + [split.out] * (env > 0 or protocol == "domainbed")
            assert sorted(np.concatenate(sides)) == list(range(len(domain))) and len(split.inner) and len(split.out)
            group_of = rows.set_index("path").group[list(domain.paths)].to_numpy()
            assert sum(len(set(group_of[side])) for side in sides) == len(set(group_of))
