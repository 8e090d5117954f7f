"""The pages, the list of errors, and the figures that need a model."""

import json
import re
import shutil

import numpy as np
import pytest

from domainbed_ext.api.site import evaluate
from domainbed_ext.inference.relative_paths import relative_path, report_root
from domainbed_ext.inference.reports import curves, model_figures
from domainbed_ext.reporting.render.figures import new_figure
from tests.inference.helpers import MARKUP_NAME
from tests.support.helpers import command


@pytest.fixture
def mislabelled(deployed, tmp_path):
    folder = shutil.copytree(deployed.parent / "moved/art", tmp_path / "art")
    (folder / "fox/7.png").rename(folder / MARKUP_NAME / "<script>.png")
    return folder


def test_the_most_confident_error_heads_the_list_of_errors(deployed, mislabelled, said):
    assert command("evaluate", model=deployed, images=mislabelled) == 0 and "<script>.png" in said()
    scores = evaluate(deployed, images=mislabelled)["art"]
    first = scores["errors"][0]
    assert (first["path"], first["label"], first["class"]) == (
        str(mislabelled / MARKUP_NAME / "<script>.png"),
        MARKUP_NAME,
        "fox",
    )
    assert len(scores["errors"]) == round(120 * (1 - scores["accuracy"]))


def test_the_evaluation_page_has_each_classes_recall_and_precision_and_the_abstention(deployed, mislabelled, tmp_path):
    scores = evaluate(deployed, mislabelled, output=tmp_path / "page.html")["art"]
    assert scores["class_accuracy"] == {MARKUP_NAME: 40 / 41, "dog": 1, "fox": 1}
    assert scores["class_precision"] == {MARKUP_NAME: 1, "dog": 1, "fox": 39 / 40}
    rows = [re.findall(r"<td>(.*?)</td>", line) for line in (tmp_path / "page.html").read_text().splitlines()]
    assert ["fox", "39", "100.0", "97.5"] in rows
    shares = [f"{100 * share:.1f}" for share in (0.8, scores["unfamiliar_share"], scores["coverage"][1]["reached"])]
    assert ["art", *shares] in [row[:4] for row in rows]


def test_the_evaluation_page_opens_with_the_accuracy_that_counts_unknown_classes(deployed, tmp_path):
    folder = shutil.copytree(deployed.parent / "moved/art", tmp_path / "art")
    (folder / "fox").rename(folder / "owl")
    evaluate(deployed, folder, output=tmp_path / "page.html")
    assert re.findall(r"\d+%", re.search("<b>(.*?)</b>", (tmp_path / "page.html").read_text())[1]) == ["67%", "100%"]


def test_the_coverage_curve_keeps_tied_images_together():
    _, ((axes,),) = new_figure(1, 1)
    curves.draw_coverage(axes, np.array([1, 1, 1, 0.2]), np.array([True, False, False, True]), "site")
    assert axes.lines[0].get_xydata().tolist() == [[25, 100], [100, 50]]


@pytest.mark.parametrize("script", ["evaluate", "inspect_site"])
def test_a_page_is_self_contained_and_names_stay_text(script, deployed, mislabelled, tmp_path):
    page = tmp_path / "report.HTML"
    assert command(script, model=deployed, images=mislabelled, output=page, thumbnails=True) == 0
    text = page.read_text()
    assert "<script" not in text and MARKUP_NAME not in text and "&lt;b&gt;&amp;" in text and "Trained on" in text
    assert set(re.findall(r'(?:src|href)="([^,"]*)', text)) == {"data:image/png;base64", "data:image/jpeg;base64"}
    assert script == "inspect_site" or "99.2 (95.4 to 100.0)" in text  # the exact interval for 119 of 120


@pytest.mark.parametrize("script", ["evaluate", "inspect_site"])
def test_a_report_gives_away_no_image_and_no_folder_above_the_one_given(script, deployed, mislabelled, tmp_path):
    for name, flags in (("page.html", {}), ("page.html", {"no_thumbnails": True}), ("report.json", {})):
        assert command(script, model=deployed, images=mislabelled, output=tmp_path / name, **flags) == 0
        text = (tmp_path / name).read_text()
        assert "image/jpeg" not in text and tmp_path.name not in text and deployed.parent.name not in text
    report = json.loads(text)
    rows = report.get("least_familiar") or report["domains"]["art"]["errors"]
    assert rows and all((mislabelled / row["path"]).is_file() for row in rows)


@pytest.mark.parametrize(
    ("places", "files", "expected"),
    [
        (["/lab/labels.csv"], ["/lab/scans/a/1.png", "/lab/scans/b/1.png"], ["scans/a/1.png", "scans/b/1.png"]),
        (["/lab/labels.csv"], ["/home/ann/a/1.png", "/home/ann/b/1.png"], ["a/1.png", "b/1.png"]),
        (["/home/ann/1.png", "/mnt/1.png"], ["/home/ann/1.png", "/mnt/1.png"], ["~/1.png", "mnt/1.png"]),
    ],
)
def test_paths_start_from_the_sheet_or_else_from_the_folder_that_holds_them(places, files, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    assert [relative_path(file, report_root(places, files)) for file in files] == expected


@pytest.mark.parametrize("figure", ["tsne", "uncertainty"])
def test_figures_from_weights(figure, runs, tmp_path):
    assert command("plot", figure, runs=[runs / "ERM", runs / "VAUE"], output=tmp_path / "figure") == 0
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF") and (
        tmp_path / "figure.png"
    ).stat().st_size > 10_000


def test_a_figures_title_has_two_lines_and_no_literal_line_break(runs):
    title = model_figures.uncertainty([runs / "ERM"], None).axes[0].get_title()
    assert len(title.splitlines()) == 2 and "\\n" not in title
