"""Label sheets as data sets and labelling tools write them. Where one is refused, the message's advice must work."""

import itertools
import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.datasets.custom import label_kinds
from domainbed_ext.datasets.domain_split import shuffled_split, split_domain
from domainbed_ext.datasets.sheets import frames
from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import migrate
from domainbed_ext.training.start import run_dataset
from domainbed_ext.training.start.config import RunConfig
from tests.datasets.test_manifest import content_of, csv, rows_of, saved
from tests.support.helpers import TINY, command, index_of, launch, make_folder, write_picture


@pytest.fixture(scope="module")
def home(data, tmp_path_factory):
    return shutil.copytree(data, tmp_path_factory.mktemp("published") / "images")


def advice_in(error):
    """Returns the hyperparameters that a message ends with."""
    return json.loads(shlex.split(re.findall(r"--hparams ('.*')", str(error))[-1])[0])


def advised(path):
    """Returns the index once the message's advice is followed, and the settings that it gave."""
    given = {}
    try:
        index_of("Manifest", path)
    except UserError as error:
        given = advice_in(error)
    try:
        datasets.list_domains("Manifest", str(path), given).resolve_targets([0])
    except UserError as error:
        given |= advice_in(error)
    return index_of("Manifest", path, **given), given


def one_hot(rows, kind=int):
    return pd.concat([rows.drop(columns="label"), pd.get_dummies(rows.label).astype(kind)], axis=1)


def coco(rows):
    return {
        "images": [{"id": n, "file_name": row.path, "location": row.domain} for n, row in rows.iterrows()],
        "annotations": [{"image_id": n, "category_id": ord(row.label[0])} for n, row in rows.iterrows()] * 2,
        "categories": [{"id": ord(name[0]), "name": name} for name in rows.label.unique()],
    }


def tasks(rows):
    return [
        {
            "data": {"image": f"/data/upload/7/{row.path}", "domain": row.domain},
            "annotations": [{"result": [{"from_name": "choice", "value": {"choices": [row.label]}}]}],
        }
        for row in rows.itertuples()
    ]


def lines(rows, form):
    return "".join(form.format(**row) + "\n" for row in rows.to_dict("records"))


# By file name: the content, and the settings that it takes.
FORMS = {
    "ids.csv": (lambda r: r.assign(path=r.path.str.removesuffix(".png")).rename(columns={"path": "image_id"}), []),
    "isic.csv": (lambda r: one_hot(r, float).rename(columns={"path": "image"}), []),
    "_classes.csv": (lambda r: csv(one_hot(r.drop(columns="domain"))).replace(",", ", "), ["domain_column"]),
    "kaggle.csv": (lambda r: one_hot(r).assign(age=50), ["label_column"]),
    "wilds.csv": (lambda r: r.rename(columns={"label": "y", "domain": "hospital"}), ["label_column"]),
    "metadata.jsonl": (lambda r: r.rename(columns={"path": "file_name"}).to_json(orient="records", lines=True), []),
    "old_mac.jsonl": (lambda r: r.to_json(orient="records", lines=True).replace("\n", "\r"), []),
    "records.json": (lambda r: r.to_json(orient="records", indent=1), []),
    "coco.json": (lambda r: json.dumps(coco(r)), ["domain_column"]),
    "label_studio.json": (lambda r: json.dumps(tasks(r)), ["image_root"]),
    "spaces.txt": (lambda r: lines(r, "{path} {label}"), ["domain_column"]),
    "commas.txt": (lambda r: lines(r, "{path},{label}"), ["domain_column"]),
    "bare.txt": (lambda r: lines(r, "{path}"), ["domain_column", "label_column"]),
    "bucket.csv": (lambda r: r.assign(path="s3://bucket/2024/" + r.path), ["image_root"]),
    "drive.csv": (lambda r: r.assign(path="D:\\data\\" + r.path.str.replace("/", "\\")), ["image_root"]),
    "unicode.txt": (lambda r: csv(r, sep="\t", lineterminator="\r\n").encode("utf-16"), ["encoding"]),
    "unfinished.csv": (lambda r: csv(r) + "art/new.png,,art\n", ["skip_unlabeled"]),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_published_form_gives_the_clean_ones_index(name, home):
    rows, (form, needed) = rows_of(home, {}), FORMS[name]
    index, given = advised(saved(home, form(rows), name))
    assert content_of(index) == content_of(index_of("Manifest", saved(home, rows, "clean.csv")))
    assert sorted(given) == needed


def write_workbook(path, rows):
    """Writes the rows as a person would: after a worksheet of remarks, under a title, and with an empty row."""
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"Labelled in May": ["by the north site"]}).to_excel(workbook, sheet_name="About", index=False)
        pd.DataFrame({"All images": []}).to_excel(workbook, sheet_name="Labels", index=False)
        rows[:20].to_excel(workbook, sheet_name="Labels", index=False, startrow=2, startcol=1)
        rows[20:].to_excel(workbook, sheet_name="Labels", index=False, header=False, startrow=24, startcol=1)


