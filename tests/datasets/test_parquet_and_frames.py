"""Parquet files with the images inside, and DataFrames."""

import io
import json
import shutil
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import domainbed_ext
from domainbed_ext.datasets.listing import list_images
from domainbed_ext.datasets.sheets import frames, parquet_tables
from domainbed_ext.errors import UserError
from domainbed_ext.utils import cache_dir
from tests.datasets.test_label_sheets import advice_in, write_workbook
from tests.datasets.test_manifest import rows_of, saved
from tests.datasets.test_sheet_headings import CLASSES, SPLITS, fingerprint, read, refusal
from tests.support.helpers import TINY, interrupted_after, run_folders, sweep_flags, untimed


@pytest.fixture(scope="module")
def home(data, tmp_path_factory):
    return shutil.copytree(data, tmp_path_factory.mktemp("parquet") / "images")


@pytest.fixture
def rows(home):
    return rows_of(home, {})


def with_images(rows, home):
    """Returns the rows in another order, each with its image and that image's bare name."""
    images = [{"bytes": (home / path).read_bytes(), "path": path.rpartition("/")[2]} for path in rows.path]
    return rows.assign(image=images).drop(columns="path").sample(frac=1, random_state=0)


def write_as_the_hub(path, rows):
    """Writes Parquet whose labels are numbers, with the classes' names in the metadata."""
    names = CLASSES[::-1]
    numbers = [names.index(label) if label else -1 for label in rows.label]
    table = pyarrow.Table.from_pandas(rows.assign(label=numbers), preserve_index=False)
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path)
    return path


def scores(run):
    return [{key: value for key, value in record.items() if key not in ("hparams", "run")} for record in untimed(run)]


def train(data, output_dir, **options):
    settings = {"dataset": "Manifest", "hparams": TINY, "steps": 4, "checkpoint_freq": 2}
    return domainbed_ext.train(data_dir=data, output_dir=output_dir, **settings | options)


