"""`download`, against a server on loopback."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from domainbed_ext.api.data import download
from domainbed_ext.datasets.download import sources, unpack
from domainbed_ext.datasets.download.sources import Archives, HubDataset
from domainbed_ext.errors import UserError
from tests.support import layouts
from tests.support.helpers import command, index_of, write_picture


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.split("?")[0]
        self.server.requests.append((path, self.headers["Range"]))
        if path not in self.server.files:
            self.send_error(403)
            return
        content = self.server.files[path]
        start = int(self.headers["Range"][6:].split("-")[0]) if self.headers["Range"] else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[start : len(content) // 2 if path in self.server.dropping else None])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.files, running.dropping, running.requests = {}, set(), []
        running.url = f"http://127.0.0.1:{running.server_port}"

        def offer(dataset, *choices):
            listed = [Archives(tuple(running.url + path for path in paths.split())) for paths in choices]
            sources.SOURCES[dataset] = listed

        # No test can reach a public address.
        monkeypatch.setattr(sources, "SOURCES", {name: [] for name in sources.SOURCES})
        monkeypatch.setattr(sources, "SPLIT_LISTS", {})
        running.offer = offer
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


def packed(folder, kind="zip"):
    return Path(shutil.make_archive(f"{folder}_archive", kind, folder)).read_bytes()


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


@pytest.mark.parametrize(
    ("name", "layout", "kind"),
    [
        ("PACS", "archive", "zip"),
        ("PACS", "dassl", "zip"),
        ("OfficeHome", "dassl", "zip"),
        ("VLCS", "dassl", "gztar"),
        ("DigitsDG", "dassl", "tar"),
    ],
)
def test_dead_sources_are_passed_over_and_the_result_loads(server, tmp_path, name, layout, kind, said):
    whole = packed(layouts.build(tmp_path / "source", name, layout), kind)
    server.files = {"/page": b"<!DOCTYPE html>Quota exceeded", "/half": whole[: len(whole) // 2 + 300], "/good": whole}
    server.offer(name, "/forbidden", "/page", "/half", "/good")
    assert command("download", data_dir=tmp_path / "data", datasets=name) == 0
    output = said()
    assert "403" in output and "a web page" in output and "cut off" in output and "as published" in output
    split = "official" if layout == "dassl" else "domainbed"
    ours, original = (index_of(name, tmp_path / folder, split=split) for folder in ("data", "source"))
    assert ours.fingerprint([[]] * 4) == original.fingerprint([[]] * 4)
    assert [d.parts.tolist() for d in ours.domains] == [d.parts.tolist() for d in original.domains]

    server.requests.clear()
    assert command("download", data_dir=tmp_path / "data", datasets=name) == 0
    assert server.requests == [] and "is already" in said()


def test_when_all_fail_nothing_stays_and_an_archive_by_hand_works(server, tmp_path, said):
    source = layouts.build(tmp_path / "source", "PACS", "archive")
    (tmp_path / "my PACS.zip").write_bytes(packed(source))
    shutil.rmtree(source / "kfold" / "photo")
    server.files = {"/three": packed(source)}
    server.offer("PACS", "/forbidden", "/three")
    assert command("download", data_dir=tmp_path / "data", datasets=["PACS", "DemoDigits"]) == 1
    output = said()
    assert "--archive FILE" in output and "lacks these domain folders of PACS: photo" in output
    assert visible(tmp_path / "data") == ["demo_digits"]
    assert command("download", data_dir=tmp_path / "data", datasets="PACS", archive=tmp_path / "my PACS.zip") == 0
    assert visible(tmp_path / "data" / "PACS") == [*layouts.PACS, "splits"] and (tmp_path / "my PACS.zip").exists()


def test_pacs_gets_its_split_lists_from_a_source_of_their_own(server, tmp_path, said):
    source, data = layouts.build(tmp_path / "source", "PACS", "dassl"), tmp_path / "data"
    expected = [domain.parts.tolist() for domain in index_of("PACS", source, split="official").domains]
    lists = {f"/{file.name}": file.read_bytes() for file in source.rglob("*_kfold.txt")}
    shutil.rmtree(next(source.rglob("splits")))
    server.offer("PACS", "/images")
    sources.SPLIT_LISTS["PACS"] = [server.url + path for path in lists]

    server.files = {"/images": packed(source)} | dict.fromkeys(lists, b"<!DOCTYPE html>Not here")
    assert command("download", data_dir=data, datasets="PACS") == 0
    assert "lacks its split lists" in said() and visible(data / "PACS") == list(layouts.PACS)

    server.files = lists
    assert command("download", data_dir=data, datasets="PACS") == 0
    assert [domain.parts.tolist() for domain in index_of("PACS", data, split="official").domains] == expected
    server.requests.clear()
    assert command("download", data_dir=data, datasets="PACS") == 0 and server.requests == []


def test_a_dropped_download_resumes(server, tmp_path):
    source = layouts.build(tmp_path / "source", "PACS", "archive")
    write_picture(source / "kfold/photo/dog/large.png", size=(900, 900))
    server.files, server.dropping = {"/pacs": packed(source)}, {"/pacs"}
    server.offer("PACS", "/pacs")
    assert command("download", data_dir=tmp_path / "data", datasets="PACS") == 1
    assert visible(tmp_path / "data") == []
    server.dropping.clear()
    assert command("download", data_dir=tmp_path / "data", datasets="PACS") == 0
    assert server.requests[-1][1].startswith("bytes=") and len(index_of("PACS", tmp_path / "data").domains[2]) == 16


@pytest.mark.parametrize("kind", ["zip", "tar", "link"])
def test_a_member_that_points_outside_is_refused(server, tmp_path, kind, said):
    archive, escape = tmp_path / "archive", "../../../../escaped"
    if kind == "zip":
        with zipfile.ZipFile(archive, "w") as opened:
            opened.writestr(escape, "x")
    else:
        member = tarfile.TarInfo(escape if kind == "tar" else "link")
        if kind == "link":
            member.type, member.linkname = tarfile.SYMTYPE, escape
        with tarfile.open(archive, "w") as opened:
            opened.addfile(member, io.BytesIO())
    assert command("download", data_dir=tmp_path / "data", datasets="PACS", archive=archive) == 1
    assert "is refused" in said() and visible(tmp_path) == ["archive", "data"] and visible(tmp_path / "data") == []


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_name_with_two_dots_is_unpacked(kind, tmp_path):
    write_picture(tmp_path / "source/dog/etc..png")
    unpack.unpack_archive(Path(shutil.make_archive(tmp_path / "a", kind, tmp_path / "source")), tmp_path / "out")
    assert (tmp_path / "out/dog/etc..png").read_bytes() == (tmp_path / "source/dog/etc..png").read_bytes()


def test_a_link_becomes_a_copy_and_a_tar_cut_between_members_is_refused(tmp_path):
    picture = write_picture(tmp_path / "source/b.png")
    (tmp_path / "source/a.png").symlink_to("b.png")
    archive = Path(shutil.make_archive(tmp_path / "a", "tar", tmp_path / "source"))
    unpack.unpack_archive(archive, tmp_path / "out")
    assert not (tmp_path / "out/a.png").is_symlink() and (tmp_path / "out/a.png").read_bytes() == picture.read_bytes()
    with tarfile.open(archive) as opened:
        second_member = opened.getmembers()[1].offset
    archive.write_bytes(archive.read_bytes()[:second_member])
    with pytest.raises(UserError, match="cut off"):
        unpack.unpack_archive(archive, tmp_path / "cut")


def test_the_function_returns_the_folders_and_raises_for_a_failure(server, tmp_path):
    server.files = {"/pacs": packed(layouts.build(tmp_path / "source", "PACS", "archive"))}
    server.offer("PACS", "/pacs")
    server.offer("VLCS", "/forbidden")
    with pytest.raises(OSError, match="VLCS could not be installed"):
        download(tmp_path / "data", ["VLCS", "PACS"])
    server.files = {}
    assert download(str(tmp_path / "data"), "PACS") == {"PACS": tmp_path / "data/PACS"}


def test_terra_incognita_is_selected_by_location_and_class(server, tmp_path):
    categories = [{"id": 1, "name": "bobcat"}, {"id": 5, "name": "dog"}, {"id": 9, "name": "deer"}]
    cases = [(location, category["id"]) for location in (38, 43, 46, 100, 7) for category in categories]
    images = [{"id": f"{at}-{kind}", "location": at, "file_name": f"{at}-{kind}.jpg"} for at, kind in cases]
    annotations = [{"image_id": f"{at}-{kind}", "category_id": kind} for at, kind in cases]
    for image in images:
        write_picture(tmp_path / "images" / "eccv_18_all_images_sm" / image["file_name"])
    path = tmp_path / "labels" / "eccv_18_annotation_files" / "train_annotations.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    server.files = {f"/{name}": packed(tmp_path / name, "gztar") for name in ("images", "labels")}
    server.offer("TerraIncognita", "/images /labels")
    assert command("download", data_dir=tmp_path / "data", datasets="TerraIncognita") == 0
    found = [domain.paths for domain in index_of("TerraIncognita", tmp_path / "data").domains]
    assert found == [[f"bobcat/{at}-1.jpg", f"dog/{at}-5.jpg"] for at in (100, 38, 43, 46)]


@pytest.mark.parametrize(
    ("lacking", "fetched"), [(["splits_mini"], ["/lists"]), (["splits_mini", "real"], ["/lists", "/real.zip"])]
)
def test_mini_domain_net_adds_its_lists_to_domain_net_without_fetching_it_again(lacking, fetched, server, tmp_path):
    home = layouts.build(tmp_path / "data", "miniDomainNet", "domainbed") / "domain_net"
    for name in ("splits_mini", "real"):
        shutil.copytree(home / name, tmp_path / name / name)
    for name in lacking:
        shutil.rmtree(home / name)
    server.files = {"/lists": packed(tmp_path / "splits_mini"), "/real.zip": packed(tmp_path / "real")}
    server.offer("miniDomainNet", "/lists /clipart.zip /painting.zip /real.zip /sketch.zip")
    assert command("download", data_dir=tmp_path / "data", datasets="miniDomainNet") == 0
    assert [path for path, _ in server.requests] == fetched
    assert [len(domain) for domain in index_of("miniDomainNet", tmp_path / "data").domains] == [15] * 4


def test_a_hub_dataset(server, tmp_path):
    source = layouts.build(tmp_path / "source", "PACS", "domainbed")
    names = layouts.classes("PACS")
    rows = [
        {
            "image": {"bytes": path.read_bytes(), "path": path.name},
            "domain": path.parts[-3],
            "label": names.index(path.parts[-2]),
        }
        for path in source.rglob("*.png")
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata), tmp_path / "table")
    server.files = {
        "/api/datasets/some/pacs/tree/main": json.dumps(
            [{"type": "file", "path": "data/0.parquet", "size": 1, "oid": "0"}]
        ).encode(),
        "/datasets/some/pacs/resolve/main/data/0.parquet": (tmp_path / "table").read_bytes(),
    }
    sources.SOURCES["PACS"] = [HubDataset("some/pacs", server.url)]
    assert command("download", data_dir=tmp_path / "data", datasets="PACS") == 0
    assert index_of("PACS", tmp_path / "data").fingerprint([[]] * 4) == index_of("PACS", source).fingerprint([[]] * 4)
