"""The time of `XLVINPolicy` by search tree size, compared with `MlpPolicy`.

The policy is configured as under PPO without `WorldModelCallback`, where the RL loss backpropagates through the tree.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from benchmarks.harness import Measurements
from benchmarks.speed.timing import Comparison, Operation, serialize_timings, time_comparison
from xlvin import XLVINPolicy

FEATURE_COUNT = 8
BATCH_SIZE = 64
# The highest acceptable ratios to the time of `MlpPolicy`, by (action count, tree depth).
INFERENCE_TARGET_RATIOS = {(2, 2): 1.8, (4, 2): 1.9, (4, 4): 4.5, (18, 2): 2.7}
TRAINING_TARGET_RATIOS = {(2, 2): 2.5, (4, 2): 4.5, (4, 4): 70, (18, 2): 45}


def time_tree_policy() -> Measurements:
    """Time `predict`, a rollout step and a training pass for each tree size. Return the serialized timings."""
    comparisons = [
        *_generate_comparisons("`predict`", _make_predict_operation, INFERENCE_TARGET_RATIOS),
        *_generate_comparisons("Rollout forward pass", _make_rollout_operation, INFERENCE_TARGET_RATIOS),
        *_generate_comparisons(
            f"Training pass, batch size {BATCH_SIZE}", _make_training_operation, TRAINING_TARGET_RATIOS
        ),
    ]
    return serialize_timings(map(time_comparison, comparisons))


def _generate_comparisons(
    name: str, make_operation: Callable[[ActorCriticPolicy], Operation], target_ratios: dict[tuple[int, int], float]
) -> Iterator[Comparison]:
    """Yield a comparison of the operation on both policies for each (action count, tree depth) in `target_ratios`."""
    for (action_count, depth), target_ratio in target_ratios.items():
        policy_args = (spaces.Box(-5, 5, (FEATURE_COUNT,)), spaces.Discrete(action_count), lambda _: 1e-3)
        yield Comparison(
            f"{name}, {action_count} actions, depth {depth}",
            make_operation(XLVINPolicy(*policy_args, depth=depth)),
            "`MlpPolicy`",
            make_operation(ActorCriticPolicy(*policy_args)),
            target_ratio,
        )


def _make_predict_operation(policy: ActorCriticPolicy) -> Operation:
    """Return a call of `policy.predict` on one observation."""
    return partial(policy.predict, np.ones(FEATURE_COUNT, np.float32))


def _make_rollout_operation(policy: ActorCriticPolicy) -> Operation:
    """Return a forward pass on one observation without gradients, as in `collect_rollouts`."""
    return torch.no_grad()(partial(policy, torch.ones(1, FEATURE_COUNT)))


def _make_training_operation(policy: ActorCriticPolicy) -> Operation:
    """Return a forward and backward pass of an actor-critic loss on `BATCH_SIZE` observations."""
    observations = torch.randn(BATCH_SIZE, FEATURE_COUNT)
    actions = torch.zeros(BATCH_SIZE)

    def run_training_pass() -> None:
        policy.optimizer.zero_grad()
        values, log_probs, entropy = policy.evaluate_actions(observations, actions)
        assert entropy is not None
        (values.square().mean() - log_probs.mean() - entropy.mean()).backward()

    return run_training_pass
