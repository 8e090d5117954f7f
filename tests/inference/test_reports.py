"""The pages, the list of errors, and the figures that need a model."""

import re
import shutil

import pytest

from domainbed_ext.api.models import evaluate
from domainbed_ext.inference.reports import model_figures
from tests.inference.helpers import MARKUP_NAME
from tests.support.helpers import command


@pytest.fixture
def mislabelled(deployed, tmp_path):
    folder = shutil.copytree(deployed.parent / "moved/art", tmp_path / "art")
    (folder / "fox/7.png").rename(folder / MARKUP_NAME / "<script>.png")
    return folder


def test_a_wrong_label_heads_the_list_of_errors(deployed, mislabelled, said):
    assert command("evaluate", model=deployed, images=mislabelled) == 0 and "<script>.png" in said()
    scores = evaluate(deployed, images=mislabelled)["art"]
    first = scores["errors"][0]
    assert (first["path"], first["label"], first["class"]) == (
        str(mislabelled / MARKUP_NAME / "<script>.png"),
        MARKUP_NAME,
        "fox",
    )
    assert len(scores["errors"]) == round(120 * (1 - scores["accuracy"]))


@pytest.mark.parametrize("script", ["evaluate", "inspect_site"])
def test_a_page_is_self_contained_and_names_stay_text(script, deployed, mislabelled, tmp_path):
    page = tmp_path / "report.HTML"
    assert command(script, model=deployed, images=mislabelled, output=page) == 0
    text = page.read_text()
    assert "<script" not in text and MARKUP_NAME not in text and "&lt;b&gt;&amp;" in text and "Trained on" in text
    assert set(re.findall(r'(?:src|href)="([^,"]*)', text)) == {"data:image/png;base64", "data:image/jpeg;base64"}
    assert script == "inspect_site" or "99.2 (95.4 to 99.9)" in text  # Wilson's, for 119 of 120
    assert command(script, model=deployed, images=mislabelled, output=page, no_thumbnails=True) == 0
    assert "image/jpeg" not in page.read_text()


@pytest.mark.parametrize("figure", ["tsne", "uncertainty"])
def test_figures_from_weights(figure, runs, tmp_path):
    assert command("plot", figure, runs=[runs / "ERM", runs / "VAUE"], output=tmp_path / "figure") == 0
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF") and (
        tmp_path / "figure.png"
    ).stat().st_size > 10_000


def test_a_figures_title_has_two_lines_and_no_literal_line_break(runs):
    title = model_figures.uncertainty([runs / "ERM"], None).axes[0].get_title()
    assert len(title.splitlines()) == 2 and "\\n" not in title
