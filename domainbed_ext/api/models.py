"""The functions that use a trained model."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from domainbed_ext.api.old_keywords import (
    _READING,
    _READING_LABELS,
    PathLike,
    _normalized,
    _path,
    _plain,
)
from domainbed_ext.errors import UserError

if TYPE_CHECKING:
    from domainbed_ext.inference.evaluate import Scores


def evaluate(
    model: PathLike | Sequence[PathLike],
    *,
    images: PathLike | None = None,
    data_dir: PathLike | None = None,
    coverage: float | Sequence[float] | None = None,
    calibration: PathLike | None = None,
    output: PathLike | None = None,
    thumbnails: bool = True,
    device: str | None = None,
    skip_bad_files: bool = False,
    plugins: Collection[str] = (),
    **reading: Any,
) -> Scores:
    """Scores a run's selected model, or an ensemble of several, on labelled images.

    Args:
        model: Run folders or model files.
        images: A labelled folder or manifest. By default the run's own validation and test images.
        data_dir: The run's data, if it has moved.
        coverage: Shares of images to answer, for a calibrated model. By default 0.9 and 0.8.
        calibration: A file from `calibrate --output`, in place of the model's own.
        output: A JSON file to write or, if its name ends in `.html`, a page.
        thumbnails: Whether the page shows images.
        device: By default a GPU if there is one.
        skip_bad_files: Leave out files that are missing or broken.
        plugins: Modules to import first.
        **reading: How to read a manifest: `path_column`, `label_column`, `domain_column`, `encoding`, `image_root`
            and `skip_unlabeled`.

    Returns:
        By domain: every metric, the confusions, and under `"errors"` the wrong answers, the most confident first.

    Examples:
        >>> import domainbed_ext
        >>> scores = domainbed_ext.evaluate("runs/erm")
        >>> 0 <= scores["photo (target)"]["accuracy"] <= 1
        True
    """
    from domainbed_ext.inference import evaluate as scoring  # imports torch
    from domainbed_ext.inference.reports import pages  # imports torch

    columns = _normalized(reading | {"plugins": plugins}, [*_READING, *_READING_LABELS, "plugins"])
    runs = [Path(run) for run in ([model] if isinstance(model, str | os.PathLike) else model)]
    shares = [coverage] if isinstance(coverage, int | float) else coverage
    if images and data_dir:
        raise UserError("`images` takes the place of the run's own data, so `data_dir` has no meaning beside it.")
    found = scoring.evaluated(
        runs,
        _path(images),
        _plain(data_dir),
        device,
        skip_bad_files,
        shares,
        columns,
        _path(calibration),
        _path(output),
    )
    if output and pages.is_page(Path(output)):
        pages.write_evaluation(found, Path(output), thumbnails)
    elif output:
        scoring.write_json(found.scores, Path(output))
    return found.scores


def inspect_site(
    model: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    output: PathLike | None = None,
    calibration: PathLike | None = None,
    save_calibration: PathLike | None = None,
    thumbnails: bool = True,
    device: str | None = None,
    skip_bad_files: bool = False,
    plugins: Collection[str] = (),
    **reading: Any,
) -> dict[str, Any]:
    """Tells, without labels, how a new site's images differ from the sources' and how well the model may do there.

    Args:
        model: A calibrated run's folder, or its model file.
        images: Image files, folders of them, or manifests.
        output: A JSON file to write or, if its name ends in `.html`, a page.
        calibration: A file from `calibrate --output`, in place of the model's own.
        save_calibration: Where to write a calibration whose thresholds for abstaining are set on these images.
        thumbnails: Whether the page shows images.
        device: By default a GPU if there is one.
        skip_bad_files: Leave out files that are missing or broken.
        plugins: Modules to import first.
        **reading: How to read a manifest: `path_column`, `encoding` and `image_root`.

    Returns:
        The report, with `shift_p_value`, `estimated_accuracy`, `class_shares`, `nearest_source` and `least_familiar`.

    Raises:
        UserError: If there are too few images, or the model is not calibrated.

    Examples:
        >>> import domainbed_ext
        >>> report = domainbed_ext.inspect_site("runs/erm", "new_site")  # doctest: +SKIP
        >>> report["shift_p_value"], report["estimated_accuracy"]  # doctest: +SKIP
    """
    from domainbed_ext.inference.reports import pages  # imports torch
    from domainbed_ext.inference.site import new_site  # imports torch

    columns = _normalized(reading | {"plugins": plugins}, [*_READING, "plugins"])
    places = [Path(place) for place in ([images] if isinstance(images, str | os.PathLike) else images)]
    found = new_site.inspect(
        Path(model), places, device, skip_bad_files, columns, _path(calibration), _path(save_calibration), _path(output)
    )
    if output and pages.is_page(Path(output)):
        pages.write_site(found, Path(output), thumbnails)
    elif output:
        new_site.write_json(found.report, Path(output))
    return found.report
