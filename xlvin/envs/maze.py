"""`xlvin/Maze-v0`: navigate to a goal on a grid with walls."""

import os
from collections.abc import Sequence

import numpy as np

from xlvin.envs.moving_ai import read_map
from xlvin.envs.navigation import NavigationEnv, parse_grid_size
from xlvin.errors import InputError
from xlvin.validation import validate_choice, validate_probability

FLOOR_RGB = (1, 1, 1)
WALL_RGB = (0.2, 0.2, 0.25)
GOAL_RGB = (0.1, 0.7, 0.2)
AGENT_RGB = (0.9, 0.1, 0.1)


class MazeEnv(NavigationEnv):
    """Navigate to a goal in a maze that is generated anew for each episode. Its id is `xlvin/Maze-v0`.

    The observation is a float32 array of shape (3, rows, columns), whose binary channels mark the walls, the goal and
    the agent. Every free cell has cost 1. `NavigationEnv` describes the actions, the reward and `info`.

    :param size: The side length in cells, or (rows, columns). The default is 8. Each side must be from 2 to 1,024, and
        at least 4 in a perfect maze.
    :param layout: `"obstacles"` (the default) places walls independently at random. `"perfect"` generates a maze with
        exactly one path between any two free cells.
    :param density: The probability that a cell is a wall in the `"obstacles"` layout.
    :param map_file: The path of a Moving AI `.map` file to use in every episode. It cannot be combined with `size` or
        `layout`, and `density` is ignored.
    :param moves: The number of actions: 4, or 8 to include diagonal moves.
    :param slip: The probability that the action is replaced by a uniformly random one.
    :param min_cost: A lower bound on the cost of the shortest path from the start to the goal, ignoring `slip`.
    :param max_steps: The number of steps after which an episode is truncated. The default is twice the number of
        cells, and at least 100.
    :param render_mode: `"rgb_array"` or None.
    :raises InputError: If an argument is invalid, or `map_file` is unreadable or malformed.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        layout: str | None = None,
        density: float = 0.3,
        map_file: str | os.PathLike[str] | None = None,
        moves: int = 4,
        slip: float = 0.0,
        min_cost: float = 0.0,
        max_steps: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        if map_file is not None and (size, layout) != (None, None):
            raise InputError(
                f"map_file cannot be combined with size or layout, got size={size!r} and layout={layout!r}. "
                "Omit both, or pass map_file=None."
            )
        self.layout = validate_choice("layout", "obstacles" if layout is None else layout, ("obstacles", "perfect"))
        self.density = validate_probability("density", density)
        self._file_walls = None if map_file is None else read_map(map_file)
        if self._file_walls is None:
            rows, columns = parse_grid_size(8 if size is None else size, min_side=4 if layout == "perfect" else 2)
        else:
            rows, columns = self._file_walls.shape
        super().__init__((rows, columns), (3, rows, columns), moves, slip, min_cost, max_steps, render_mode)

    def _generate_map(self) -> np.ndarray:
        if self._file_walls is not None:
            self.walls = self._file_walls
        elif self.layout == "perfect":
            self.walls = generate_perfect_maze(self.grid_shape, self.np_random)
        else:
            self.walls = self.np_random.random(self.grid_shape) < self.density
        return np.where(self.walls, np.inf, 1.0)

    def _get_observation(self) -> np.ndarray:
        observation = np.zeros((3, *self.grid_shape), np.float32)
        observation[0] = self.walls
        observation[1].flat[self.goal_cell] = 1
        observation[2].flat[self.agent_cell] = 1
        return observation

    def _render_image(self) -> np.ndarray:
        pixels = np.where(self.walls.reshape(-1, 1), WALL_RGB, FLOOR_RGB)
        pixels[self.goal_cell] = GOAL_RGB
        pixels[self.agent_cell] = AGENT_RGB
        return pixels.reshape(*self.grid_shape, 3)


def generate_perfect_maze(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Generate a maze without cycles by randomized depth-first search over the cells with an odd row and column.

    :param shape: The numbers of rows and columns.
    :param rng: The random number generator.
    :return: A boolean array of shape `shape` that is True at the walls.
    """
    walls = np.ones(shape, bool)
    walls[1, 1] = False
    stack = [(1, 1)]
    while stack:
        row, column = stack[-1]
        neighbors = (row - 2, column), (row, column + 2), (row + 2, column), (row, column - 2)
        unvisited = [cell for cell in neighbors if 0 < cell[0] < shape[0] and 0 < cell[1] < shape[1] and walls[cell]]
        if unvisited:
            next_row, next_column = unvisited[int(rng.random() * len(unvisited))]
            walls[next_row, next_column] = False
            walls[(row + next_row) // 2, (column + next_column) // 2] = False
            stack.append((next_row, next_column))
        else:
            stack.pop()
    return walls
