import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from xlvin.planning.grid.forest import Forest, Question


def noise(rng, count):
    return np.concatenate([255 * (rng.random((count, 6)) < 0.3), rng.integers(256, size=(count, 6))], 1).astype(
        np.uint8
    )


def grow(features, *targets):
    return Forest.grow(Question(features, each, np.full(features.shape[1], 3.0)) for each in targets)


@given(st.integers(0, 999), st.permutations(range(6)), st.sampled_from([1e-6, 1, -1e6]))
def test_a_rule_among_noise_is_learned_exactly(seed, order, scale):
    def rule(features):
        return scale * ((features[:, order[0]] > 0) & (features[:, order[1]] == 0))

    rng = np.random.default_rng(seed)
    seen, unseen = noise(rng, 500), noise(rng, 500)
    forest = grow(seen, rule(seen))
    np.testing.assert_allclose(forest(unseen)[:, 0], rule(unseen))
    assert set(forest.features_in_use()) == set(order[:2])


def test_chance_is_left_as_a_probability():
    rng = np.random.default_rng(0)
    forest = grow(noise(rng, 2000), *(rng.random((20, 2000)) < 0.2), rng.normal(size=2000))
    assert len(forest.features_in_use()) == 0
    np.testing.assert_allclose(forest(noise(rng, 1))[0], [0.2] * 20 + [0], atol=0.05)


def test_a_threshold_lies_in_the_middle_of_the_gap():
    forest = grow(np.uint8([[0], [200]] * 20), np.array([0, 1] * 20))
    assert forest(np.uint8([[90], [110]])).tolist() == [[0], [1]]


def test_a_rare_value_between_two_common_ones_is_found():
    features = np.uint8([0] * 100 + [255] * 100 + [128] * 6)[:, None]
    assert grow(features, features[:, 0] == 128)(np.uint8([[0], [128], [255]])).tolist() == [[0], [1], [0]]


def test_no_examples_give_zero():
    assert grow(np.zeros((0, 3), np.uint8), np.zeros(0))(np.zeros((2, 3), np.uint8)).tolist() == [[0], [0]]
