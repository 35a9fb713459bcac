import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from xlvin.planning.models.blend import COEFFICIENT_GAIN, HALF_LIFE, ModelBlend


def compute_weight(observed_errors, predicted_errors, minimum=0.0, maximum=1.0):
    blend = ModelBlend()
    blend.update(observed_errors, predicted_errors, minimum, maximum)
    return blend.weight


def compute_coefficient(observed_errors, predicted_errors):
    """Return the regression coefficient, without the gain and the upper bound."""
    return compute_weight(observed_errors, predicted_errors, maximum=torch.inf) / COEFFICIENT_GAIN


@given(st.integers(-20, 20))
def test_perfect_model_has_weight_one_at_any_scale(exponent):
    errors = torch.tensor([1.0, -2.0, 0.5]) * 10.0**exponent
    assert compute_weight(errors, errors) == pytest.approx(1)
    assert compute_coefficient(errors, errors) == pytest.approx(1)


def test_uncorrelated_model_has_low_weight():
    assert compute_weight(torch.randn(5000), torch.randn(5000)) < 0.05


def test_model_error_with_variance_of_signal_halves_weight():
    errors = torch.randn(20_000)
    assert compute_coefficient(errors, errors + torch.randn(20_000)) == pytest.approx(0.5, abs=0.03)


def test_env_noise_does_not_lower_weight():
    errors = torch.randn(20_000)
    assert compute_coefficient(errors + 2 * torch.randn(20_000), errors) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("observed", "predicted", "expected"), [(-1.0, 1.0, 0.1), (3.0, 1.0, 0.85), (1.0, 0.0, 0.85)])
def test_weight_is_clamped(observed, predicted, expected):
    assert compute_weight(torch.tensor([observed]), torch.tensor([predicted]), 0.1, 0.85) == pytest.approx(expected)


def test_earlier_measurements_decay_and_survive_save_and_load():
    blend, loaded_blend, errors, file = ModelBlend(), ModelBlend(), torch.ones(HALF_LIFE), io.BytesIO()
    blend.update(errors, errors, 0, 1)
    torch.save(blend.state_dict(), file)
    file.seek(0)
    loaded_blend.load_state_dict(torch.load(file))
    assert loaded_blend.weight == blend.weight == 1
    loaded_blend.update(0 * errors, errors, 0, 1)
    assert loaded_blend.weight == pytest.approx(COEFFICIENT_GAIN * 0.5 / (0.5 + 1))
