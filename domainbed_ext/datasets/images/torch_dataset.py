"""A domain as a torch dataset, for DomainBed's own loop and for users' code."""

from collections.abc import Callable
from functools import cached_property

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from domainbed_ext.datasets.images.decoding import open_rgb, truncated_files
from domainbed_ext.datasets.images.transform import CROP_AREA, CROP_RATIO, GRAYSCALE_PROBABILITY, JITTER
from domainbed_ext.datasets.index import Domain
from domainbed_ext.hparam import Hparams


class ImageFiles(Dataset[tuple[Tensor, int]]):
    """Reads one domain's files with Pillow, and applies DomainBed's transform."""

    def __init__(self, domain: Domain, hparams: Hparams, augment: bool) -> None:
        self.domain, self.hparams, self.augment = domain, hparams, augment

    @cached_property
    def transform(self) -> Callable[[Image.Image], Tensor]:
        from torchvision import transforms  # slow to import, and training does not need it

        side = self.hparams["image_size"]
        steps = [transforms.Resize((side, side))]
        if self.augment:
            steps = [
                transforms.RandomResizedCrop(side, CROP_AREA, CROP_RATIO),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(*[JITTER] * 4),
                transforms.RandomGrayscale(GRAYSCALE_PROBABILITY),
            ]
        normalize = transforms.Normalize(self.hparams["pixel_mean"], self.hparams["pixel_std"])
        return transforms.Compose([*steps, transforms.ToTensor(), normalize])

    def __len__(self) -> int:
        return len(self.domain)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        with truncated_files(allowed=True):
            image = open_rgb(self.domain.file(position), self.hparams.get("pixel_range"))
        return self.transform(image), int(self.domain.labels[position])
