"""Every command refuses what training refuses, and takes the settings that its message names."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image

import domainbed_ext
from domainbed_ext.errors import UserError
from domainbed_ext.inference.exports.export import metadata
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.training.speed import optimize
from tests.support.helpers import command, make_folder, picture, train

CLASSES = ("cat", "dog", "fox")


def write_site(folder, save):
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for number in range(7):
            save(picture(f"{folder.name}{name}{number}", label), folder / name / f"{number}.tif")
    return folder


def with_bits(bits):
    def save(image, file):
        Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) << (bits - 8)).save(file)

    return save


def with_pages(image, file):
    red, *others = image.split()
    red.save(file, save_all=True, append_images=others)


def with_infrared(image, file):
    Image.merge("RGBA", [*image.split(), picture(str(file)).getchannel(1)]).save(file)


@pytest.mark.parametrize("save", [with_bits(12), with_pages, with_infrared], ids=["12 bits", "pages", "infrared"])
def test_each_command_refuses_doubtful_files_with_a_flag_that_reads_them(save, project, said):
    write_site(project / "site", save)
    outputs = {"predict": "out.csv", "evaluate": "out.html", "calibrate": "out.json", "inspect_site": "site.html"}
    for name, output in outputs.items():
        flags = {"model": "run", "images": "site", "output": output}
        assert command(name, **flags) == 2 and not (project / output).exists()
        advice = re.search(r"--(pixel_range|pages|alpha_band)( \w+)+", said()).group()
        assert command(name, *shlex.split(advice), thumbnails=output.endswith("html") or None, **flags) == 0


def test_the_flags_give_the_answers_of_plain_files(project):
    plain = write_site(project / "a/site", lambda image, file: image.save(file))
    paged = write_site(project / "b/site", with_pages)
    expected = domainbed_ext.predict("run", plain).probability
    assert domainbed_ext.predict("run", paged, pages=[0, 1, 2]).probability.equals(expected)

    model = domainbed_ext.load_model("run")
    with pytest.raises(UserError, match="pages"):
        model.read_images([paged / "cat/0.tif"])
    assert model.read_images([paged / "cat/0.tif"], pages=[0, 1, 2]).equal(model.read_images([plain / "cat/0.tif"]))


def test_sites_keep_the_ranges_that_they_had_in_training(tmp_path):
    data, ranges = make_folder(tmp_path / "data", domains=["art"]), {"shallow": [0, 4095], "deep": [0, 65535]}
    shallow, deep = write_site(data / "shallow", with_bits(12)), write_site(data / "deep", with_bits(16))
    assert train(data, tmp_path / "run", steps=1, hparams={"pixel_range": ranges}) == 0
    apart = [domainbed_ext.predict(tmp_path / "run", data / name, pixel_range=pair) for name, pair in ranges.items()]
    together = domainbed_ext.predict(tmp_path / "run", [shallow, deep])
    np.testing.assert_allclose(together.probability, np.concatenate([rows.probability for rows in apart]), rtol=1e-5)
    assert domainbed_ext.evaluate(tmp_path / "run", data)["shallow"]["trained_on"] > 0
    assert metadata(domainbed_ext.load_model(tmp_path / "run"))["preprocessing"]["pixel_range_by_domain"] == ranges


def test_sites_whose_ranges_differ_are_refused_together(project):
    shallow, deep = write_site(project / "new/shallow", with_bits(12)), write_site(project / "new/deep", with_bits(16))
    with pytest.raises(UserError, match="shallow"):
        domainbed_ext.evaluate("run", "new")
    with pytest.raises(UserError, match="shallow"):
        domainbed_ext.predict("run", [shallow, deep])
    with pytest.raises(UserError, match="shallow"):
        domainbed_ext.predict("run", "new")


def test_misread_images_are_refused_before_they_are_scored(project, monkeypatch):
    monkeypatch.setattr(optimize, "evaluation_batch_size", lambda *_: 4)
    monkeypatch.setattr(TrainedModel, "forward", lambda *_: pytest.fail("An image was scored."))
    site = write_site(project / "site", with_bits(12))
    for function in (domainbed_ext.predict, domainbed_ext.evaluate):
        with pytest.raises(UserError, match="--pixel_range 0 4095"):
            function("run", site)


def test_first_images_that_are_dark_by_chance_do_not_refuse_their_site(project, monkeypatch):
    monkeypatch.setattr(optimize, "evaluation_batch_size", lambda *_: 1)
    files = sorted(write_site(project / "site", with_bits(16)).glob("*/*"))
    with_bits(12)(picture("dark"), files[np.random.default_rng(0).permutation(21)[0]])
    assert len(domainbed_ext.predict("run", files)) == 21


def test_files_that_are_no_images_are_refused_together_before_any_is_scored(project, monkeypatch):
    monkeypatch.setattr(optimize, "evaluation_batch_size", lambda *_: 1)
    monkeypatch.setattr(TrainedModel, "forward", lambda *_: pytest.fail("An image was scored."))
    site = write_site(project / "site", lambda image, file: image.save(file))
    (site / "cat/empty.png").touch()
    (site / "fox/page.jpg").write_text("<html>")
    for function in (domainbed_ext.predict, domainbed_ext.evaluate):
        with pytest.raises(UserError, match=r"empty\.png.*page\.jpg.*--skip_bad_files"):
            function("run", site)


def test_one_doubtful_file_is_refused_soon_after_it_is_read(project, monkeypatch):
    monkeypatch.setattr(optimize, "evaluation_batch_size", lambda *_: 1)
    scored, forward = [], TrainedModel.forward
    monkeypatch.setattr(TrainedModel, "forward", lambda model, x: scored.append(x) or forward(model, x))
    files = sorted(write_site(project / "site", lambda image, file: image.save(file)).glob("*/*"))
    with_pages(picture("paged"), files[np.random.default_rng(0).permutation(21)[16]])
    with pytest.raises(UserError, match="--pages"):
        domainbed_ext.predict("run", files)
    assert len(scored) <= 18


def test_the_early_checks_do_not_repeat_a_warning(project, monkeypatch, said):
    monkeypatch.setattr(optimize, "evaluation_batch_size", lambda *_: 4)
    shades = iter(range(0, 255, 12))
    write_site(project / "site", lambda image, file: Image.new("L", image.size, next(shades)).save(file))
    assert command("predict", model="sample", images="site", output="out.csv") == 0
    assert said().count("nearly constant") == 1
