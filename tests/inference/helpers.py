"""What the tests of the commands that use a model share."""

import json

import numpy as np
import pandas as pd
from PIL import Image

from tests.support.helpers import command, picture

MARKUP_NAME = "<b>&\"cat'"


def predicted(folder, model, images, **flags):
    """Runs the command predict, and returns the CSV file that it writes into the folder."""
    assert command("predict", model=model, images=images, output=folder / "out.csv", **flags) == 0
    return pd.read_csv(folder / "out.csv")


def evaluated(folder, model, **flags):
    """Runs the command evaluate, and returns the domains of the JSON file that it writes into the folder."""
    assert command("evaluate", model=model, output=folder / "scores.json", **flags) == 0
    return json.loads((folder / "scores.json").read_text())["domains"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def empty_frames(side=20):
    """Returns a black, a white and a noise frame."""
    noise = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    return [Image.new("RGB", (side, side), "black"), Image.new("RGB", (side, side), "white"), Image.fromarray(noise)]


def write_site(folder, count, grey=0):
    """Writes images like the sources', of which the first `grey` have no colour."""
    folder.mkdir()
    for number in range(count):
        pixels = np.asarray(picture(f"new{number}", number % 3))
        if number < grey:
            pixels = pixels.mean(2).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"<i>{number}.png")
    return folder


def write_sheet(folder):
    """Lists the images of `folder / "data"` in `folder / "labels.csv"`, and returns the rows."""
    files = sorted((folder / "data").glob("*/*/*"))
    rows = pd.DataFrame(
        {"path": str(file.relative_to(folder)), "label": file.parent.name, "domain": file.parts[-3]} for file in files
    )
    rows.to_csv(folder / "labels.csv", index=False)
    return rows
