"""xlvin's default SB3 features extractor, and an adapter from a custom extractor to the planner's encoder."""

from typing import Any, cast

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from xlvin.planning.data.observations import get_subspaces, is_image, split_into_dict
from xlvin.planning.encoders.images import Convolutions
from xlvin.planning.encoders.vectors import Encoder

IMAGE_FEATURE_COUNT = 128


class SpaceExtractor(BaseFeaturesExtractor):
    """A features extractor for any supported space. Saved models pickle the class by this module's path.

    Like SB3's `CombinedExtractor`, it applies a CNN to each image, flattens the other entries, and concatenates the
    results. It also accepts images that are too small for `NatureCNN`.

    :param observation_space: A `Dict`, or any other supported space, which is treated as a single entry.
    """

    def __init__(self, observation_space: spaces.Space) -> None:
        subspaces = get_subspaces(observation_space)
        feature_counts = [
            IMAGE_FEATURE_COUNT if is_image(space) else get_flattened_obs_dim(space) for space in subspaces
        ]
        super().__init__(observation_space, sum(feature_counts))
        self.dict_keys = list(observation_space) if isinstance(observation_space, spaces.Dict) else []
        self.parts = nn.ModuleList(  # one extractor per entry
            _ImageExtractor(cast(spaces.Box, space)) if is_image(space) else nn.Flatten() for space in subspaces
        )

    def forward(self, observations: Any) -> Tensor:
        """Return the features of preprocessed `observations`, shape [batch_size, features_dim]."""
        inputs = [observations[key] for key in self.dict_keys] or [observations]
        return torch.cat([extractor(entry) for extractor, entry in zip(self.parts, inputs, strict=True)], 1)


class _ImageExtractor(nn.Module):
    """A CNN followed by a linear layer with `IMAGE_FEATURE_COUNT` outputs."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.convolutions = Convolutions(space)
        self.layer = nn.Linear(self.convolutions.size, IMAGE_FEATURE_COUNT)

    def forward(self, images: Tensor) -> Tensor:
        channels_first_images = self.convolutions.to_channels_first(
            images
        )  # also merges a frame stack into the channels
        return self.layer(self.convolutions(channels_first_images)).relu()


class ExtractorEncoder(Encoder):
    """An adapter that makes a custom SB3 features extractor the first stage of the planner's encoder.

    :param extractor: The features extractor.
    :param observation_space: The space of the observations to encode.
    :param normalize_images: Whether to divide images by 255, as in SB3.
    """

    learned = True  # marks a trainable embedding, which needs the contrastive loss to prevent collapse

    def __init__(
        self, extractor: BaseFeaturesExtractor, observation_space: spaces.Space, normalize_images: bool
    ) -> None:
        super().__init__()
        self.size = extractor.features_dim
        self.extractor = extractor
        self.observation_space = observation_space
        self.normalize_images = normalize_images

    def forward(self, observations: Tensor) -> Tensor:
        """Return features, shape [batch_size, size]. In `observations`, the entries of a `Dict` are concatenated."""
        space = self.observation_space
        sb3_observations = split_into_dict(observations, space)
        inputs = preprocess_observations(sb3_observations, space, self.normalize_images, observations.dtype)
        return self.extractor(inputs)


def is_custom_extractor(extractor_class: type) -> bool:
    """Return whether `extractor_class` is neither of the default features extractors."""
    return extractor_class not in (FlattenExtractor, SpaceExtractor)


def preprocess_observations(
    observations: PyTorchObs, space: spaces.Space, normalize_images: bool, dtype: torch.dtype
) -> PyTorchObs:
    """Apply SB3's `preprocess_obs`, which always returns float32, and cast the result to `dtype`."""
    inputs = preprocess_obs(observations, space, normalize_images)
    return {key: entry.to(dtype) for key, entry in inputs.items()} if isinstance(inputs, dict) else inputs.to(dtype)
