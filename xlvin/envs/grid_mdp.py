"""The transition and cost tables of a grid, and exact solvers for the cost of reaching a goal."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

# The (row, column) offset of each action: up, right, down, left, and then the diagonals clockwise from up-right.
ACTION_OFFSETS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1), (-1, 1), (1, 1), (1, -1), (-1, -1)])
POLICY_ITERATION_RELATIVE_TOLERANCE = 1e-12


class GridMDP(NamedTuple):
    """A deterministic MDP whose states are the cells of a grid, indexed in row-major order."""

    next_cells: np.ndarray  # [cell_count, action_count]; a blocked move leads to the same cell
    costs: np.ndarray  # [cell_count, action_count]

    @classmethod
    def from_cell_costs(cls, cell_costs: np.ndarray, action_count: int) -> GridMDP:
        """Build the MDP in which a move costs its length times the cost of the cell in which it ends.

        :param cell_costs: The cost of each cell, shape [rows, columns], with infinity for walls.
        :param action_count: 4, or 8 to include the diagonal moves, which cannot cut the corner of a wall.
        """
        is_free = np.pad(np.isfinite(cell_costs), 1)  # the padding is a wall around the grid
        rows, columns = (indices.reshape(-1, 1) + 1 for indices in np.indices(cell_costs.shape))
        row_offsets, column_offsets = ACTION_OFFSETS[:action_count].T
        can_move = (
            is_free[rows, columns]
            & is_free[rows + row_offsets, columns + column_offsets]
            & is_free[rows + row_offsets, columns]
            & is_free[rows, columns + column_offsets]
        )
        index_offsets = row_offsets * cell_costs.shape[1] + column_offsets
        next_cells = np.arange(cell_costs.size)[:, None] + can_move * index_offsets
        return cls(next_cells, np.hypot(row_offsets, column_offsets) * cell_costs.ravel()[next_cells])

    def compute_costs_to_go(self, goal_cell: int) -> np.ndarray:
        """Return each cell's shortest-path cost to `goal_cell`, shape [cell_count], or infinity if there is no path."""
        cell_count = len(self.next_cells)
        cells, actions = np.nonzero(self.next_cells != np.arange(cell_count)[:, None])
        reversed_edges = self.next_cells[cells, actions].astype(np.int32), cells.astype(np.int32)
        reversed_graph = sparse.csr_array((self.costs[cells, actions], reversed_edges), (cell_count, cell_count))
        return csgraph.dijkstra(reversed_graph, indices=goal_cell)

    def compute_expected_costs_to_go(self, goal_cell: int, slip: float) -> np.ndarray:
        """Return each cell's minimum expected cost to `goal_cell`, shape [cell_count], by policy iteration.

        :param goal_cell: The index of the terminal cell.
        :param slip: The probability that an action is replaced by a uniformly random one.
        """
        costs_to_go = self.compute_costs_to_go(goal_cell)
        cells = np.flatnonzero(np.isfinite(costs_to_go) & (costs_to_go > 0))  # non-terminal, with a path to the goal
        next_cells = self.next_cells[cells]
        costs = self.costs[cells]
        action_count = self.next_cells.shape[1]
        csr_row_pointers = action_count * np.arange(len(cells) + 1)
        previous_cost_sum = np.inf
        while True:
            greedy_actions = (costs + costs_to_go[next_cells]).argmin(1)
            action_probabilities = slip / action_count + (1 - slip) * np.eye(action_count)[greedy_actions]
            transition_matrix = sparse.csr_array(
                (action_probabilities.ravel(), next_cells.ravel(), csr_row_pointers), (len(cells), len(costs_to_go))
            )
            expected_costs = (action_probabilities * costs).sum(1)
            costs_to_go[cells] = linalg.spsolve(
                sparse.eye_array(len(cells)) - transition_matrix[:, cells], expected_costs
            )
            cost_sum = costs_to_go[cells].sum()
            if cost_sum >= previous_cost_sum * (1 - POLICY_ITERATION_RELATIVE_TOLERANCE):
                return costs_to_go
            previous_cost_sum = cost_sum
