import numpy as np
import pytest
from gymnasium import spaces
from helpers import CORRIDOR_VALUES, compute_action_values, fit_planner, make_corridor_transitions
from hypothesis import given, settings
from hypothesis import strategies as st

from xlvin.errors import InputError
from xlvin.planning.data.buffer import Transitions
from xlvin.planning.graphs import table_search


@settings(max_examples=20)
@given(st.integers(0, 99), st.integers(1, 5), st.sampled_from([0.01, 1, 1000]))
def test_values_match_value_iteration_on_empirical_mdp(seed, state_count, scale):
    rng, pairs = np.random.default_rng(seed), np.tile(np.arange(2 * state_count), 4)
    rewards, terminated = scale * rng.normal(size=len(pairs)), rng.random(len(pairs)) < 0.2
    next_states = rng.integers(state_count, size=len(pairs))
    transitions = Transitions(pairs // 2 * 3, pairs % 2, rewards, next_states * 3, terminated)
    planner, _ = fit_planner(spaces.Discrete(3 * state_count), transitions)
    expected = np.zeros((state_count, 2))
    for _ in range(200):
        expected = (rewards + 0.9 * ~terminated * expected.max(1)[next_states]).reshape(4, state_count, 2).mean(0)
    np.testing.assert_allclose(compute_action_values(planner, 3 * np.arange(state_count)), expected, atol=0.02 * scale)


def test_only_exploration_policy_selects_untried_action():
    transitions = make_corridor_transitions()
    is_kept = (transitions.observations > 0) | (transitions.actions == 1)  # action 0 is untried in state 0
    planner, metrics = fit_planner(spaces.Discrete(9), Transitions(*(column[is_kept] for column in transitions)))
    assert metrics["untried_share"] == 1 / 16
    assert compute_action_values(planner, np.arange(8)).argmax(1).tolist() == [1] * 8
    assert compute_action_values(planner, np.arange(8), optimistic=True).argmax(1).tolist() == [0] * 8


def test_random_executor_gives_wrong_values():
    planner, _ = fit_planner(spaces.Discrete(9), make_corridor_transitions(), executor="random")
    assert np.abs(compute_action_values(planner, np.arange(8))[:, 1] - CORRIDOR_VALUES).max() > 0.3


def test_pair_count_is_limited(monkeypatch):
    monkeypatch.setattr(table_search, "MAX_PAIRS", 10)
    with pytest.raises(InputError, match="8 states with 2 actions each, above the limit"):
        fit_planner(spaces.Discrete(9), make_corridor_transitions())