def test_every_form_gives_the_run_of_the_csv_file(rows, home, tmp_path, monkeypatch):
    rows = rows.assign(patient_id=[100 + number // 2 for number in range(45)])
    write_workbook(home / "labels.xlsx", rows)
    rows.to_parquet(home / "labels.parquet")
    inside = write_as_the_hub(tmp_path / "hub.parquet", with_images(rows, home))
    expected = fingerprint(saved(home, rows))
    monkeypatch.chdir(home)
    saved_frames = [frames.save(frame, tmp_path) for frame in (rows, rows.set_index("path"), with_images(rows, home))]
    monkeypatch.chdir(tmp_path)
    for sheet in (home / "labels.xlsx", home / "labels.parquet", inside, *saved_frames):
        assert fingerprint(sheet) == expected
    assert scores(train(inside, tmp_path / "inside").folder) == scores(train(home / "labels.csv", "csv").folder)

    answers = domainbed_ext.predict(tmp_path / "inside", inside)
    assert list(answers.image) == [image["path"] for image in with_images(rows, home).image]
    from_files = domainbed_ext.predict(tmp_path / "inside", home / "labels.csv").sample(frac=1, random_state=0)
    assert list(answers.probability) == pytest.approx(list(from_files.probability), abs=1e-5)
    labelled = list_images(with_images(rows, home), class_names=CLASSES).index
    assert [len(domain) for domain in labelled.domains] == [15, 15, 15]


def test_a_run_from_a_frame_resumes_and_is_evaluated_from_another_folder(rows, home, tmp_path, monkeypatch):
    expected = scores(train(saved(home, rows), tmp_path / "csv").folder)
    monkeypatch.chdir(home)
    with interrupted_after(3), pytest.raises(OSError, match="space"):
        train(rows, tmp_path / "run")
    assert scores(train(rows.copy(), tmp_path / "run").folder) == expected
    assert "Resuming" in (tmp_path / "run/out.txt").read_text()
    with pytest.raises(UserError, match="data has changed"):
        train(rows[1:], tmp_path / "run")
    with pytest.raises(UserError, match=r"gone.png \(row 7\)"):
        train(rows.replace(rows.path[7], "gone.png")[5:], tmp_path / "other")

    flags = sweep_flags(rows, tmp_path / "sweep", datasets="Manifest", test_envs=0)
    domainbed_ext.sweep(**flags)
    domainbed_ext.sweep(**flags)
    (job,) = run_folders(tmp_path / "sweep")
    assert domainbed_ext.inspect_data("Manifest", rows, hparams=TINY, output_dir=tmp_path / "sheets").is_trainable
    monkeypatch.chdir(tmp_path)
    cache_dir.clear_cache()
    assert domainbed_ext.evaluate(job) and domainbed_ext.evaluate(tmp_path / "run")


def test_shards_keep_the_split_and_the_sites_that_their_names_give(rows, home, tmp_path):
    rows = rows.assign(split=SPLITS)
    for (site, split), shard in with_images(rows, home).groupby(["domain", "split"]):
        name = f"data/site={site}/{split.replace('val', 'validation')}-00000-of-00001.parquet"
        write_as_the_hub(tmp_path / name, shard.drop(columns=["domain", "split"]))
    (tmp_path / "README.md").write_text("About the data")
    assert fingerprint(tmp_path) == fingerprint(saved(home, rows))
    assert len(list_images(tmp_path).paths) == len(list_images(tmp_path, class_names=CLASSES).paths) == 45


@pytest.mark.parametrize("form", ["no names", "plain bytes", "only names", "some bytes", "names that lead outside"])
def test_the_forms_of_an_image_column(form, rows, home):
    def image(row, path):
        content = (home / path).read_bytes()
        return {
            "no names": {"bytes": content, "path": None},
            "plain bytes": content,
            "only names": {"bytes": None, "path": path},
            "some bytes": {"bytes": content if row % 2 else None, "path": path},
            "names that lead outside": {"bytes": content, "path": f"../../../{path}"},
        }[form]

    inside = rows.assign(image=[image(row, path) for row, path in enumerate(rows.path)], md5=b"\xff")
    sheet = write_as_the_hub(home / "forms.parquet", inside.drop(columns="path"))
    assert fingerprint(sheet) == fingerprint(saved(home, rows))


def test_the_unpacked_images_follow_the_file_and_outlast_damage_to_the_cache(rows, home, tmp_path):
    sheet = write_as_the_hub(tmp_path / "hub.parquet", with_images(rows, home))
    expected, domain = fingerprint(sheet), read(sheet).domains[0]
    assert read(sheet).domains[0].stamp == domain.stamp
    for damage in (cache_dir.clear_cache, domain.file(3).unlink, lambda: domain.file(3).write_bytes(b"")):
        damage()
        assert fingerprint(sheet) == expected
    write_as_the_hub(sheet, with_images(rows[1:], home))
    assert fingerprint(sheet) == fingerprint(saved(home, rows[1:]))


def test_unlabelled_rows_and_a_cut_off_shard_are_named(rows, home, tmp_path):
    sheet = write_as_the_hub(tmp_path / "a.parquet", with_images(rows.assign(label=["", *rows.label[1:]]), home))
    assert fingerprint(sheet, **advice_in(refusal(sheet))) == fingerprint(saved(home, rows[1:]))
    (tmp_path / "b.parquet").write_bytes(sheet.read_bytes()[:-100])
    assert "b.parquet" in refusal(tmp_path)


def test_one_row_group_is_never_held_whole(tmp_path):
    size = 2000 * 4096
    images = pyarrow.table({"image": [number.to_bytes(4) * 1024 for number in range(2000)]})
    settings = {"compression": "none", "use_dictionary": False, "write_batch_size": 64}
    pyarrow.parquet.write_table(images, tmp_path / "a.parquet", **settings)
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    peak = max(pyarrow.total_allocated_bytes() for _ in parquet_tables.read_images(tmp_path / "a.parquet", "image"))
    in_python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - before + in_python < size / 2


@pytest.mark.parametrize("holds_images", [False, True])
def test_only_the_columns_that_runs_use_are_saved_with_them(holds_images, rows, home, tmp_path, monkeypatch):
    monkeypatch.chdir(home)
    private = {"surname": "Quill", "location": "Elmway", "second_opinion": list(rows.label[::-1])}
    rows = rows.assign(**private, patient_id=[100 + number // 2 for number in range(45)])
    frame = (with_images(rows, home) if holds_images else rows).set_axis([f"Ada{n}" for n in range(45)])
    with pytest.raises(UserError, match="location"):
        fingerprint(frames.save(frame.drop(columns="domain"), tmp_path / "refused"))
    assert not (tmp_path / "refused").exists()

    sheet = frames.save(frame, tmp_path)
    first = fingerprint(sheet)
    assert not any(word.encode() in sheet.read_bytes() for word in ("Quill", "Elmway", "Ada1", *private))
    second = fingerprint(sheet, label_column="second_opinion")
    cache_dir.clear_cache()
    assert first != second and [fingerprint(sheet), fingerprint(sheet, label_column="second_opinion")] == [
        first,
        second,
    ]
    assert b"Quill" not in sheet.read_bytes()


def test_an_image_inside_parquet_is_shown_by_its_stored_name(rows, home, tmp_path):
    inside = with_images(rows, home)
    sheet = write_as_the_hub(tmp_path / "hub.parquet", inside)
    shown = list(map(parquet_tables.shown_path, list_images(sheet).paths))
    assert shown == [f"{sheet}/{image['path']} (row {row})" for row, image in enumerate(inside.image)]


def test_bad_images_inside_parquet_are_named_by_their_stored_names(rows, home, tmp_path):
    def write(name, replaced):
        contents = {row: (home / path).read_bytes() for row, path in enumerate(rows.path)} | replaced
        images = [{"bytes": content, "path": f"pic{row}.png"} for row, content in contents.items()]
        return write_as_the_hub(tmp_path / name, rows.drop(columns="path").assign(image=images))

    pages, page = io.BytesIO(), Image.open(home / rows.path[4]).convert("L")
    page.save(pages, "TIFF", save_all=True, append_images=[page.rotate(90)])
    bad = write("bad.parquet", {4: b"text", 44: (home / rows.path[0]).read_bytes()})
    model = train(saved(home, rows), tmp_path / "model", steps=1).folder
    for sheet in (bad, write("paged.parquet", {4: pages.getvalue()})):
        with pytest.raises(UserError, match=r"parquet/pic4\.png"):
            train(sheet, tmp_path / "run")
        with pytest.raises(UserError, match=r"[/ ]pic4\.png"):
            domainbed_ext.predict(model, sheet)
    report = domainbed_ext.inspect_data("Manifest", bad, hparams=TINY, output_dir=tmp_path / "sheets")
    assert f"{bad}/pic44.png" in report.problem_files["two_labels"][0]
    assert f"{bad}/pic44.png" in next((tmp_path / "sheets").glob("*.csv")).read_text()
