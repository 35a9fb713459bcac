import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from xlvin.planning import plan_cache
from xlvin.planning.graphs.search import Plan
from xlvin.planning.plan_cache import PlanCache


def run_cached_plans(batches):
    """Assert that a cache returns the right plan for each batch, and return the observations that it planned."""
    cache, planned_observations = PlanCache(), []

    def compute_plan(observations):
        planned_observations.extend(observations.tolist())
        return Plan(2 * observations, -observations)

    for batch in map(torch.tensor, batches):
        torch.testing.assert_close(cache(batch, compute_plan), Plan(2 * batch, -batch))
    return planned_observations


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, unique=True), min_size=1, max_size=5))
def test_each_observation_is_planned_once(batches):
    assert sorted(run_cached_plans(batches)) == sorted(set().union(*batches))


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_PLANS", 2), ("MAX_FLOATS", 4)])
def test_cache_is_cleared_above_its_limit(monkeypatch, limit_name, limit):
    monkeypatch.setattr(plan_cache, limit_name, limit)
    assert run_cached_plans([[0, 1], [0, 2], [0]]) == [0, 1, 2, 0]
