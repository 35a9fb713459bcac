"""The encoders of images, frame stacks, and `Dict` spaces that contain them."""

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from xlvin.planning.data.observations import (
    get_image_shape,
    get_subspaces,
    has_trailing_channels,
    is_image,
    split_entries,
)
from xlvin.planning.data.training_data import Batch
from xlvin.planning.encoders.vectors import Encoder, make_vector_encoder

FILTER_COUNT = 16  # of the first layer; later layers have twice as many
FIRST_OUTPUT_SIDE = 20  # the approximate side of the first layer's output
MAX_OUTPUT_SIDE = 12  # of the last layer's output
STATISTICS_IMAGE_COUNT = 256


class Convolutions(nn.Module):
    """A CNN whose number of layers grows with the image size. `size` is its number of output features."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.has_trailing_channels, self.shape = has_trailing_channels(space), get_image_shape(space)
        channels, *sides = self.shape
        self.layers = nn.ModuleList()
        while max(sides) > MAX_OUTPUT_SIDE:
            strides = [
                1 if side <= MAX_OUTPUT_SIDE else 2 if self.layers else max(side // FIRST_OUTPUT_SIDE, 2)
                for side in sides
            ]
            kernel = tuple(min(max(2 * stride, 3), side) for stride, side in zip(strides, sides, strict=True))
            filters = 2 * FILTER_COUNT if self.layers else FILTER_COUNT
            padding = tuple(stride // 2 or 1 for stride in strides)
            self.layers.append(nn.Conv2d(channels, filters, kernel, tuple(strides), padding))  # type: ignore[arg-type]
            sides = [(s + 2 * p - k) // t + 1 for s, p, k, t in zip(sides, padding, kernel, strides, strict=True)]
            channels = filters
        if not self.layers:
            self.layers.append(nn.Conv2d(channels, FILTER_COUNT, 3))
            channels, sides = FILTER_COUNT, [side - 2 for side in sides]
        self.size = channels * sides[0] * sides[1]

    def to_channels_first(self, images: Tensor) -> Tensor:
        """Return `images` as [B, channels, rows, columns], with the frames of a stack as further channels."""
        return (images.movedim(-1, -3) if self.has_trailing_channels else images).reshape(-1, *self.shape)

    def forward(self, images: Tensor) -> Tensor:
        """Return the features of channels-first `images`, [B, size]."""
        for layer in self.layers:
            images = layer(images).relu_()
        return images.movedim(1, -1).flatten(1)


class ImageEncoder(Encoder):
    """CNN features of an image that is scaled so that its background is 0 and its largest contrast is 1."""

    learned = True
    background: Tensor  # [channels, 1, 1]
    gain: Tensor
    measured: Tensor  # whether `background` and `gain` come from data instead of the space's bounds

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.convolutions = Convolutions(space)
        self.size = self.convolutions.size
        low, high = (float(space.low.min()), float(space.high.max())) if space.is_bounded() else (0.0, 1.0)
        self.register_buffer("background", torch.full((self.convolutions.shape[0], 1, 1), low))
        self.register_buffer("gain", torch.tensor(1 / (high - low or 1)))
        self.register_buffer("measured", torch.tensor(False))

    def update_statistics(self, sample: Batch) -> None:
        """Set the statistics only once, because new ones would shift the latent under the trained networks."""
        images = self.convolutions.to_channels_first(sample.observations[:STATISTICS_IMAGE_COUNT])
        if not self.measured and images.amax() > images.amin():
            self.background.copy_(images.transpose(0, 1).flatten(1).median(1).values.view(-1, 1, 1))
            self.gain.copy_(1 / ((images - self.background).abs().amax() or images.amax() - images.amin()))
            self.measured.fill_(True)

    def forward(self, observations: Tensor) -> Tensor:
        images = self.convolutions.to_channels_first(observations.to(self.gain.dtype))
        return self.convolutions((images - self.background).mul_(self.gain))


class EntryEncoders(Encoder):
    """The concatenated features of each entry of an observation."""

    learned = True

    def __init__(self, space: spaces.Space, has_statistics: bool) -> None:
        super().__init__()
        self.space = space
        parts = [
            ImageEncoder(entry)
            if isinstance(entry, spaces.Box) and is_image(entry)
            else make_vector_encoder(entry, has_statistics)
            for entry in get_subspaces(space)
        ]
        self.parts, self.size = nn.ModuleList(parts), sum(part.size for part in parts)

    def update_statistics(self, sample: Batch) -> None:
        entries = split_entries(sample.observations, self.space), split_entries(sample.successors, self.space)
        for part, observations, successors in zip(self.parts, *entries, strict=True):
            part.update_statistics(sample._replace(observations=observations, successors=successors))  # type: ignore[operator]

    def forward(self, observations: Tensor) -> Tensor:
        if not isinstance(self.space, spaces.Dict):
            return self.parts[0](observations)
        entries = split_entries(observations, self.space)
        return torch.cat([part(entry) for part, entry in zip(self.parts, entries, strict=True)], 1)


class Projection(Encoder):
    """A learned linear latent of the many features of the encoder `first`."""

    learned = True

    def __init__(self, first: Encoder, size: int) -> None:
        super().__init__()
        self.size, self.first, self.layer = size, first, nn.Linear(first.size, size)

    def update_statistics(self, sample: Batch) -> None:
        self.first.update_statistics(sample)

    def forward(self, observations: Tensor) -> Tensor:
        return F.layer_norm(self.layer(self.first(observations)), (self.size,))
