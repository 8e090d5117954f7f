"""DomainBed's datasets that are made in memory, from the run's seed. torch is imported only to build one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from domainbed_ext.datasets.base import MultipleDomainDataset, data_folder
from domainbed_ext.datasets.benchmarks.base import how_to_download
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams

if TYPE_CHECKING:
    from torch import Tensor


class _InMemory(MultipleDomainDataset):
    """A dataset that is made from the run's seed."""

    def fingerprint(self, root: str | None) -> str:
        """Returns the class name, since the run's seed alone decides the data."""
        return type(self).__name__


class _Noise(_InMemory):
    """Random images with random labels, for debugging."""

    ENVIRONMENTS = ["0", "1", "2"]

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        import torch
        from torch.utils.data import TensorDataset

        self.input_shape, self.num_classes = self.INPUT_SHAPE, 2
        self.datasets = [
            TensorDataset(torch.randn(16, *self.input_shape), torch.randint(2, (16,))) for _ in self.ENVIRONMENTS
        ]


class Debug28(_Noise):
    INPUT_SHAPE = (3, 28, 28)


class Debug224(_Noise):
    INPUT_SHAPE = (3, 224, 224)


class _DividedMnist(_InMemory):
    """All of MNIST, shuffled and divided among the domains."""

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        import torch
        from torch.utils.data import TensorDataset

        images, digits = _read_mnist(root, type(self).__name__)
        order = torch.randperm(len(images))
        count = len(self.ENVIRONMENTS)
        self.input_shape = self.INPUT_SHAPE
        self.datasets = [
            TensorDataset(*self.make_domain(env, images[order[env::count]] / 255, digits[order[env::count]]))
            for env in range(count)
        ]

    def make_domain(self, env: int, images: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns one domain's inputs and labels, given its share of the images and their digits."""
        raise NotImplementedError


class ColoredMNIST(_DividedMnist):
    """Asks whether a digit is under 5. A quarter of the labels are wrong, and the colour follows or opposes them."""

    ENVIRONMENTS = ["+90%", "+80%", "-90%"]
    INPUT_SHAPE = (2, 28, 28)
    num_classes = 2

    def make_domain(self, env: int, images: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
        import torch

        labels = (digits < 5) ^ (torch.rand(len(digits)) < 0.25)
        colour_flip_probability = (0.1, 0.2, 0.9)[env]
        is_green = labels ^ (torch.rand(len(digits)) < colour_flip_probability)
        colours = torch.stack([~is_green, is_green], dim=1)
        return images[:, None] * colours[..., None, None], labels.long()


class RotatedMNIST(_DividedMnist):
    """MNIST, in which each domain is rotated by the degrees of its name."""

    ENVIRONMENTS = ["0", "15", "30", "45", "60", "75"]
    INPUT_SHAPE = (1, 28, 28)
    num_classes = 10

    def make_domain(self, env: int, images: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
        from torchvision.transforms import InterpolationMode, functional

        return functional.rotate(images[:, None], int(self.ENVIRONMENTS[env]), InterpolationMode.BILINEAR), digits


def _read_mnist(root: str | None, dataset: str) -> tuple[Tensor, Tensor]:
    import torch
    from torchvision.datasets import MNIST

    folder = data_folder(root, dataset)
    # DomainBed's train keeps MNIST in the first place, and its download in the second.
    for home in (folder, folder / "MNIST"):
        if (home / "MNIST" / "raw" / "t10k-labels-idx1-ubyte").is_file():
            halves = [MNIST(home, train=train) for train in (True, False)]
            return torch.cat([half.data for half in halves]), torch.cat([half.targets for half in halves])
    raise UserError(f"MNIST is not in {folder / 'MNIST' / 'raw'}. {how_to_download([dataset], folder)}")
