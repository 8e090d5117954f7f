"""Which of some images a model has met in its run, by their content and whatever they are called now."""

from collections.abc import Sequence

import numpy as np

from domainbed_ext.datasets import ImageDataset
from domainbed_ext.datasets.checks import overlap
from domainbed_ext.datasets.images import digests
from domainbed_ext.errors import UserError
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.run_splits import dataset_of
from domainbed_ext.utils.log import warn

USES = ("trained", "validated")


def by_any(models: Sequence[TrainedModel]) -> dict[str, np.ndarray] | None:
    """For each use, the digests of the files. None, with a warning, where that cannot be known."""
    found = []
    for model in models:
        if (own := model.seen_images or _from_its_data(model)) is None:
            warn(
                "It cannot be checked whether these images trained the model: its file does not list its images, and "
                f"its data ({model.args.data_dir}) is not there, or has changed. If they did, the figures are too good."
            )
            return None
        found.append(own)
    trained, validated = (np.concatenate([own[use] for own in found]).view(np.uint64) for use in USES)
    return {"trained": trained, "validated": np.setdiff1d(validated, trained)}


def _from_its_data(model: TrainedModel) -> dict[str, np.ndarray] | None:
    try:
        dataset, splits = dataset_of(model, model.args)
    except (UserError, OSError):
        return None
    if not isinstance(dataset, ImageDataset):
        return None
    index, data = dataset.index, model.header.identity.data
    now = digests.content_fingerprint(index, model.hparams.get("split") == "official")
    same = now == data.content if data.content else index.fingerprint([[]] * len(index.domains)) == data.sizes
    return overlap.seen_images(index, splits, model.args.test_envs) if same else None
