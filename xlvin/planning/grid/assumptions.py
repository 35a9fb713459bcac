"""Test the grid planner's assumption that whatever determines rewards and terminations stays in its cell."""

import numpy as np

from xlvin.errors import InputError
from xlvin.planning.data.buffer import Transitions
from xlvin.planning.grid.knowledge import Knowledge
from xlvin.planning.grid.maps import cut
from xlvin.planning.grid.rules import ENDING, ENDING_REWARD, RUNNING_REWARD

MIN_ERROR_INCREASE = 0.1  # as a fraction of the variance of the reward or the termination
MIN_STANDARD_SCORE = 3.0  # of the mean error increase


class GridAssumptionError(InputError):
    """The stored transitions contradict an assumption of the grid planner."""


def depends_on_moving_objects(knowledge: Knowledge, previous_maps: np.ndarray, transitions: Transitions) -> bool:
    """Return whether rewards or terminations are predicted much worse from maps that are one step old.

    A plan treats the current map as constant, so it is wrong in that case. Irrelevant moving objects have no effect.

    :param knowledge: The fitted model.
    :param previous_maps: The observation before that of each transition, as bytes, [B, channels, height, width].
    :param transitions: Transitions with observations as bytes and actions as indices.
    """
    marker, rules, rows = knowledge.marker, knowledge.rules, np.arange(len(previous_maps))
    board = marker.board(previous_maps)
    current, stale = cut(transitions.observations, marker.cell_size), cut(previous_maps, marker.cell_size).copy()
    cells, headings = marker.locate(current)
    for agent_cells in (marker.locate(stale)[0], cells):  # the planner models the agent's own moves
        stale[rows, :, agent_cells] = current[rows, :, agent_cells]
    is_global_change = (stale != current).mean(2, keepdims=True) > 0.5  # noise or a clock, and not an object
    stale = np.where(is_global_change, current, stale)
    outcomes = np.stack([transitions.rewards, transitions.terminated]).astype(float)

    def compute_squared_errors(planes: np.ndarray) -> np.ndarray:
        windows = marker.windows(board, planes, rows, cells)
        features = windows if knowledge.textures is None else knowledge.textures(windows, marker.cell_size)
        predictions = rules.forest(features.reshape(len(rows), -1)).reshape(len(rows), *rules.moves.shape[:2], -1)
        predictions = predictions[rows, headings, transitions.actions].T
        probabilities = predictions[ENDING]
        rewards = probabilities * predictions[ENDING_REWARD] + (1 - probabilities) * predictions[RUNNING_REWARD]
        return np.square(np.stack([rewards, probabilities]) - outcomes)

    increases = compute_squared_errors(stale) - compute_squared_errors(current)  # [2, B]
    standard_errors = increases.std(1) / np.sqrt(len(rows))
    thresholds = np.maximum(MIN_ERROR_INCREASE * outcomes.var(1), MIN_STANDARD_SCORE * standard_errors)
    return bool((increases.mean(1) > thresholds).any())
