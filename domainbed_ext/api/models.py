"""The functions that use a trained model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from domainbed_ext.api.command import command
from domainbed_ext.errors import UserError
from domainbed_ext.inference.options import ScoringOptions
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
        coverage: Also abstain on uncertain images, by the threshold that answers this share of the calibration's.
        calibration: A file from `calibrate --output`, in place of the one beside the model.

    Returns:
        A row for each image: its `path`, or the sheet's own columns, and then `class`, `probability` and
        `uncertainty`. A calibrated model adds `unfamiliar` and `abstain`, and one that was calibrated with an
        `error_rate` adds `prediction_set` and `set_size`.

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


@command(_CALIBRATING_OPTIONS)
def calibrate(
    model: Path,
    images: LabelledImages = None,
    *,
    error_rate: float | None = None,
    data_dir: str | None = None,
    output: Path | None = None,
    **options: Any,
) -> "Calibration":
    """Fits a model's temperature, its thresholds for abstaining, and its flag for unfamiliar images.

    Args:
        model: A run folder or a model file. In Python, also what `train` returns.
        images: A sheet, or a folder of `<class>/<image>` or `<domain>/<class>/<image>`. In Python, also a DataFrame.
            By default the run's source validation images are used.
        error_rate: Also fit prediction sets that lack the true class for at most this share of a site's images. It
            needs `images`, which must be a random sample of that site.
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
    check_one_source_of_images(images, data_dir)
    from domainbed_ext.inference.commands.calibrate import calibrate_model  # imports torch

    scoring_options = ScoringOptions(**options)
    return calibrate_model(model, images, scoring_options, data_dir=data_dir, output=output, error_rate=error_rate)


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


def check_one_source_of_images(images: object, data_dir: str | None) -> None:
    if images is not None and data_dir:
        raise UserError("--images takes the place of the run's own data, so --data_dir has no meaning beside it.")
