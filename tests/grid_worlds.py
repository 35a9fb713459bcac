"""A configurable gridworld that represents users' own envs. It shares no code or conventions with `xlvin.envs`."""

from collections.abc import Sequence
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy import ndimage

DIRECTION_OFFSETS = [(0, -1), (1, 0), (0, 1), (-1, 0)]  # (row, column)
# The names of all distractor channels. `GridWorldEnv._make_distractor_channel` defines them.
DISTRACTOR_CHANNELS = ["decoy", "item", "static_noise", "flicker", "sparse_noise", "elapsed_time"]
FLOOR, WALL, GOAL, AGENT, DECOY = range(5)  # cell types
CELL_TYPE_RGB = np.array([(1, 1, 1), (0, 0, 0), (0, 1, 0), (1, 0, 0), (0, 0, 1)])
CELL_TYPE_GRAY_LEVELS = np.float32([0, 1, 0.7, 0.4, 0.2])


@dataclass(eq=False, repr=False)
class GridWorldEnv(gym.Env):
    """A gridworld with random walls, a goal, a stationary item, and a decoy that takes a random walk.

    Each reset samples new walls and new positions. The decoy has no effect on the dynamics or the reward.

    :param size: The side length in cells, or (rows, columns).
    :param encoding: The observation encoding: "channels" (the distractors, the goal, the agent and the walls, with one
        agent channel per direction if `has_heading`), "inverted" (1 minus those), "grey" (one grayscale channel),
        "colours" (RGB), or "sprites" (uint8 RGB, channels last, 3x3 pixels per cell). The last three show neither the
        heading nor any distractor but the decoy. All but "sprites" are float32, channels first, one pixel per cell.
    :param distractor_channels: The extra channels, from `DISTRACTOR_CHANNELS`. The decoy and the item are visible only
        if they are listed.
    :param step_reward: The reward of a step to which no other reward applies.
    :param goal_reward: The reward for reaching the goal.
    :param collision_reward: The reward for a blocked move. If None, it is `step_reward`.
    :param terminate_on_collision: Whether a blocked move terminates the episode.
    :param has_heading: Whether the actions are turn left, turn right and forward, instead of four moves and a no-op.
    :param wraps: Whether opposite edges of the grid are connected.
    :param has_border_walls: Whether the outermost cells are walls.
    :param slip: The probability that a move's direction is replaced by a uniformly random one. Turns and no-ops are
        unaffected.
    :param shaping_scale: The extra reward per cell by which a step reduces the Manhattan distance to the goal.
    :param wall_density: The probability that a cell is a wall.
    :param use_opposite_corners: Whether the agent starts at the first reachable cell in row-major order (top left),
        and the goal is at the last (bottom right).
    :param lava_reward: If set, the item is lava, and entering it terminates the episode with this reward.
    :param coin_reward: If set, the item is a coin, which can be collected once for this reward.
    :param termination_step: If set, a time limit that the env reports as `terminated` instead of `truncated`.
    """

    size: int | tuple[int, int] = 8
    encoding: str = "channels"
    distractor_channels: Sequence[str] = ()
    step_reward: float = -0.01
    goal_reward: float = 1.0
    collision_reward: float | None = None
    terminate_on_collision: bool = False
    has_heading: bool = False
    wraps: bool = False
    has_border_walls: bool = False
    slip: float = 0.0
    shaping_scale: float = 0.0
    wall_density: float = 0.25
    use_opposite_corners: bool = False
    lava_reward: float | None = None
    coin_reward: float | None = None
    termination_step: int | None = None

    def __post_init__(self):
        self.shape = np.broadcast_to(self.size, 2)
        self.action_space = spaces.Discrete(3 if self.has_heading else 5)
        observation = self.reset(seed=0)[0]
        high = 255 if self.encoding == "sprites" else 1
        self.observation_space = spaces.Box(0, high, observation.shape, observation.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        connected_cells = []
        while len(connected_cells) < 4:
            self.walls = rng.random(self.shape) < self.wall_density
            if self.has_border_walls:
                self.walls[[0, -1]] = self.walls[:, [0, -1]] = True
            component_labels = ndimage.label(~self.walls)[0]
            largest_component = np.bincount(component_labels.ravel(), ~self.walls.ravel()).argmax()
            connected_cells = np.argwhere((component_labels == largest_component) & ~self.walls)
        # Each is a (row, column) position.
        self.agent, self.goal, self.decoy, self.item = map(tuple, rng.choice(connected_cells, 4, replace=False))
        if self.use_opposite_corners:
            self.goal = tuple(connected_cells[-1])
            self.agent = tuple(connected_cells[0])
        self.heading = int(rng.integers(4))  # an index into DIRECTION_OFFSETS
        self.step_count = 0
        self.static_noise = rng.random(self.shape)
        return self._get_observation(), {}

    def step(self, action):
        rng = self.np_random
        previous_position = self.agent
        is_last_action = action == self.action_space.n - 1  # forward if `has_heading`, and otherwise the no-op
        if self.has_heading:
            direction = self.heading if is_last_action else None
            self.heading = (self.heading + (-1, 1, 0)[action]) % 4
        else:
            direction = None if is_last_action else int(action)
        if direction is not None:
            self.agent = self._get_next_position(self.agent, rng.integers(4) if rng.random() < self.slip else direction)
        self.decoy = self._get_next_position(self.decoy, rng.integers(4))
        self.step_count += 1

        has_collided = direction is not None and self.agent == previous_position
        is_success = self.agent == self.goal
        if is_success:
            reward = self.goal_reward
        elif has_collided and self.collision_reward is not None:
            reward = self.collision_reward
        else:
            reward = self.step_reward
        terminated = is_success or (has_collided and self.terminate_on_collision)
        if self.lava_reward is not None and self.agent == self.item and not is_success:
            reward = self.lava_reward
            terminated = True
        if self.coin_reward is not None and self.agent == self.item:
            reward = self.coin_reward
            self.item = None
        terminated = terminated or self.step_count == self.termination_step
        truncated = self.step_count >= 12 * self.shape.max()
        progress = self._compute_goal_distance(previous_position) - self._compute_goal_distance(self.agent)
        reward += self.shaping_scale * progress
        return self._get_observation(), reward, terminated, truncated, {"is_success": is_success}

    def _compute_goal_distance(self, position):
        return np.abs(np.subtract(position, self.goal)).sum()

    def _get_next_position(self, position, direction):
        """Return the neighbor of `position` in `direction`, or `position` if the move is blocked."""
        neighbor = np.add(position, DIRECTION_OFFSETS[direction])
        neighbor = neighbor % self.shape if self.wraps else neighbor
        is_free = (neighbor >= 0).all() and (neighbor < self.shape).all() and not self.walls[tuple(neighbor)]
        return tuple(neighbor) if is_free else position

    def _make_one_hot_channel(self, position):
        """Return a channel that is 1 at `position`, or all zeros if `position` is None."""
        channel = np.zeros(self.shape)
        if position is not None:
            channel[position] = 1
        return channel

    def _make_distractor_channel(self, name):
        return {
            "decoy": lambda: self._make_one_hot_channel(self.decoy),
            "item": lambda: self._make_one_hot_channel(self.item),
            "static_noise": lambda: self.static_noise,
            "flicker": lambda: self.np_random.random(self.shape),  # uniform noise, resampled at each step
            "sparse_noise": lambda: self.np_random.random(self.shape) < 0.05,
            "elapsed_time": lambda: np.full(self.shape, min(self.step_count / 100, 1)),
        }[name]()

    def _get_observation(self):
        cell_types = np.where(self.walls, WALL, FLOOR)
        if "decoy" in self.distractor_channels and self.decoy != self.goal:
            cell_types[self.decoy] = DECOY
        cell_types[self.goal] = GOAL
        cell_types[self.agent] = AGENT
        if self.encoding == "grey":
            return CELL_TYPE_GRAY_LEVELS[cell_types][None]
        if self.encoding == "colours":
            return CELL_TYPE_RGB[cell_types].transpose(2, 0, 1).astype(np.float32)
        if self.encoding == "sprites":
            return (255 * CELL_TYPE_RGB[cell_types]).astype(np.uint8).repeat(3, 0).repeat(3, 1)
        agent_channels = [self._make_one_hot_channel(self.agent)]
        if self.has_heading:
            agent_channels = [agent_channels[0] * (direction == self.heading) for direction in range(4)]
        distractor_channels = [self._make_distractor_channel(name) for name in self.distractor_channels]
        channels = np.array([*distractor_channels, self._make_one_hot_channel(self.goal), *agent_channels, self.walls])
        return (1 - channels if self.encoding == "inverted" else channels).astype(np.float32)


gym.register("GridWorld-v0", GridWorldEnv)
