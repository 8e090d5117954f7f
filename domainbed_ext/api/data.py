"""The functions that fetch and inspect datasets."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from domainbed_ext import hparam
from domainbed_ext.api.command import SPLIT, command, merge_split
from domainbed_ext.datasets.download import install
from domainbed_ext.datasets.download.sources import DEFAULT_DATASETS

if TYPE_CHECKING:
    from domainbed_ext.inspection import DataInspection


@command()
def download(
    data_dir: Path,
    datasets: list[str] = DEFAULT_DATASETS,
    *,
    archive: list[Path] | None = None,
    archive_folder: str | None = None,
) -> dict[str, Path]:
    """Fetches datasets into a data folder, in the layout that training reads. Run again, it resumes.

    Args:
        data_dir: The folder that is to hold the datasets.
        datasets: The datasets to fetch.
        archive: The archives of one dataset that you have fetched by hand. Nothing is then downloaded.
        archive_folder: The folder to take from the archives, if they hold several copies of the dataset.

    Returns:
        The folder that holds each dataset's domains, by the dataset's name.

    Raises:
        UserError: For bad input.
        OSError: If a dataset could not be installed. The others have been installed.

    Examples:
        >>> import domainbed_ext
        >>> domainbed_ext.download("data", "DemoDigits")["DemoDigits"].name
        'demo_digits'
    """
    return install.install_datasets(datasets, data_dir.expanduser(), archive or [], archive_folder)


@command([SPLIT])
def inspect_data(
    dataset: str,
    data_dir: str | None = None,
    *,
    hparams: str | None = None,
    output_dir: Path = Path("contact_sheets"),
    **options: Any,
) -> "DataInspection":
    """Counts a dataset's images, lists its problem files and near duplicates, and draws contact sheets.

    Args:
        dataset: The dataset's name, such as PACS, ImageFolder or Manifest.
        data_dir: The data's folder, or the sheet of a Manifest.
        hparams: The data's hyperparameters as JSON, as for train. In Python, a dict will do.
        output_dir: The folder for the contact sheets and the list of near duplicates.

    Returns:
        The counts and the near duplicates as DataFrames, the problems, and whether training would accept the data.
        Printed, it is the command's report.

    Raises:
        UserError: If the data cannot be indexed.

    Examples:
        >>> import domainbed_ext
        >>> report = domainbed_ext.inspect_data("DemoDigits", output_dir="runs/sheets")
        >>> report.is_trainable, int(report.domains.loc["print", "images"])
        (True, 600)
    """
    from domainbed_ext import inspection  # imports torch

    overrides = hparam.parse_overrides(merge_split(options | {"hparams": hparams}).get("hparams"))
    return inspection.inspect_dataset(dataset, data_dir, overrides, output_dir.expanduser())