WRITERS = {
    "labels.xlsx": write_workbook,
    "labels.parquet": lambda path, rows: rows.to_parquet(path),
    "indexed.parquet": lambda path, rows: rows.astype({"domain": "category"}).set_index("path").to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("classes", [["007", "NA", "1.10"], [0, 1, 10], [0.5, 1.5, 2.5], [True, False, False]])
def test_a_workbook_and_parquet_give_the_index_of_the_csv_file(name, classes, home):
    rows = rows_of(home, dict(zip(["cat", "dog", "fox"], classes, strict=True)))
    WRITERS[name](home / name, rows)
    index = index_of("Manifest", home / name)
    assert index.classes == sorted(set(map(str, classes)))
    assert content_of(index) == content_of(index_of("Manifest", saved(home, rows)))


@pytest.mark.parametrize(("name", "row"), [("labels.xlsx", 34), ("labels.parquet", 29)])
def test_a_missing_number_is_named_by_its_row_and_leaves_the_others_whole(name, row, home):
    rows = rows_of(home, {"cat": 1, "dog": 2, "fox": 3})
    WRITERS[name](home / name, rows.assign(label=rows.label.drop(29)))
    with pytest.raises(UserError, match=f"empty label .* row {row}\\."):
        index_of("Manifest", home / name)
    assert index_of("Manifest", home / name, skip_unlabeled=True).classes == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("column", "texts"),
    [
        (pd.array([1, None], "Int64"), ["1", ""]),
        (pd.Categorical(["a", None]), ["a", ""]),
        (pd.to_datetime(["2024-05-01", None]), ["2024-05-01 00:00:00", ""]),
        ([["cat"], ["cat", "dog"]], ["cat", "cat;dog"]),
        ([{"bytes": None, "path": "a.png"}, None], ["a.png", ""]),
    ],
)
def test_typed_cells_become_text_and_missing_ones_are_empty(column, texts):
    assert frames.as_table(pd.DataFrame({"a": column})).column(0) == texts


def test_a_workbook_with_two_lists_is_refused(home, tmp_path):
    with pd.ExcelWriter(tmp_path / "two.xlsx") as workbook:
        for title in ("May", "June"):
            rows_of(home).to_excel(workbook, sheet_name=title)
    with pytest.raises(UserError, match="May, June"):
        index_of("Manifest", tmp_path / "two.xlsx")


def test_a_code_page_a_template_and_a_root_elsewhere_are_settings(home, tmp_path):
    rows = rows_of(home, {"cat": "café"})
    rows = rows.assign(kind=rows.path.str.split("/").str[1], n=rows.path.str[-5]).drop(columns="path")
    given = {"encoding": "cp1252", "path_column": "{domain}/{kind}/{n}.png", "image_root": str(home)}
    index = index_of("Manifest", saved(tmp_path, csv(rows).encode("cp1252")), **given)
    assert index.classes == ["café", "dog", "fox"] and index.domains[1].file(6) == home / "photo/dog/1.png"


def test_a_missing_file_is_never_replaced_by_a_namesake(tmp_path):
    for name in ("a/1.png", "b/2.png", "3.png", "b/4.png", "b/4.jpg"):
        write_picture(tmp_path / name)
    text = "path,label,domain\ns3://x/a/1.png,p,a\ns3://x/b/2.png,q,b\n"
    with pytest.raises(UserError, match=r": b/3.png"):
        index_of("Manifest", saved(tmp_path, text + "s3://x/b/3.png,q,b"), image_root=".")
    with pytest.raises(UserError, match=r"4.jpg, 4.png"):
        index_of("Manifest", saved(tmp_path, text + "s3://x/b/4,q,b"), image_root=".")


