"""What inspect_data lists and draws."""

import numpy as np
from PIL import Image

from tests.support import layouts
from tests.support.helpers import command


def test_inspect_data_lists_every_problem_at_once_and_draws_sheets(tmp_path, said):
    root = layouts.build(tmp_path / "data", "PACS", "dassl")
    flags = {
        "dataset": "PACS",
        "data_dir": root,
        "split": "official",
        "output_dir": tmp_path,
        "hparams": {"image_size": 48},
    }
    assert command("inspect_data", **flags) == 0
    output = said()
    assert "No problem files" in output and "2,048" in output and "alarm clock" in output
    assert ["0", "art_painting", "15", "2,048", "12", "3", "15"] in [line.split() for line in output.splitlines()]
    sheet = np.asarray(Image.open(tmp_path / "PACS_3_sketch.png"))
    assert sheet.shape == (600, 1000, 3) and not np.array_equal(sheet[:100], sheet[100:200])

    bad = sorted(root.rglob("*_0.png"))[:8]
    for path in bad:
        path.write_bytes(b"")
    (root / "pacs/images/sketch/dog/d3_c1_1.png").unlink()
    assert command("inspect_data", **flags) == 1
    output = said()
    assert all(str(path) in output for path in bad) and "  sketch/dog/d3_c1_1.png" in output
