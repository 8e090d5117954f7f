"""The functions that use a trained model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from domainbed_ext.api.command import command
from domainbed_ext.errors import UserError
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.runs.formats import versions
from domainbed_ext.utils import files
from domainbed_ext.utils.options import OnCommandLine, options_of_class

if TYPE_CHECKING:
    import pandas as pd

    from domainbed_ext.inference.calibration import Calibration

# Image files, folders, sheets and DataFrames, or else PIL images. One may be given without a list.
Images = Annotated[Any, OnCommandLine(list[Path])]
# One folder, sheet or DataFrame.
LabelledImages = Annotated[Any, OnCommandLine(Path)]

_ABOUT_LABELS = ("label_column", "domain_column", "group_column", "skip_unlabeled")
_CALIBRATING_OPTIONS = [option for option in options_of_class(ScoringOptions) if option.name != "score_trained_images"]
_UNLABELLED_OPTIONS = [option for option in _CALIBRATING_OPTIONS if option.name not in _ABOUT_LABELS]


@command(_UNLABELLED_OPTIONS)
def predict(
    model: list[Path],
    images: Images,
    *,
    output: Path | None = None,
    coverage: float | None = None,
    calibration: Path | None = None,
    **options: Any,
) -> "pd.DataFrame":
    """Classifies images with a run's selected model, or with an ensemble of several.

    Args:
        model: Run folders or model files. In Python, also what `train` returns.
        images: Image files, folders of them, or sheets that list them. In Python, also DataFrames or PIL images.
        output: The CSV file to write.
        coverage: Adds the column `abstain`, with the threshold that answers this share of the calibration's images.
        calibration: A file from `calibrate --output`, in place of the one beside the model.

    Returns:
        A row for each image: its `path`, or the sheet's own columns, and then `class`, `probability` and
        `uncertainty`.

    Examples:
        >>> import domainbed_ext
        >>> from PIL import Image
        >>> answers = domainbed_ext.predict("runs/erm", [Image.linear_gradient("L"), Image.radial_gradient("L")])
        >>> len(answers), list(answers.columns)
        (2, ['class', 'probability', 'uncertainty'])
    """
    from domainbed_ext.inference.commands.predict import predict_images  # imports torch

    scoring_options = ScoringOptions(**options)
    return predict_images(model, images, scoring_options, output=output, coverage=coverage, calibration=calibration)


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
    _check_one_source_of_images(images, data_dir)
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


@command(_CALIBRATING_OPTIONS)
def calibrate(
    model: Path,
    images: LabelledImages = None,
    *,
    data_dir: str | None = None,
    output: Path | None = None,
    **options: Any,
) -> "Calibration":
    """Fits a model's temperature and its thresholds for abstaining, and stores what `inspect_site` needs.

    Args:
        model: A run folder or a model file. In Python, also what `train` returns.
        images: A sheet, or a folder of `<class>/<image>` or `<domain>/<class>/<image>`. In Python, also a DataFrame.
            By default the run's source validation images are used.
        data_dir: The run's data, if it has moved.
        output: The JSON file to write. By default it goes beside the model. A fit to `images` gets a name of its
            own there, and does not replace the model's calibration.

    Returns:
        The calibration. It has the `temperature`, and `threshold(coverage)` gives the uncertainty above which the
        model abstains.

    Examples:
        >>> import domainbed_ext
        >>> calibration = domainbed_ext.calibrate("runs/erm", output="runs/erm.json")
        >>> calibration.threshold(0.5) <= calibration.threshold(0.9)
        True
    """
    _check_one_source_of_images(images, data_dir)
    from domainbed_ext.inference.commands.calibrate import calibrate_model  # imports torch

    return calibrate_model(model, images, ScoringOptions(**options), data_dir=data_dir, output=output)


@command(_UNLABELLED_OPTIONS)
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
    """Tells, without labels, how a new site's images differ from the sources' and how well the model may do there.

    Args:
        model: A calibrated run's folder or model file. In Python, also what `train` returns.
        images: Image files, folders of them, or sheets that list them. In Python, also DataFrames or PIL images.
        output: A JSON file to write or, if its name ends in `.html`, a page.
        calibration: A file from `calibrate --output`, in place of the one beside the model.
        save_calibration: Where to write a calibration whose thresholds for abstaining are set on these images.
        thumbnails: Put the least familiar images on the page.

    Returns:
        The report, with `shift_p_value`, `estimated_accuracy`, `class_shares`, `nearest_source` and `least_familiar`.

    Raises:
        UserError: If there are too few images, or the model is not calibrated.

    Examples:
        >>> import domainbed_ext
        >>> from PIL import Image
        >>> _ = domainbed_ext.calibrate("runs/erm", output="runs/erm.json")
        >>> noise = [Image.effect_noise((32, 32), 80) for _ in range(20)]
        >>> domainbed_ext.inspect_site("runs/erm", noise, calibration="runs/erm.json")["images"]
        20
    """
    from domainbed_ext.inference.commands.inspect_site import inspect_images  # imports torch

    scoring_options = ScoringOptions(**options)
    inspection = inspect_images(
        model, images, scoring_options, calibration=calibration, save_calibration=save_calibration, output=output
    )
    if output and _is_page(output):
        from domainbed_ext.inference.reports.pages import site_page  # imports Matplotlib

        files.write_text(output, site_page(inspection, scoring_options, thumbnails))
    elif output:
        versions.SITE_REPORT.write_json(output, inspection.as_json())
    return inspection.report


@command()
def export(model: Path, output: Path, *, calibration: Path | None = None) -> Path:
    """Writes a run's selected model as ONNX or as a `torch.export` program. Both load without this package.

    Args:
        model: A run folder or a model file. In Python, also what `train` returns.
        output: The `.onnx` or `.pt2` file to write.
        calibration: A file from `calibrate --output`, in place of the one beside the model.

    Returns:
        The path of the file.

    Raises:
        UserError: If the model cannot be traced, or the file's outputs differ from the model's.

    Examples:
        >>> import domainbed_ext
        >>> domainbed_ext.export("runs/erm", "runs/erm.pt2").exists()
        True
    """
    from domainbed_ext.inference.exports.export import export_model  # imports torch

    export_model(model, output, calibration)
    return output


def _check_one_source_of_images(images: object, data_dir: str | None) -> None:
    if images is not None and data_dir:
        raise UserError("--images takes the place of the run's own data, so --data_dir has no meaning beside it.")


def _is_page(output: Path) -> bool:
    return output.suffix.lower() in (".html", ".htm")
