"""The functions that report how a trained model does at a site."""

from pathlib import Path
from typing import Any

from domainbed_ext.api.command import command
from domainbed_ext.api.models import Images, LabelledImages, check_one_source_of_images
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.site.options import LabellingOptions
from domainbed_ext.runs.formats import versions
from domainbed_ext.utils import files
from domainbed_ext.utils.options import options_of_class

_NOT_FOR_A_SITE = ("domain_column", "skip_unlabeled", "score_trained_images")
_SITE_OPTIONS = [option for option in options_of_class(ScoringOptions) if option.name not in _NOT_FOR_A_SITE]


@command(ScoringOptions)
def evaluate(
    model: list[Path],
    images: LabelledImages = None,
    *,
    data_dir: str | None = None,
    coverage: list[float] | None = None,
    calibration: Path | None = None,
    output: Path | None = None,
    thumbnails: bool = False,
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """Scores a run's selected model, or an ensemble of several, on labelled images.

    Args:
        model: Run folders or model files. In Python, also what `train` returns.
        images: A sheet, or a folder of `<class>/<image>` or `<domain>/<class>/<image>`. In Python, also a DataFrame.
            By default the run's own validation and test images are scored.
        data_dir: The run's data, if it has moved.
        coverage: The shares of images that a calibrated model is to answer. By default they are 0.9 and 0.8.
        calibration: A file from `calibrate --output`, in place of the one beside the model.
        output: A JSON file to write or, if its name ends in `.html`, a page.
        thumbnails: Put the images of the most confident errors on the page.

    Returns:
        For each domain: every metric, the confusions, and under `"errors"` the wrong answers, the most confident first.

    Examples:
        >>> import domainbed_ext
        >>> scores = domainbed_ext.evaluate("runs/erm")
        >>> 0 <= scores["photo (target)"]["accuracy"] <= 1
        True
    """
    check_one_source_of_images(images, data_dir)
    from domainbed_ext.inference.commands.evaluate import evaluate_models  # imports torch

    scoring_options = ScoringOptions(**options)
    evaluation = evaluate_models(
        model, images, scoring_options, data_dir=data_dir, coverages=coverage, calibration=calibration, output=output
    )
    if output and _is_page(output):
        from domainbed_ext.inference.reports.pages import evaluation_page  # imports Matplotlib

        files.write_text(output, evaluation_page(evaluation, scoring_options, thumbnails))
    elif output:
        versions.SCORES.write_json(output, evaluation.as_json())
    return evaluation.figures


@command(LabellingOptions, _SITE_OPTIONS)
def inspect_site(
    model: Path,
    images: Images,
    *,
    output: Path | None = None,
    calibration: Path | None = None,
    save_calibration: Path | None = None,
    thumbnails: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Tells how a new site's images differ from the sources', and measures the accuracy on a labelled sample of them.

    Args:
        model: A calibrated run's folder or model file. In Python, also what `train` returns.
        images: Image files, folders of them, or sheets that list them. In Python, also DataFrames or PIL images.
        output: A JSON file to write or, if its name ends in `.html`, a page.
        calibration: A file from `calibrate --output`, in place of the one beside the model.
        save_calibration: Where to write a calibration whose thresholds for abstaining are set on these images.
        thumbnails: Put the least familiar images on the page.

    Returns:
        The report, with `verdict`, `next_step`, `estimated_accuracy`, `accuracy_interval` and `least_familiar`. Without
        `labels` the interval is None, and so is the estimate if the images differ from the sources'. The estimate is
        also None if `labels` skips more than a tenth of the sample.

    Raises:
        UserError: If there are too few images, the model is not calibrated, or `labels` is no random sample.

    Examples:
        >>> import domainbed_ext
        >>> from PIL import Image
        >>> _ = domainbed_ext.calibrate("runs/erm", output="runs/erm.json")
        >>> noise = [Image.effect_noise((32, 32), 80) for _ in range(20)]
        >>> domainbed_ext.inspect_site("runs/erm", noise, calibration="runs/erm.json")["images"]
        20
    """
    from domainbed_ext.inference.commands.inspect_site import inspect_images  # imports torch

    names = [option.name for option in options_of_class(LabellingOptions)]
    labelling = LabellingOptions(**{name: options.pop(name) for name in names if name in options})
    scoring_options = ScoringOptions(**options)
    inspection = inspect_images(
        model,
        images,
        scoring_options,
        labelling,
        calibration=calibration,
        save_calibration=save_calibration,
        output=output,
    )
    if output and _is_page(output):
        from domainbed_ext.inference.reports.pages import site_page  # imports Matplotlib

        files.write_text(output, site_page(inspection, scoring_options, thumbnails))
    elif output:
        versions.SITE_REPORT.write_json(output, inspection.as_json())
    return inspection.report


def _is_page(output: Path) -> bool:
    return output.suffix.lower() in (".html", ".htm")