def test_a_split_columns_own_values_are_mapped_as_the_message_shows(home, tmp_path):
    manifest = saved(home, rows_of(home).assign(split=["0", "0", "0", "id_val", "2"] * 9))
    with pytest.raises(UserError, match=r'"split_values": {"0": "train", "2": "test", "id_val": "val"}'):
        index_of("Manifest", manifest, split="official")
    hparams = TINY | {"split_values": {"0": "train", "2": "test", "id_val": "val"}}
    assert index_of("Manifest", manifest, split="official", **hparams).domains[0].parts.tolist() == [1, 1, 1, 2, 3] * 3
    assert launch(manifest, tmp_path, datasets="Manifest", test_envs=0, hparams=hparams) == 0
    assert command("collect_results", input_dir=tmp_path, csv=True) == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a note\n" * 101 + "path,label,domain\n", "101.* 100"),
        ("a.csv", "path,cat,dog,domain\n" + "a.png,1,0,x\n" * 200 + "b.png,2,0,y", "line 202 has '2'"),
        ("a.csv", "path,cat,dog,domain\na.png,1,0,x\nb.png,1,1,y", "'cat;dog'"),
        ("a.jsonl", '{"path": "a.png"}\n{"path": ', "line 2 .* JSON"),
        ("a.json", '{"a.png": "cat"}', "a.json .* COCO"),
        ("a.parquet", "PAR1", "a.parquet cannot be read as Parquet"),
        ("a.xlsx", "PK", "a.xlsx cannot be read as a workbook"),
        ("a.csv", "", "a.csv is empty"),
        ("a.csv", 'path,label,note\na.png,x,"two\nlines"\nb.png,,\n', "empty label .* line 4"),
        ("a.csv", 'path,label,note\na.png,x,"open\nb.png,y,"closed"\nc.png,y,\n', "line 2: a double quote"),
        ("a.csv", "path,label\na.png,x\nb.png" + ",y" * 30, "line 3 has 31 cells"),
        ("a.xls", "", "a.xls .*xlsx"),
        ("a.xml", "<annotations/>", "a.xml is XML"),
    ],
)
def test_what_is_not_read_is_named(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        index_of("Manifest", saved(tmp_path, content, name))


def test_prices_are_refused_unless_one_insists(home):
    manifest = saved(home, rows_of(home).assign(label=[f"{n * 1.5:.2f}" for n in range(45)]))
    with pytest.raises(UserError, match="labels_are_classes"):
        index_of("Manifest", manifest)
    assert len(advised(manifest)[0].classes) == 45


PAIRS = [" ".join(pair) for pair in itertools.combinations(["haze", "road", "water", "farm", "mine"], 2)]


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        ([f"${1000 + 37 * n:,}" for n in range(50)] * 9, "measurements"),
        ([str(250 * n) for n in range(50)] * 9, "measurements"),
        ([f"img_{n}" for n in range(50)], "ids"),
        (["a;b", "b;c"], "several"),
        (["cat", "dog", "cat, dog"], "several"),
        (["['cat']", "['dog']", "['cat', 'dog']"], "several"),
        (["cloudy", *PAIRS], "several"),
        ([str(n) for n in range(1000)] * 3, None),
        (["3+3", "3+4", "4+3", "4+4"], None),
        (["0.5", "1.0", "1.5"], None),
        (["baseball", "bat", "baseball bat", "dog", "hot dog", "hot tub", "tench, Tinca tinca"], None),
        ([f"{colour} {thing}" for colour in "abcd" for thing in "wxyz"] * 2, None),
    ],
)
def test_classes_are_told_from_other_columns(labels, kind):
    found = label_kinds.objection(labels)
    assert (found and found.split()[0]) == kind


def test_labels_that_look_alike_are_named(home):
    rows = rows_of(home, {"dog": "cat.", "fox": "\uff43at"})
    assert "'cat' and 'cat.', 'cat' and '\uff43at'" in index_of("Manifest", saved(home, rows)).notes[0]


