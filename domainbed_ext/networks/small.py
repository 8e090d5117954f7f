"""The two small networks, which are trained from scratch."""

from collections.abc import Sequence

from torch import Tensor, nn


class _FourBlocks(nn.Module):
    """A network of four stages, with the two halves that timm's networks have."""

    STAGES = ("blocks.0", "blocks.1", "blocks.2", "blocks.3")
    blocks: nn.Sequential

    def forward_features(self, x: Tensor) -> Tensor:
        return self.blocks(x)

    def forward_head(self, maps: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class ConvNet(_FourBlocks):
    """The Digits-DG network: four blocks of 3x3 convolution, ReLU and 2x2 max-pool."""

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for channels in (input_shape[0], 64, 64, 64):
            convolution = nn.Conv2d(channels, 64, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight)
            # Pooling commutes with ReLU, and leaves it a quarter of the work.
            self.blocks.append(nn.Sequential(convolution, nn.MaxPool2d(2), nn.ReLU()))

    def forward_head(self, maps: Tensor) -> Tensor:
        return maps.flatten(1)


class MnistCnn(_FourBlocks):
    """DomainBed's architecture for 28 px images."""

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for inputs, outputs, stride in ((input_shape[0], 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
            self.blocks.append(nn.Sequential(convolution, nn.ReLU(), nn.GroupNorm(8, outputs)))

    def forward_head(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3))
