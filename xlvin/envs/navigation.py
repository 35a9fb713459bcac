"""`NavigationEnv`, the base class of the maze and terrain envs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy import ndimage

from xlvin.envs.grid_mdp import GridMDP
from xlvin.errors import InputError
from xlvin.validation import validate_choice, validate_int, validate_probability

MAX_SIDE_CELLS = 1024
# `reset` generates maps until one has a valid start and goal. It raises an error at either of these limits.
MAX_MAP_ATTEMPTS = 200
MAX_GENERATED_CELLS = 2**22  # summed over the attempts
RENDER_SIDE_PIXELS = 512  # approximate, because images are scaled by an integer factor


class NavigationEnv(gym.Env[np.ndarray, Any], ABC):
    """A shortest-path task on a grid, with a new map, start and goal in each episode.

    Actions 0 to 3 move up, right, down and left. Actions 4 to 7 are the diagonals, clockwise from up-right, and cannot
    cut the corner of a wall. A blocked move leaves the agent in its cell. The cost of a move is its length (1 or √2)
    times the cost of the cell in which it ends, and the reward is the negative cost. Reaching the goal terminates the
    episode.

    `info` has three keys for evaluation: `optimal_cost`, the minimum expected cost from the start; `cost`, the total
    cost so far; and `is_success`.

    :param grid_shape: The numbers of rows and columns of cells.
    :param observation_shape: The shape of an observation, (channels, height, width).
    :param moves: The number of actions: 4, or 8 to include diagonal moves.
    :param slip: The probability that the action is replaced by a uniformly random one.
    :param min_cost: A lower bound on the cost of the shortest path from the start to the goal, ignoring `slip`.
    :param max_steps: The number of steps after which an episode is truncated. If None, it is twice the number of cells,
        and at least 100.
    :param render_mode: `"rgb_array"` or None.
    :raises InputError: If an argument is invalid.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    # Both are row-major cell indices.
    agent_cell: int
    goal_cell: int

    def __init__(
        self,
        grid_shape: tuple[int, int],
        observation_shape: tuple[int, int, int],
        moves: int,
        slip: float,
        min_cost: float,
        max_steps: int | None,
        render_mode: str | None,
    ) -> None:
        if moves not in (4, 8):
            raise InputError(f"moves must be 4 or 8, got {moves!r}.")
        if not (isinstance(min_cost, int | float | np.number) and min_cost >= 0):
            raise InputError(f"min_cost must be a number >= 0, got {min_cost!r}.")
        self.grid_shape = grid_shape
        self.action_count = int(moves)
        self.slip = validate_probability("slip", slip)
        self.min_cost = float(min_cost)
        default_max_steps = max(2 * grid_shape[0] * grid_shape[1], 100)
        self.max_steps = default_max_steps if max_steps is None else validate_int("max_steps", max_steps)
        self.render_mode = render_mode and validate_choice("render_mode", render_mode, ("rgb_array",))
        self.observation_space = spaces.Box(0, 1, observation_shape, np.float32)
        self.action_space = spaces.Discrete(self.action_count)

    @abstractmethod
    def _generate_map(self) -> np.ndarray:
        """Generate and store a new map. Return each cell's cost, shape [rows, columns], with infinity for walls."""

    @abstractmethod
    def _get_observation(self) -> np.ndarray:
        """Return the current observation in a newly allocated array."""

    @abstractmethod
    def _render_image(self) -> np.ndarray:
        """Return an RGB image of the current state with values in [0, 1], shape [height, width, 3]."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode on a new map, with a start and a goal that are connected.

        :param seed: The seed of the env's random number generator.
        :param options: The optional keys `"start"` and `"goal"` each give a (row, column) to use instead of a random
            cell.
        :return: The first observation and `info`.
        :raises InputError: If a cell in `options` is invalid, or no generated map satisfies `options` and `min_cost`.
        """
        super().reset(seed=seed)
        options = options or {}
        fixed_cells = {name: self._parse_cell(name, options[name]) for name in ("start", "goal") if name in options}
        attempt_count = min(MAX_MAP_ATTEMPTS, MAX_GENERATED_CELLS // (self.grid_shape[0] * self.grid_shape[1]))
        for _ in range(attempt_count):
            cell_costs = self._generate_map()
            component_labels = ndimage.label(np.isfinite(cell_costs))[0].ravel()  # connected components; 0 for walls
            if fixed_cells:
                component = component_labels[next(iter(fixed_cells.values()))]
            else:
                component = np.bincount(component_labels, component_labels > 0).argmax()  # the largest
            if component == 0:
                continue
            self._mdp = GridMDP.from_cell_costs(cell_costs, self.action_count)
            random_goal = int(self.np_random.choice(np.flatnonzero(component_labels == component)))
            self.goal_cell = fixed_cells.get("goal", random_goal)
            costs_to_go = self._mdp.compute_costs_to_go(self.goal_cell)
            valid_starts = np.flatnonzero(np.isfinite(costs_to_go) & (costs_to_go > 0) & (costs_to_go >= self.min_cost))
            if "start" in fixed_cells:
                valid_starts = valid_starts[valid_starts == fixed_cells["start"]]
            if len(valid_starts):
                break
        else:
            options_clause = f" for options={options}" if fixed_cells else ""
            cost_clause = f" with a cost of at least min_cost={self.min_cost:g}" if self.min_cost > 0 else ""
            raise InputError(
                f"None of {attempt_count} generated maps had a path{options_clause}{cost_clause}. "
                "The start and the goal must be two distinct, connected free cells."
            )
        self.agent_cell = int(self.np_random.choice(valid_starts))
        self._total_cost = 0.0
        self._step_count = 0
        if self.slip:
            costs_to_go = self._mdp.compute_expected_costs_to_go(self.goal_cell, self.slip)
        self._optimal_cost = float(costs_to_go[self.agent_cell])
        return self._get_observation(), self._get_info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Move the agent.

        :param action: The index of the move, from 0 to `moves - 1`.
        :return: The observation, the reward, `terminated`, `truncated` and `info`.
        :raises InputError: If `action` is out of range.
        """
        if not 0 <= action < self.action_count:
            raise InputError(f"action must be from 0 to {self.action_count - 1}, got {action!r}.")
        if self.slip and self.np_random.random() < self.slip:
            action = int(self.np_random.integers(self.action_count))
        cost = float(self._mdp.costs[self.agent_cell, action])
        self.agent_cell = int(self._mdp.next_cells[self.agent_cell, action])
        self._total_cost += cost
        self._step_count += 1
        terminated = self.agent_cell == self.goal_cell
        truncated = not terminated and self._step_count >= self.max_steps
        return self._get_observation(), -cost, terminated, truncated, self._get_info()

    def render(self) -> Any:
        """Return a uint8 RGB image of the current state, shape [height, width, 3], or None if `render_mode` is None."""
        if self.render_mode is None:
            return None
        image = (255 * self._render_image()).round().astype(np.uint8)
        scale_factor = max(RENDER_SIDE_PIXELS // max(image.shape[:2]), 1)
        return image.repeat(scale_factor, 0).repeat(scale_factor, 1)

    def _get_info(self) -> dict[str, Any]:
        is_success = self.agent_cell == self.goal_cell
        return {"optimal_cost": self._optimal_cost, "cost": self._total_cost, "is_success": is_success}

    def _parse_cell(self, option_name: str, position: Any) -> int:
        """Validate the (row, column) `position` of a reset option, and return its row-major cell index."""
        label = f"options[{option_name!r}]"
        if np.shape(position) != (2,):
            raise InputError(f"{label} must be (row, column), got {position!r}.")
        rows, columns = self.grid_shape
        row = validate_int(f"The row of {label}", position[0], 0, rows - 1)
        column = validate_int(f"The column of {label}", position[1], 0, columns - 1)
        return row * columns + column


def parse_grid_size(size: int | Sequence[int], min_side: int) -> tuple[int, int]:
    """Return (rows, columns) for `size`, which is either that pair or the side length of a square grid.

    :raises InputError: If a side is not an integer from `min_side` to `MAX_SIDE_CELLS`.
    """
    sides: Any = size if np.shape(size) == (2,) else (size, size)
    rows, columns = (validate_int("size", side, min_side, MAX_SIDE_CELLS) for side in sides)
    return rows, columns
