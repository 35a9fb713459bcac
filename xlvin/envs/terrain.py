"""`xlvin/Terrain-v0`: navigate to a goal across terrain whose costs must be inferred from an image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from xlvin.envs.navigation import NavigationEnv, parse_grid_size


class TerrainType(NamedTuple):
    """The cost and the appearance of a cell."""

    cost: float
    rgb: tuple[float, float, float]
    # Whether the brightness alternates between pixel rows, and between pixel columns. (1, 1) is a checkerboard.
    texture_axes: tuple[int, int]


# Apart from the road, each color is shared by a low-cost and a high-cost type that differ only in their texture.
TERRAIN_TYPES = {
    "road": TerrainType(1, (0.70, 0.65, 0.55), (0, 0)),
    "meadow": TerrainType(2, (0.30, 0.55, 0.25), (0, 0)),
    "forest": TerrainType(5, (0.30, 0.55, 0.25), (1, 1)),
    "shallows": TerrainType(3, (0.25, 0.45, 0.70), (1, 0)),
    "rapids": TerrainType(9, (0.25, 0.45, 0.70), (0, 1)),
}
CELL_SIDE_PIXELS = 4
BLUR_STD_CELLS = 1.0  # of the Gaussian blur that makes neighboring cells likely to have the same type
TEXTURE_AMPLITUDE = 0.12
CELL_NOISE_STD = 0.04
PIXEL_NOISE_STD = 0.04
GOAL_RGB = (1, 1, 0)
AGENT_RGB = (1, 0, 0)


class TerrainEnv(NavigationEnv):
    """Navigate to a goal across terrain that is generated anew for each episode. Its id is `xlvin/Terrain-v0`.

    The observation is a noisy float32 RGB image in [0, 1], of shape (3, 4 * rows, 4 * columns). The agent is a red dot
    and the goal is a yellow dot. The cell costs are 1 for road, 2 for meadow, 3 for shallows, 5 for forest and 9 for
    rapids, and the agent can learn them only from the reward. `NavigationEnv` describes the actions, the reward and
    `info`.

    :param size: The side length in cells, or (rows, columns). Each side must be from 2 to 1,024.
    :param moves: The number of actions: 4, or 8 to include diagonal moves.
    :param slip: The probability that the action is replaced by a uniformly random one.
    :param min_cost: A lower bound on the cost of the shortest path from the start to the goal, ignoring `slip`.
    :param max_steps: The number of steps after which an episode is truncated. The default is twice the number of
        cells, and at least 100.
    :param render_mode: `"rgb_array"` or None.
    :raises InputError: If an argument is invalid.
    """

    def __init__(
        self,
        size: int | Sequence[int] = 8,
        moves: int = 8,
        slip: float = 0.0,
        min_cost: float = 0.0,
        max_steps: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        rows, columns = parse_grid_size(size, min_side=2)
        observation_shape = (3, CELL_SIDE_PIXELS * rows, CELL_SIDE_PIXELS * columns)
        super().__init__((rows, columns), observation_shape, moves, slip, min_cost, max_steps, render_mode)

    def _generate_map(self) -> np.ndarray:
        rng = self.np_random
        rows, columns = self.grid_shape
        type_scores = rng.normal(size=(len(TERRAIN_TYPES), rows, columns))
        cell_types = ndimage.gaussian_filter(type_scores, (0, BLUR_STD_CELLS, BLUR_STD_CELLS), mode="wrap").argmax(0)
        cell_costs, colors, texture_axes = (
            np.array(field_values)[cell_types] for field_values in zip(*TERRAIN_TYPES.values(), strict=True)
        )

        pixel_indices = np.indices((CELL_SIDE_PIXELS, CELL_SIDE_PIXELS))
        textures = (-1.0) ** np.tensordot(texture_axes, pixel_indices, 1)  # [rows, columns, 4, 4]
        amplitudes = TEXTURE_AMPLITUDE * rng.choice([-1, 1], self.grid_shape) * texture_axes.any(-1)
        noisy_colors = colors + CELL_NOISE_STD * rng.normal(size=colors.shape)
        # [rows, columns, 4, 4, 3]
        tiles = noisy_colors[:, :, None, None] + (amplitudes[:, :, None, None] * textures)[..., None]
        image = (tiles + PIXEL_NOISE_STD * rng.normal(size=tiles.shape)).transpose(4, 0, 2, 1, 3)
        image = image.reshape(3, CELL_SIDE_PIXELS * rows, CELL_SIDE_PIXELS * columns)
        self._background = image.clip(0, 1).astype(np.float32)
        return cell_costs.astype(float)

    def _get_observation(self) -> np.ndarray:
        image = self._background.copy()
        for cell, rgb in ((self.goal_cell, GOAL_RGB), (self.agent_cell, AGENT_RGB)):  # each is a centered 2x2 dot
            top, left = (CELL_SIDE_PIXELS * index + 1 for index in divmod(cell, self.grid_shape[1]))
            image[:, top : top + 2, left : left + 2] = np.reshape(rgb, (3, 1, 1))
        return image

    def _render_image(self) -> np.ndarray:
        return self._get_observation().transpose(1, 2, 0)
