"""The files that collect_results writes replace earlier reports, and nothing else."""

import re

import pytest

import domainbed_ext
from domainbed_ext.errors import UserError
from tests.support.helpers import ROOT
from tests.support.written_runs import flat, write_row, write_run

ALL_FORMATS = {"text": True, "latex": True, "markdown": True, "csv": True, "html": True}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.txt", "My notes\n"),
        ("results.md", "## Dataset: PACS\n\n- try a longer run\n"),
        ("results.md", (ROOT / "results/demo/results.md").read_text() + "\nMy conclusion.\n"),
        ("results.tex", "\\documentclass{article}\n\\begin{document}Mine\\end{document}\n"),
        ("results.csv", "path,label\na.png,cat\n"),
        ("results.html", "<!doctype html><title>Mine</title>"),
    ],
    ids=["txt", "md", "md with a conclusion", "tex", "csv", "html"],
)
def test_a_users_own_results_file_stays_and_another_output_serves(name, content, tmp_path):
    write_row(tmp_path, 0.5)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=re.escape(name)):
        domainbed_ext.collect(tmp_path, **ALL_FORMATS)
    assert [path.name for path in tmp_path.glob("results*")] == [name] and (tmp_path / name).read_text() == content
    domainbed_ext.collect(tmp_path, output=tmp_path / "tables.md")
    assert [path.name for path in tmp_path.glob("tables*")] == ["tables.md"]


def test_our_own_and_domainbeds_files_are_replaced(tmp_path):
    write_row(tmp_path, 0.5)
    write_run(tmp_path, [0], flat(0.5), done=False, algorithm="CORAL")
    earlier = {
        "results.txt": "Total records: 3\n\n-------- Dataset: PACS\n",
        "results.tex": "\\documentclass{article}\n\\usepackage{booktabs}\n\\usepackage{adjustbox}\n\\begin{document}\n"
        "\\section{Full DomainBed results}\n% Total records: 3\n",
        "results.csv": "",
    }
    for name, content in earlier.items():
        (tmp_path / name).write_text(content)
    for caption in ("first", "second"):
        domainbed_ext.collect(tmp_path, caption=caption, **ALL_FORMATS)
        domainbed_ext.collect(tmp_path, caption=caption, latex=True, fragment=True)
        assert [caption in path.read_text() for path in tmp_path.glob("results*")] == [True] * 6
    for committed in ROOT.glob("results/*/results.*"):
        (tmp_path / committed.name).write_bytes(committed.read_bytes())
        domainbed_ext.collect(tmp_path, output=tmp_path / committed.name)
        assert (tmp_path / committed.name).read_bytes() != committed.read_bytes()


@pytest.mark.parametrize(
    "name", ["run000/results.jsonl", "run000/model.pkl", "run000/out.txt", "mine.toml", "labels.csv", "run000"]
)
def test_output_replaces_no_record_model_recipe_or_sheet(name, tmp_path):
    write_row(tmp_path, 0.5)
    for own in ("run000/model.pkl", "mine.toml", "labels.csv"):
        (tmp_path / own).write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=re.escape(name)):
        domainbed_ext.collect(tmp_path, output=tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
