import itertools

import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

from xlvin.planning.data.training_data import Batch
from xlvin.planning.encoders.vectors import IndexEncoder, Standardizer, make_vector_encoder

FEATURES = [[1.0, -4.0], [7.0, 0.0]]  # the means are 4 and -2, and the standard deviations 3 and 2
STANDARD_SCORES = torch.tensor([[-1.0, -1.0], [1.0, 1.0]])


def fit_standardizer(observations):
    encoder = Standardizer(observations.shape[1])
    encoder.update_statistics(Batch(observations, None, None, observations, None))
    return encoder


@given(st.integers(-30, 30), st.floats(-100, 100), st.sampled_from([torch.float32, torch.float64]))
@example(-30, 0, torch.float32)
@example(30, 100, torch.float32)
def test_standardizer_is_invariant_to_scale_and_offset(exponent, offset, dtype):
    observations = (torch.tensor(FEATURES, dtype=dtype) + offset) * 10.0**exponent
    torch.testing.assert_close(fit_standardizer(observations)(observations), STANDARD_SCORES, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9 + 37, 0.01), (-1e12, 1), (1, 1e-9)])
def test_standardizer_resolves_float64_features_with_large_offset_after_load(offset, scale):
    observations = offset + scale * torch.tensor(FEATURES, dtype=torch.float64)
    assert len(observations.float().unique()) == 1
    encoder = Standardizer(2)
    encoder.load_state_dict(fit_standardizer(observations).state_dict())
    torch.testing.assert_close(encoder(observations), STANDARD_SCORES, atol=1e-3, rtol=0)


def test_standardizer_maps_constant_feature_to_zero():
    encoder = fit_standardizer(torch.tensor([[0.0, 500.1]] * 9))
    assert encoder(torch.tensor([1.0, 1000.0])).tolist() == [[0, 0]]


def test_standardizer_limits_standard_score_of_rare_value():
    observations = (torch.arange(10_000) == 0).float().unsqueeze(1)
    assert float(fit_standardizer(observations)(observations).max()) == pytest.approx(10)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_index_encoder_is_bijective(category_counts):
    observations = torch.tensor(list(itertools.product(*map(range, category_counts))), dtype=torch.float32)
    indices = IndexEncoder(spaces.MultiDiscrete(category_counts))(observations)
    assert sorted(indices[:, 0].tolist()) == list(range(len(observations)))


def test_index_encoder_combines_dict_entries():
    encoder = IndexEncoder(spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiBinary(2)))
    assert encoder(torch.tensor([[2.0, 0, 1], [1, 1, 0]])).tolist() == [[2 + 6], [1 + 3]]


def test_vector_encoder_expands_categories_to_one_hot():
    encoder = make_vector_encoder(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-9, 9, (1,))), has_statistics=True)
    assert encoder(torch.tensor([[2.0, -5]])).tolist() == [[0, 0, 1, -5]]
