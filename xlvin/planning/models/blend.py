"""The weight that the world model gets against the critic, measured on transitions that neither was trained on."""

from typing import Any

import torch
from torch import Tensor, nn

COEFFICIENT_GAIN = 1.25  # the coefficient measures one step, and undervalues the faster propagation of several
HALF_LIFE = 500  # transitions, after which a measurement has half its weight


class ModelBlend(nn.Module):
    """The weighted least-squares fit of w in `observed backup = (1 - w) * Q + w * model backup`.

    It is near 1 where the model corrects the critic, and near 0 where the model is wrong, as with hard contacts. Noise
    in the env's transitions is uncorrelated with the prediction, so it does not lower the weight.

    :ivar weight: w times `COEFFICIENT_GAIN`, within the bounds of the latest `update`.
    """

    moments: Tensor  # [2], decayed weighted sums of the observed and of the predicted TD errors
    saved_weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = 0.5
        self.register_buffer("moments", torch.zeros(2))
        self.register_buffer("saved_weight", torch.tensor(self.weight))
        self.register_load_state_dict_post_hook(_read_saved_weight)

    def update(self, observed_errors: Tensor, predicted_errors: Tensor, minimum: float, maximum: float) -> None:
        """Add the critic's TD errors on new transitions, [N], and the model's predictions of them."""
        # Weights that depend only on the prediction keep the estimate unbiased, and limit the influence of outliers.
        weights = predicted_errors / (predicted_errors.abs() + predicted_errors.abs().mean()).clamp(min=1e-30)
        new_moments = torch.stack([observed_errors, predicted_errors]) @ weights
        self.moments.mul_(0.5 ** (len(observed_errors) / HALF_LIFE)).add_(new_moments)
        weight = COEFFICIENT_GAIN * self.moments[0] / self.moments[1]
        self.saved_weight.copy_(weight.nan_to_num(maximum).clamp(minimum, maximum))
        self.weight = float(self.saved_weight)


def _read_saved_weight(blend: ModelBlend, _incompatible_keys: Any) -> None:
    blend.weight = float(blend.saved_weight)
