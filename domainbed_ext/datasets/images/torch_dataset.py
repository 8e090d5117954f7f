"""A domain as a torch dataset, one image at a time: for DomainBed's own loop, and for users' code."""

from collections.abc import Callable
from functools import cached_property

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from domainbed_ext.datasets.images import transform as recipe
from domainbed_ext.datasets.images.decoding import open_rgb, truncated_files
from domainbed_ext.datasets.index import Domain
from domainbed_ext.hparam import Hparams


class ImageFiles(Dataset[tuple[Tensor, int]]):
    def __init__(self, domain: Domain, hparams: Hparams, augment: bool) -> None:
        self.domain, self.hparams, self.augment = domain, hparams, augment

    @cached_property
    def transform(self) -> Callable[[Image.Image], Tensor]:
        from torchvision import transforms  # seconds to import, and our own loop never comes here

        side = self.hparams["image_size"]
        steps = [transforms.Resize((side, side))]
        if self.augment:
            steps = [
                transforms.RandomResizedCrop(side, recipe.CROP_AREA, recipe.CROP_RATIO),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(*[recipe.JITTER] * 4),
                transforms.RandomGrayscale(recipe.GRAYSCALE_PROBABILITY),
            ]
        normalize = transforms.Normalize(self.hparams["pixel_mean"], self.hparams["pixel_std"])
        return transforms.Compose([*steps, transforms.ToTensor(), normalize])

    def __len__(self) -> int:
        return len(self.domain)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        with truncated_files(allowed=True):
            image = open_rgb(self.domain.file(position), self.hparams.get("pixel_range"))
        return self.transform(image), int(self.domain.labels[position])
