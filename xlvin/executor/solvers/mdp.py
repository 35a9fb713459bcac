"""Solve an MDP by value iteration. A *processor* computes each Bellman backup, with a network or exactly."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from xlvin.errors import ConvergenceError
from xlvin.executor.processor import Processor, get_rounding_error
from xlvin.executor.solvers.mdp_input import read_mdp
from xlvin.executor.solvers.value_iteration import CONVERGENCE_CHECK_INTERVAL, ValueIteration, get_min_reward_magnitude
from xlvin.threads import limit_to_one_thread
from xlvin.validation import validate_int, validate_probability

MIN_CHANGE_THRESHOLD = 1e-13  # relative; rounding alone can sustain smaller changes
UNDISCOUNTED_STEP_BUDGET = 100_000  # replaces the contraction bound of `_compute_step_limit` at gamma = 1


@dataclass(frozen=True)
class Solution:
    """The solution of an MDP with S states and A actions.

    :param values: [S], the optimal state values.
    :param policy: [S], an optimal action in each state.
    :param action_values: [S, A], the optimal Q-values.
    :param steps: The number of Bellman backups that were run.
    :param trace: [steps + 1, S], the initial values followed by the values after each step, or None if not recorded.
    """

    values: np.ndarray
    policy: np.ndarray
    action_values: np.ndarray
    steps: int
    trace: np.ndarray | None


@torch.no_grad()
@np.errstate(over="ignore")  # overflowing state values raise ConvergenceError; a suboptimal Q-value may overflow safely
@limit_to_one_thread
def solve_mdp(
    processor: Processor,
    transitions: Iterable[Any],
    rewards: Any,
    gamma: float,
    *,
    tolerance: float = 1e-9,
    max_steps: int | None = None,
    record: bool = False,
) -> Solution:
    """Implement `Executor.solve_mdp` for any `processor`. That method documents the other arguments and exceptions."""
    gamma = validate_probability("gamma", gamma)
    tolerance = validate_probability("tolerance", tolerance)
    discounted_transitions, rewards = read_mdp(transitions, rewards, gamma)
    # A change of `tolerance * (1 - gamma)` in one step bounds the remaining error by `tolerance`.
    change_threshold = max(tolerance * (1 - gamma), MIN_CHANGE_THRESHOLD)
    if gamma == 1:  # with no contraction, the rounding error of the network changes the values in every step
        change_threshold = max(change_threshold, min(processor.error, get_rounding_error(torch.float32)))
    if max_steps is None:
        max_steps = _compute_step_limit(rewards, gamma, change_threshold)
    else:
        max_steps = validate_int("max_steps", max_steps)
    iteration = ValueIteration(
        processor.copy_for_solver(), discounted_transitions, gamma, change_threshold, max_steps, record
    )
    has_converged = iteration.run_until_converged(rewards)
    policy = iteration.select_policy() if has_converged else None
    if policy is None:
        # At gamma = 1, the optimal t-step return can collect a reward whose later penalty lies beyond the horizon.
        # Restart from a lower bound, the values with positive rewards clipped to 0. From there the values increase to
        # the optimal return among policies that terminate.
        iteration.reset_values()
        if iteration.run_until_converged(rewards.clip(max=0)) and iteration.run_until_converged(rewards):
            policy = iteration.select_policy()
    if policy is None:
        raise ConvergenceError("No policy attains the values at gamma=1. Add a terminal state or reduce gamma.")
    trace = np.stack(iteration.trace) if record else None
    return Solution(iteration.values, policy, iteration.action_values, iteration.step_count, trace)


def _compute_step_limit(rewards: np.ndarray, gamma: float, change_threshold: float) -> int:
    """Return the default step limit: twice the sum of the contraction bound, the state count and the check interval.

    The contraction bound is the number of steps that discount the largest reward magnitude to `change_threshold` times
    the smallest.
    """
    log_reward_ratio = math.log(np.abs(rewards).max() or 1) - math.log(get_min_reward_magnitude(rewards))
    contraction_steps = (
        UNDISCOUNTED_STEP_BUDGET
        if gamma == 1
        else (math.log(change_threshold) - log_reward_ratio) / math.log(max(gamma, 0.5))
    )
    return 2 * (math.ceil(contraction_steps) + len(rewards) + CONVERGENCE_CHECK_INTERVAL)