def test_a_group_in_full_width_digits_is_the_same_group(home):
    rows = rows_of(home).assign(group=["12", "\uff11\uff12", "13"] * 15)
    assert index_of("Manifest", saved(home, rows)).domains[0].group_names == ["12", "13"]


def test_one_file_under_two_labels_is_named(data, tmp_path, said):
    root = shutil.copytree(data, tmp_path / "data")
    shutil.copy(root / "art/cat/0.png", root / "art/dog/copy.png")
    shutil.copy(root / "art/fox/0.png", root / "art/fox/harmless.png")
    command("inspect_data", dataset="ImageFolder", data_dir=root, output_dir=tmp_path / "out", hparams=TINY)
    assert f"labels:\n  {root}/art/cat/0.png (cat) = {root}/art/dog/copy.png (dog)\n" in (output := said())
    assert "1 file with the same content" in output


def source_splits(name, root, **given):
    hparams = hparams_registry.resolve("ERM", name, 0, 0, TINY | given)
    dataset = datasets.get_dataset_class(name)(str(root), [], hparams)
    return dataset.index, [split_domain(dataset, env, False, hparams["split"], 0, 0.2) for env in range(len(dataset))]


@pytest.mark.parametrize("others", [["valid", "test"], ["test"]])
def test_the_split_of_folders_trains_on_train_alone(others, tmp_path):
    make_folder(tmp_path, [f"{site}/{part}" for site in "ab" for part in ["train", *others]], ["cat", "dog"])
    index, splits = source_splits("ImageFolder", tmp_path, split="official")
    assert len(splits[0].out) == (10 if "valid" in others else 2)
    assert {index.domains[0].paths[at].split("/")[0] for at in splits[0].inner} == {"train"}


def test_a_seeded_split_is_said_of_the_one_site_without_val_rows(home, caplog):
    rows = rows_of(home).assign(split=["train"] * 15 + ["train", "train", "val"] * 10)
    splits = source_splits("Manifest", saved(home, rows), split="official")[1]
    assert [split.stand_in_holdout for split in splits] == [0.2, 0, 0]
    assert re.findall(r"The domain (\w+) has no images whose split is val", caplog.text) == ["art"]


@pytest.mark.parametrize("seed", range(3))
def test_a_class_in_two_groups_is_on_both_sides(seed):
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(40), random.integers(2, 9, 40))
    labels = np.where((groups < 9) & (random.random(len(groups)) < 0.8), 2 + groups // 2, groups % 2)
    spread = {label for label in labels if len(set(groups[labels == label])) > 1}
    for trial in range(30):
        out, inner = shuffled_split(np.arange(len(groups)), 0.2, trial, groups, labels)
        assert spread == set(labels[out]) and set(labels) == set(labels[inner])
        assert not set(groups[out]) & set(groups[inner]) and abs(len(out) / len(groups) - 0.2) < 0.05


def test_where_each_class_is_one_group_one_of_them_still_validates():
    groups = np.arange(15) // 3
    assert len(shuffled_split(np.arange(15), 0.2, 0, groups, groups)[0]) == 3


def test_a_class_in_one_group_is_named_and_stored_runs_keep_their_splits(home, caplog):
    rows = rows_of(home, {})
    rows = rows.assign(group=rows.path.where(rows.label != "fox", rows.domain))
    args = TrainArgs(str(saved(home, rows)), "Manifest", hparams=json.dumps(TINY))
    hparams = RunConfig.checked(args).hparams
    splits = run_dataset.load_dataset(args, hparams)[1]
    assert [split.not_validated for split in splits[1:]] == [("fox",)] * 2
    assert "photo has no validation image of fox" in caplog.text
    recorded = {name: value for name, value in hparams.items() if name != "stratify_groups"}
    stored = run_dataset.load_dataset(args, migrate.as_started(hparams, recorded))[1]
    of_release_0_2 = [[6, 7, 8], [1, 4, 5], [0, 1, 2]]
    assert [sorted(split.out) for split in stored] == of_release_0_2
    assert [sorted(split.out) for split in splits] != of_release_0_2
