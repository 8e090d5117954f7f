"""The two small networks, both trained from scratch."""

from collections.abc import Sequence

from torch import Tensor, nn


class ConvNet(nn.Module):
    """The Digits-DG network: four blocks of 3x3 convolution, ReLU and 2x2 max-pool."""

    STAGES = ("blocks.0", "blocks.1", "blocks.2", "blocks.3")

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for channels in (input_shape[0], 64, 64, 64):
            convolution = nn.Conv2d(channels, 64, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight)
            # Pooling commutes with ReLU, and leaves it a quarter of the work.
            self.blocks.append(nn.Sequential(convolution, nn.MaxPool2d(2), nn.ReLU()))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x).flatten(1)


class MnistCnn(nn.Module):
    """DomainBed's architecture for 28 px images."""

    STAGES = ConvNet.STAGES

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for inputs, outputs, stride in ((input_shape[0], 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
            self.blocks.append(nn.Sequential(convolution, nn.ReLU(), nn.GroupNorm(8, outputs)))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x).mean((2, 3))
