"""A domain as a torch dataset, one image at a time: for DomainBed's own loop, and for users' code."""

from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms

from domainbed_ext.datasets.decoding import open_rgb, truncated_files
from domainbed_ext.datasets.index import Domain
from domainbed_ext.hparam import Hparams
from domainbed_ext.pipeline import augment as recipe


class ImageFiles(Dataset[tuple[Tensor, int]]):
    def __init__(self, domain: Domain, hparams: Hparams, augment: bool) -> None:
        self.domain = domain
        side = hparams["image_size"]
        steps = [transforms.Resize((side, side))]
        if augment:
            steps = [
                transforms.RandomResizedCrop(side, recipe.CROP_AREA, recipe.CROP_RATIO),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(*[recipe.JITTER] * 4),
                transforms.RandomGrayscale(recipe.GRAYSCALE_PROBABILITY),
            ]
        normalize = transforms.Normalize(hparams["pixel_mean"], hparams["pixel_std"])
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), normalize])

    def __len__(self) -> int:
        return len(self.domain)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        with truncated_files(allowed=True):
            image = open_rgb(self.domain.file(position))
        return self.transform(image), int(self.domain.labels[position])
