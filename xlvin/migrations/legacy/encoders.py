"""The encoders that only legacy planners have."""

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from xlvin.planning.data.observations import get_image_shape, get_subspaces, is_image
from xlvin.planning.encoders.images import EntryEncoders, ImageEncoder
from xlvin.planning.encoders.vectors import Encoder, make_vector_encoder

MAX_EGOCENTRIC_IMAGE_SIDE = 12
CROP_RADIUS = 4  # pixels
CNN_FEATURE_WEIGHT = 0.1  # relative to the egocentric features


class LatticeEncoder(Encoder):
    """A hash of the lattice point that is nearest to an observation, as a state index for `TableSearch`."""

    learned = False
    size = 1
    origin: Tensor
    gain: Tensor  # the inverse of the lattice spacing
    hash_coefficients: Tensor

    def __init__(self, element_count: int) -> None:
        super().__init__()
        self.register_buffer("origin", torch.zeros(element_count))
        self.register_buffer("gain", torch.zeros(element_count))
        self.register_buffer("hash_coefficients", torch.zeros(element_count, dtype=torch.long))

    def forward(self, observations: Tensor) -> Tensor:
        coordinates = ((observations.flatten(1) - self.origin) * self.gain).round().long()
        return (coordinates * self.hash_coefficients).sum(1, keepdim=True)


class EgocentricImageEncoder(ImageEncoder):
    """The CNN features of a small image, a crop that is centered on the agent, and the agent's one-hot position."""

    agent_channel: Tensor  # its largest magnitude marks the agent; -1 sets the crop and the position to 0
    crop_weights: Tensor  # [crop side, crop side]

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        channel_count, row_count, column_count = self.convolutions.shape
        self.crop_side = 2 * CROP_RADIUS + 1
        self.size += channel_count * self.crop_side**2 + row_count + column_count
        self.register_buffer("agent_channel", torch.tensor(-1))
        self.register_buffer("crop_weights", torch.ones(self.crop_side, self.crop_side))

    def forward(self, observations: Tensor) -> Tensor:
        images = (self.convolutions.to_channels_first(observations) - self.background) * self.gain
        _, row_count, column_count = self.convolutions.shape
        pixel_indices = images[:, self.agent_channel].abs().flatten(1).argmax(1)
        rows, columns = pixel_indices // column_count, pixel_indices % column_count
        windows = F.pad(images, (CROP_RADIUS,) * 4).unfold(2, self.crop_side, 1).unfold(3, self.crop_side, 1)
        crops = (windows[torch.arange(images.shape[0]), :, rows, columns] * self.crop_weights).flatten(1)
        features = torch.cat([crops, F.one_hot(rows, row_count), F.one_hot(columns, column_count)], 1)
        return torch.cat([CNN_FEATURE_WEIGHT * self.convolutions(images), features * (self.agent_channel >= 0)], 1)


class LegacyEntryEncoders(EntryEncoders):
    """`EntryEncoders` that add egocentric features to small images, and standardize only `Box` entries."""

    def __init__(self, space: spaces.Space) -> None:
        Encoder.__init__(self)
        parts = [_make_entry_encoder(entry) for entry in get_subspaces(space)]
        self.space, self.parts, self.size = space, nn.ModuleList(parts), sum(part.size for part in parts)


def _make_entry_encoder(space: spaces.Space) -> Encoder:
    if not (isinstance(space, spaces.Box) and is_image(space)):
        return make_vector_encoder(space, has_statistics=isinstance(space, spaces.Box))
    is_small = max(get_image_shape(space)[1:]) <= MAX_EGOCENTRIC_IMAGE_SIDE
    return EgocentricImageEncoder(space) if is_small else ImageEncoder(space)
