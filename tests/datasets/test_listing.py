"""The images that a model is given to score."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from domainbed_ext.datasets.images import decoding
from domainbed_ext.datasets.listing import ImageOptions, list_images
from domainbed_ext.errors import UserError
from tests.datasets.test_manifest import changed, content_of, rows_of, saved
from tests.support.helpers import ROOT, index_of

CLASSES = ["cat", "dog", "fox"]


@pytest.fixture(scope="module")
def home(data, tmp_path_factory):
    return shutil.copytree(data, tmp_path_factory.mktemp("listing") / "images")


def answered(images, positions=None):
    """Answers each image with the name of its folder."""
    positions = range(len(images.paths)) if positions is None else positions
    classes = [Path(images.paths[position]).parent.name for position in positions]
    return images.with_answers(positions, {"class": classes, "probability": np.full(len(classes), 0.5)})


def test_labelled_images_get_the_index_that_training_makes(home, monkeypatch):
    rows = rows_of(home, {}).assign(group=lambda rows: "p" + rows.path.str[-5])
    sheet = saved(home, rows)
    trained = index_of("Manifest", sheet)
    monkeypatch.chdir(home)
    assert content_of(list_images(home, class_names=CLASSES).index) == content_of(index_of("ImageFolder", home))
    for place in (str(sheet), rows):
        assert content_of(list_images(place, class_names=CLASSES).index) == content_of(trained)
        domain = list_images(place, class_names=CLASSES).index.domains[1]
        assert [domain.group_names[group] for group in domain.groups] == [f"p{path[-5]}" for path in domain.paths]
        assert domain.shared_groups.tolist() == trained.domains[1].shared_groups.tolist()
    one_site = list_images(home / "photo", class_names=CLASSES).index
    assert [domain.name for domain in one_site.domains] == ["photo"] and one_site.classes == CLASSES


@pytest.mark.parametrize(
    ("cells", "at_fault"),
    [
        ({"path": "art/cat/0.png"}, "two labels: art/cat/0.png"),
        ({"path": "gone.png"}, r"gone.png \(line 9\)"),
        ({"group": ""}, "empty group .* line 9"),
    ],
)
def test_a_sheet_that_training_refuses_is_refused(cells, at_fault, home):
    sheet = saved(home, changed(rows_of(home, {}).assign(group="p"), 9, **cells))
    with pytest.raises(UserError, match=at_fault):
        index_of("Manifest", sheet)
    with pytest.raises(UserError, match=at_fault):
        list_images(sheet, class_names=CLASSES)


def test_a_models_classes_settle_the_spelling_that_training_refuses(home):
    sheet = saved(home, changed(rows_of(home, {}), 9, label="Cat"))
    with pytest.raises(UserError, match=r"'Cat' \(line 9\)"):
        index_of("Manifest", sheet)
    assert list_images(sheet, class_names=CLASSES).index.classes == CLASSES


def test_the_headings_of_training_are_defaults_and_a_named_heading_must_be_there(home, caplog):
    sheet = saved(home, rows_of(home, {}).rename(columns={"label": "animal", "domain": "place"}))
    trained = {"label_column": "animal", "domain_column": "camera", "encoding": "utf-16"}
    assert len(list_images(sheet, class_names=CLASSES, trained=trained).index.domains) == 1
    assert "--domain_column place" in caplog.text
    by_site = list_images(sheet, ImageOptions(domain_column="place"), class_names=CLASSES, trained=trained)
    assert len(by_site.index.domains) == 3
    with pytest.raises(UserError, match="'patient'"):
        list_images(sheet, ImageOptions(group_column="patient"), class_names=CLASSES, trained=trained)


def test_a_sheets_rows_come_back_in_their_order_even_without_an_answer(home):
    text = "Class,path,n,n\n007,photo/dog/1.png,1,2\nNA,gone.png,3,4\n,art/cat/0.png,5,6\nx,photo/dog/1.png,7,8\n"
    sheet = saved(home, text)
    with pytest.raises(UserError, match="--skip_bad_files"):
        list_images(sheet)
    images = list_images(sheet, ImageOptions(skip_bad_files=True))
    assert images.paths == [str(home / "photo/dog/1.png"), str(home / "art/cat/0.png")]
    assert answered(images).to_csv(index=False, lineterminator="\n").splitlines() == [
        "Class,path,n,n,predicted_class,probability",
        "007,photo/dog/1.png,1,2,dog,0.5",
        "NA,gone.png,3,4,,",
        ",art/cat/0.png,5,6,cat,0.5",
        "x,photo/dog/1.png,7,8,dog,0.5",
    ]


def test_a_data_frame_keeps_its_index_and_types_and_is_not_changed(home):
    frame = pd.DataFrame({"file": [home / "art/fox/1.png", home / "art/cat/0.png"], "age": [7, 9]}, index=["b", "a"])
    before = frame.copy()
    rows = answered(list_images(frame))
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(rows[["file", "age"]], before)
    assert rows["class"].to_dict() == {"b": "fox", "a": "cat"}
    with pytest.raises(UserError, match=r"gone.png \(row a\)"):
        list_images(frame.assign(file=[home / "art/fox/1.png", "gone.png"]))


def test_files_folders_and_sheets_make_one_table(home):
    sheet = saved(home, "note,path\nhello,art/cat/0.png\n")
    images = list_images([home / "photo/fox/0.png", sheet, home / "sketch/dog"])
    assert len(images.paths) == 7 and images.index.classes == [] and str(sheet) in images.index.files()
    rows = answered(images, [0, 2])
    assert list(rows.columns) == ["path", "note", "class", "probability"]
    assert list(rows.path) == [str(home / "photo/fox/0.png"), "art/cat/0.png", str(home / "sketch/dog/0.png")]
    assert list(rows["class"].fillna("")) == ["fox", "", "dog"]


def test_what_is_no_place_of_images_is_refused(home, tmp_path):
    (tmp_path / "scan.dcm").touch()
    for place, at_fault in [(tmp_path, "scan.dcm"), (tmp_path / "gone", "gone"), (3, "int"), ([], "No images")]:
        with pytest.raises(UserError, match=at_fault):
            list_images(place)
    with pytest.raises(UserError, match="several"):
        list_images([home / "art", home / "photo"], class_names=CLASSES)


def test_a_folder_is_listed_without_pandas_or_torch(home):
    code = (
        "import sys; from domainbed_ext.datasets.listing import list_images; "
        "print(len(list_images(sys.argv[1]).paths), {'pandas', 'torch'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, home / "art"], cwd=ROOT, text=True)
    assert output.split() == ["15", "set()"]


def test_a_pil_image_is_decoded_as_its_file_is(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 4), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    (from_file,) = decoding.decode_all(tmp_path, ["a.png"], 16)
    with Image.open(tmp_path / "a.png") as image:
        from_image = decoding.decode_image(image, 16)
        assert image.size == (30, 20)
    assert from_image.original_size == (20, 30) and np.array_equal(from_image.pixels, from_file.pixels)
