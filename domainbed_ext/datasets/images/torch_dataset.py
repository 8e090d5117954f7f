"""A domain as a torch dataset, for DomainBed's own loop and for users' code."""

from collections.abc import Callable
from functools import cached_property, partial

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from domainbed_ext.datasets.images.decoding import open_rgb, truncated_files
from domainbed_ext.datasets.images.reading import Reading
from domainbed_ext.datasets.images.transform import CROP_RATIO, Augmentation
from domainbed_ext.datasets.index import Domain
from domainbed_ext.hparam import Hparams


class ImageFiles(Dataset[tuple[Tensor, int]]):
    """Reads one domain's files with Pillow, and applies the run's transform."""

    def __init__(self, domain: Domain, hparams: Hparams, augment: bool) -> None:
        self.domain, self.hparams, self.augment = domain, hparams, augment

    @cached_property
    def transform(self) -> Callable[[Image.Image], Tensor]:
        from torchvision import transforms  # slow to import, and training does not need it

        side, augmentation = self.hparams["image_size"], Augmentation.of(self.hparams)
        steps = [transforms.Resize((side, side))]
        if self.augment:
            steps = [
                partial(_random_crop, side=side, augmentation=augmentation),
                transforms.RandomHorizontalFlip(0.5 if augmentation.flip else 0),
                transforms.ColorJitter(*augmentation.jitter),
                transforms.RandomGrayscale(augmentation.grayscale),
            ]
        normalize = transforms.Normalize(self.hparams["pixel_mean"], self.hparams["pixel_std"])
        return transforms.Compose([*steps, transforms.ToTensor(), normalize])

    def __len__(self) -> int:
        return len(self.domain)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        with truncated_files(allowed=True):
            image = open_rgb(self.domain.file(position), Reading.of(self.hparams, self.domain.name))
        return self.transform(image), int(self.domain.labels[position])


def _random_crop(image: Image.Image, side: int, augmentation: Augmentation) -> Image.Image:
    from torchvision import transforms

    ratios = CROP_RATIO if augmentation.stretch else (image.width / image.height,) * 2
    return transforms.RandomResizedCrop(side, (augmentation.crop_area, 1.0), ratios)(image)
