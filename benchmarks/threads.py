"""The ConvNet's step with the default threads and with one, on an idle machine and beside two busy processes."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from domainbed_ext.runs.storage import run_folder

_ROUNDS = 3
_TRAIN = ["-m", "domainbed_ext.scripts.train", "--dataset", "DemoDigits", "--steps", "21", "--skip_model_save"]


def step_seconds(variables: dict[str, str]) -> float:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")} | variables
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *_TRAIN, "--hparams", '{"score_train_splits": false}', "--output_dir", folder]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return run_folder.read_records(Path(folder))[1][-1]["step_time"]


def main() -> None:
    rows = []
    for neighbours in (0, 2):
        busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(neighbours)]
        try:
            timed = [(step_seconds({}), step_seconds({"OMP_NUM_THREADS": "1"})) for _ in range(_ROUNDS)]
        finally:
            for process in busy:
                process.kill()
                process.wait()
        default, one = (1000 * statistics.median(times) for times in zip(*timed, strict=True))
        rows.append([neighbours, default, one, default / one])
    print(
        tabulate(rows, ["Busy processes", "Default threads (ms)", "One thread (ms)", "Ratio"], "github", floatfmt=".2f")
    )


if __name__ == "__main__":
    main()
