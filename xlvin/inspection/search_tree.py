"""Extract the search tree of one decision from a planner, as nested `Branch` tuples for display.

The executor is the planner's frozen network, which computes one Bellman backup per level of the tree.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from xlvin.agents.inference import get_acting_module
from xlvin.executor.processor import Processor
from xlvin.inspection.transitions import EncodedTransitions, read_stored_observations
from xlvin.planning.data.actions import DiscreteActionCodec
from xlvin.planning.graphs.tree import Tree
from xlvin.planning.planner import Planner

MAX_DISPLAYED_CHILDREN = 4  # for each node below the root
MAX_LABEL_ELEMENTS = 8  # of an action or an observation


class Branch(NamedTuple):
    """An edge of the search tree and its subtree. The edge is an action or, for the tabular planner, an outcome of one.

    The *backup* of an action is `reward + discount * next_value`. Its `value` is the backup if `estimate` is None, and
    otherwise `trace_decay * backup + (1 - trace_decay) * estimate`, with the `trace_decay` of the `Explanation`.

    :param label: The action or the outcome, as text.
    :param value: The value that the planner computed: Q(s, a) for an action, and V(s') for an outcome.
    :param reward: The predicted reward of the action. None for an outcome, an untried action, the grid planner, or a
        planner that was trained end to end or has no executor.
    :param discount: The discount factor times the probability that the episode continues. None if `reward` is None.
    :param children: The next actions by descending value, or the outcomes by descending frequency, with termination
        last. Empty for a leaf, and for a branch that was not expanded.
    :param next_value: The highest value among the next actions, the estimated state value at a leaf, or the mean value
        of the non-terminal outcomes. None if `reward` is None.
    :param estimate: The critic's estimate of Q(s, a), or None if `value` does not include one.
    """

    label: str
    value: float
    reward: float | None = None
    discount: float | None = None
    children: Sequence[Branch] = ()
    next_value: float | None = None
    estimate: float | None = None

    def compute_backup_error(self, trace_decay: float) -> float:
        """Return the largest absolute difference between a `value` in this subtree and its exact formula."""
        if self.reward is None or self.discount is None or self.next_value is None:
            return 0.0
        expected_value = self.reward + self.discount * self.next_value
        if self.estimate is not None:
            expected_value = trace_decay * expected_value + (1 - trace_decay) * self.estimate
        child_errors = (child.compute_backup_error(trace_decay) for child in self.children)
        return max([abs(self.value - expected_value), *child_errors])


def format_action(action: Any) -> str:
    """Format a scalar or array action, with at most `MAX_LABEL_ELEMENTS` elements and 3 significant digits."""
    texts = _format_elements(action)
    displayed_texts = texts if len(texts) <= MAX_LABEL_ELEMENTS else [*texts[:MAX_LABEL_ELEMENTS], "..."]
    return texts[0] if len(texts) == 1 else f"[{' '.join(displayed_texts)}]"


def rank_distinct_actions(actions: np.ndarray, values: np.ndarray) -> list[int]:
    """Return indices of `actions` by descending value. Of actions that are equal to 3 digits, the best one is kept."""
    index_by_action: dict[tuple[str, ...], int] = {}
    for index in np.argsort(-values, kind="stable").tolist():
        index_by_action.setdefault(_format_elements(actions[index]), index)
    return list(index_by_action.values())


def _format_elements(action: Any) -> tuple[str, ...]:
    def format_float(value: float) -> str:
        return f"{value:z.0f}" if 100 <= abs(value) < 1e7 else f"{value:z.3g}"

    return tuple(format_float(x) if isinstance(x, float) else str(x) for x in np.ravel(action).tolist())


def reduce_value_channels(planner: Planner, values: Tensor) -> np.ndarray:
    """Reduce the executor's `C` value channels to the scalar that determines the action.

    :param planner: A planner with a fitted world model uses channel 0. One trained end to end uses the sum of the
        channels, weighted by the learned `decoder.scale`.
    :param values: Shape `[..., C]`.
    :return: Shape `[...]`.
    """
    return (values[..., 0] if planner.settings.fitted else (values * planner.decoder.scale).sum(-1)).cpu().numpy()


def extract_tree_branches(planner: Planner, tree: Tree, expanded_indices: Sequence[int]) -> list[Branch]:
    """Run the backups of one search tree, and return a branch for each candidate action at its root.

    :param planner: A planner that has an executor.
    :param tree: The tree of one state.
    :param expanded_indices: The root candidates whose best action sequence is expanded down to a leaf.
    :return: The branches, in the order of the candidates.
    """
    executor = cast(Processor, planner.executor)
    values_by_depth = [  # each [nodes at that depth, actions per node]
        reduce_value_channels(planner, executor.decode_messages(tree.blend_estimates(executor, level, messages)))
        for level, messages in zip(tree.levels, tree.run_backups(executor), strict=True)
    ]
    values_by_depth.append(tree.leaf_values[:, :1].cpu().numpy())

    def build_branch(depth: int, node_index: int, action_index: int, is_expanded: bool) -> Branch:
        level, edge_index = tree.levels[depth], (node_index, action_index)
        label = format_action(planner.actions.decode(level.actions[edge_index][None].cpu().numpy()))
        value = float(values_by_depth[depth][edge_index])
        child_index = node_index * level.actions.shape[1] + action_index
        next_values = values_by_depth[depth + 1][child_index]
        children = []
        if is_expanded and depth + 1 < len(tree.levels):
            # The search replaces an excluded action by a permitted one, which then occurs several times.
            next_actions = planner.actions.decode(tree.levels[depth + 1].actions[child_index].cpu().numpy())
            ranking = rank_distinct_actions(next_actions, next_values)[:MAX_DISPLAYED_CHILDREN]
            children = [build_branch(depth + 1, child_index, index, index == ranking[0]) for index in ranking]
        if not planner.settings.fitted:  # an end-to-end planner's predicted rewards are unrelated to the env's
            return Branch(label, value, children=children)
        reward, discount = float(level.rewards[edge_index][0]), float(level.weights[edge_index])
        estimate = None if level.estimates is None else float(level.estimates[edge_index])
        return Branch(label, value, reward, discount, children, float(next_values.max()), estimate)

    return [build_branch(0, 0, index, index in expanded_indices) for index in range(values_by_depth[0].shape[1])]


def extract_tabular_branches(
    model: BaseAlgorithm, encoder_input: Tensor, transitions: EncodedTransitions
) -> list[Branch]:
    """Return a branch for each action of the tabular planner, with its most frequent outcomes as children.

    :param model: An SB3 algorithm with a tabular planner.
    :param encoder_input: The observation of the root state, shape `[1, ...]`.
    :param transitions: The transitions that the table was solved for, starting at index 0 of the planner's buffer.
    :return: The branches, in the order of the action indices.
    """
    planner = get_acting_module(model).planner
    actions, state = cast(DiscreteActionCodec, planner.actions), planner.encoder(encoder_input)
    starts_at_root = (transitions.states == state)[:, 0].cpu().numpy()
    action_indices = actions.to_indices(transitions.actions)
    branches = []
    for action_index, action_value in enumerate(planner.search(state).action_values[0, :, 0].tolist()):
        label = format_action(actions.from_indices(np.array([action_index])))
        indices = np.flatnonzero(starts_at_root & (action_indices == action_index))
        visit_count = len(indices)
        if not visit_count:
            branches.append(Branch(f"{label} (never tried)", action_value))
            continue
        mean_reward = float(transitions.rewards[indices.tolist()].mean())
        indices = indices[~transitions.terminated[indices]]
        next_states = transitions.next_states[indices]
        next_values = planner.search(next_states).action_values[..., 0].amax(1)
        _, first_positions, counts = np.unique(next_states.cpu().numpy(), return_index=True, return_counts=True)
        outcomes = []
        for count, position in sorted(zip(counts, first_positions, strict=True), reverse=True)[:MAX_DISPLAYED_CHILDREN]:
            next_observation = read_stored_observations(model, "successors", indices[[position]])
            outcome_label = f"{count / visit_count:.0%} {_format_outcome(encoder_input, next_observation)}"
            outcomes.append(Branch(outcome_label, float(next_values[position])))
        if (continuation := len(indices) / visit_count) < 1:
            outcomes.append(Branch(f"{1 - continuation:.0%} to a terminal state", 0.0))
        discount = cast(Any, model).gamma * continuation
        next_value = float(next_values.mean()) if continuation else 0.0
        label = f"{label} (tried {visit_count:,})"
        branches.append(Branch(label, action_value, mean_reward, discount, outcomes, next_value))
    return branches


def _format_outcome(observation: Tensor, next_observation: Tensor) -> str:
    """Format `next_observation`. If it is long, as a one-hot vector is, list only the features that changed."""
    features = observation.flatten().cpu().numpy()
    next_features = next_observation.flatten().cpu().numpy()
    if len(next_features) <= MAX_LABEL_ELEMENTS:
        return "to " + " ".join(f"{value:.10g}" if value % 1 == 0 else f"{value:.3g}" for value in next_features)
    changed_indices = np.flatnonzero(features != next_features)[:MAX_LABEL_ELEMENTS]
    changes = [f"[{index}]={next_features[index]:.3g}" for index in changed_indices]
    return f"to {' '.join(changes) or 'the same state'}"
