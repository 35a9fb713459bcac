"""`XLVIN.replay_buffer`, which gives the planner's buffer the interface and the file format of SB3's `ReplayBuffer`.

SB3's buffers have a row per vectorized step and a column per env, and hold `Box` actions scaled to [-1, 1]. The
planner's buffer has a row per transition, and holds actions in the env's units.
"""

import copyreg
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from xlvin.agents.packing import check_finite_observations, pack_observations, unpack_observations
from xlvin.errors import InputError
from xlvin.planning.data.buffer import Transitions, check_finite
from xlvin.planning.planner import Planner

SCALED_ACTION_TOLERANCE = 1e-4  # for the rounding errors of scaling to [-1, 1]
MIN_OVERLAP_TRANSITIONS = 32  # a shorter overlap between two sequences of transitions can be a coincidence
FINGERPRINT_BYTES = 8
ARRAY_ATTRIBUTES = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class ReplayBufferView(ReplayBuffer):
    """A view of the transitions in the planner of `model`. It stores nothing itself.

    Pickling or copying it gives an ordinary SB3 buffer. Its arrays, such as `observations`, are read-only copies.

    :param model: An `XLVIN`.
    """

    optimize_memory_usage = False
    handle_timeout_termination = True

    def __init__(self, model: OffPolicyAlgorithm) -> None:  # the base constructor would allocate the arrays
        self._model = model
        self.observation_space, self.action_space = model.observation_space, model.action_space
        self.device, self.n_envs = model.device, model.n_envs
        self.buffer_size = max(model.buffer_size // model.n_envs, 1)
        self.obs_shape = get_obs_shape(model.observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(model.action_space)

    @property
    def _planner(self) -> Planner:
        return cast(Planner, self._model.policy.planner)

    def size(self) -> int:
        """Return the number of stored transitions per env, as SB3's buffers do."""
        return len(self._planner.transitions) // self.n_envs

    def reset(self) -> None:
        """Discard all transitions. The planner keeps what it has learned."""
        self._planner.transitions.keep_latest(0)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        """Add one transition per env, as SB3's `ReplayBuffer.add` does. The next fit trains on them.

        :param obs: The observations, without the scaling of `VecNormalize`.
        :param next_obs: The next observations, which are the terminal observations where `done` is true.
        :param action: The actions. For a `Box`, they are scaled to [-1, 1], as by `policy.scale_action`.
        :param reward: The rewards, without the scaling of `VecNormalize`.
        :param done: Whether each episode has ended.
        :param infos: A dict per env, in which `"TimeLimit.truncated"` marks a truncation.
        :raises InputError: If an action is out of range, a value is not finite, or the batch sizes differ.
        """
        truncated = [info.get("TimeLimit.truncated", False) for info in infos]
        transitions = self._convert_from_sb3(obs, next_obs, action, reward, done, truncated)
        self._planner.transitions.resize(self._model.buffer_size)
        self._planner.transitions.add(transitions)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Return `batch_size` random transitions as SB3's samples, normalized by `env` if it is given.

        :raises InputError: If the buffer is empty.
        """
        if not (transition_count := len(self._planner.transitions)):
            raise InputError("replay_buffer is empty. Call learn or replay_buffer.add before sample.")
        arrays = self._convert_to_sb3(np.random.randint(transition_count, size=batch_size))

        def convert_observations(raw_observations: Any) -> Any:
            observations = self._normalize_obs(raw_observations, env)
            if isinstance(observations, dict):
                return {key: self.to_torch(entry) for key, entry in observations.items()}
            return self.to_torch(observations)

        is_dict = isinstance(self.observation_space, spaces.Dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            observations=convert_observations(arrays["observations"]),
            actions=self.to_torch(arrays["actions"]),
            next_observations=convert_observations(arrays["next_observations"]),
            dones=self.to_torch(arrays["dones"][:, None]),
            rewards=self.to_torch(self._normalize_reward(arrays["rewards"][:, None], env)),
        )

    def merge(self, source: ReplayBuffer) -> int:
        """Add the transitions of `source`, except a consecutive run of them that the planner has already received.

        :param source: The buffer of any SB3 off-policy algorithm, or of an `XLVIN`.
        :return: The number of added transitions.
        :raises InputError: If `source` has other spaces or invalid values. Nothing is added in that case.
        """
        if not isinstance(source, ReplayBuffer):
            raise InputError(f"The replay buffer must be an SB3 ReplayBuffer, got {type(source).__name__}.")
        if source.obs_shape != self.obs_shape or source.action_space != self.action_space:
            raise InputError(
                f"The replay buffer has observation shape {source.obs_shape} and action space {source.action_space}, "
                f"but the model has {self.obs_shape} and {self.action_space}."
            )
        source = source.copy_to_sb3_buffer() if isinstance(source, ReplayBufferView) else source
        # With `optimize_memory_usage`, the latest next observation has overwritten the oldest row of a full buffer.
        if not (row_count := source.size() - (source.optimize_memory_usage and source.full)):
            return 0
        transitions = self._read_rows(source, np.arange(source.pos - row_count, source.pos) % source.buffer_size)
        is_new = np.ones(len(transitions.rewards), bool)
        is_new[self._find_known_transitions(transitions)] = False
        buffer = self._planner.transitions
        buffer.resize(self._model.buffer_size)
        for start in range(0, len(is_new), source.n_envs):  # one vectorized step at a time, which links the episodes
            step = slice(start, start + source.n_envs)
            if is_new[step].any():
                buffer.add(Transitions(*(column[step] for column in transitions)), is_new[step])
        return int(is_new.sum())

    def copy_to_sb3_buffer(self) -> ReplayBuffer:
        """Return an SB3 buffer with the same transitions. It has one column if `n_envs` does not divide their count."""
        count = len(self._planner.transitions)
        env_count = 1 if count % self.n_envs else self.n_envs
        capacity = max(self._model.buffer_size, count)
        buffer_class: Any = DictReplayBuffer if isinstance(self.observation_space, spaces.Dict) else ReplayBuffer
        buffer: ReplayBuffer = buffer_class(capacity, self.observation_space, self.action_space, self.device, env_count)
        buffer.full, buffer.pos = count // env_count == buffer.buffer_size, count // env_count % buffer.buffer_size
        for name, values in (self._convert_to_sb3(np.arange(count)) if count else {}).items():
            target = getattr(buffer, name)
            pairs = [(target[key], values[key]) for key in values] if isinstance(values, dict) else [(target, values)]
            for array, rows in pairs:
                array[: count // env_count] = rows.reshape(-1, *array.shape[1:])
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = self.copy_to_sb3_buffer()
        return copyreg._reconstructor, (type(buffer), object, None), vars(buffer)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name == "full":
            return self.size() >= self.buffer_size
        if name == "pos":
            return self.size() % self.buffer_size
        if name not in ARRAY_ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        values = getattr(self.copy_to_sb3_buffer(), name)
        for array in values.values() if isinstance(values, dict) else [values]:
            array.flags.writeable = False  # a write would not reach the planner
        return values

    def _read_rows(self, source: ReplayBuffer, rows: np.ndarray) -> Transitions:
        """Return the transitions of all envs in `rows` of `source`, ordered by row and then by env."""

        def select_rows(values: Any, indices: np.ndarray) -> Any:
            return (
                {key: entry[indices] for key, entry in values.items()} if isinstance(values, dict) else values[indices]
            )

        if source.optimize_memory_usage:
            next_observations = select_rows(source.observations, (rows + 1) % source.buffer_size)
        else:
            next_observations = select_rows(source.next_observations, rows)
        timeouts = getattr(source, "timeouts", np.zeros_like(source.dones))  # absent in files of early SB3 versions
        columns = (values[rows] for values in (source.actions, source.rewards, source.dones, timeouts))
        return self._convert_from_sb3(select_rows(source.observations, rows), next_observations, *columns)

    def _convert_from_sb3(
        self, observations: Any, next_observations: Any, actions: Any, rewards: Any, dones: Any, truncated: Any
    ) -> Transitions:
        """Validate a batch in SB3's conventions, and return it in the planner's."""
        space, first_step = self.observation_space, self._planner.transitions.added_count + 1
        observations, next_observations = (pack_observations(x, space) for x in (observations, next_observations))
        actions = self._convert_actions(np.reshape(actions, (-1, self.action_dim)))
        rewards = np.ravel(rewards).astype(np.float32)
        dones, truncated = np.ravel(dones).astype(bool), np.ravel(truncated).astype(bool)
        sizes = [len(column) for column in (observations, next_observations, actions, rewards, dones, truncated)]
        if len(set(sizes)) > 1:
            raise InputError(f"obs, next_obs, action, reward, done and infos must have equal lengths, got {sizes}.")
        check_finite("a reward", rewards, first_step)
        for batch in (observations, next_observations):
            check_finite_observations(batch, space, first_step)
        return Transitions(observations, actions, rewards, next_observations, dones & ~truncated)

    def _convert_actions(self, actions: np.ndarray) -> np.ndarray:
        """Return SB3's stored `actions`, [N, action_dim], in the env's units. Raise `InputError` if out of range."""
        codec: Any = self._planner.actions
        if not isinstance(self.action_space, spaces.Box):
            if not (is_valid := (actions >= 0) & (actions < codec.category_counts)).all():
                raise InputError(f"Actions must be in {self.action_space}, got {actions[~is_valid][0]}.")
            return cast(np.ndarray, codec.cast_to_space(actions))
        is_constant = codec.half_range == 0  # SB3 scales such a dimension to NaN
        if not (is_valid := (np.abs(actions) <= 1 + SCALED_ACTION_TOLERANCE) | is_constant).all():
            raise InputError(
                f"Box actions in a replay buffer must be scaled to [-1, 1], got {actions[~is_valid][0]}. Convert them "
                "with model.policy.scale_action."
            )
        return cast(np.ndarray, codec.decode(np.where(is_constant, 0, actions)))

    def _convert_to_sb3(self, indices: np.ndarray) -> dict[str, Any]:
        """Return the transitions at `indices` in SB3's conventions, keyed by the attribute names of its buffers."""
        transitions, shapes = self._planner.transitions[indices], cast(Any, self.obs_shape)

        def unpack_and_reshape(packed_observations: np.ndarray) -> Any:
            observations = unpack_observations(packed_observations, self.observation_space)
            if isinstance(observations, dict):
                return {key: entry.reshape(-1, *shapes[key]) for key, entry in observations.items()}
            return observations.reshape(-1, *shapes)

        actions = transitions.actions
        if isinstance(self.action_space, spaces.Box):
            actions = self._planner.actions.encode(actions).astype(np.float32)
        return {
            "observations": unpack_and_reshape(transitions.observations),
            "next_observations": unpack_and_reshape(transitions.successors),
            "actions": actions.reshape(-1, self.action_dim),
            "rewards": transitions.rewards,
            "dones": transitions.terminated.astype(np.float32),
        }

    def _find_known_transitions(self, transitions: Transitions) -> slice:
        """Return the part of `transitions` that overlaps the sequence that the planner has received.

        Comparing single transitions would discard independent samples in an env whose transitions recur.
        """
        buffer = self._planner.transitions
        if not len(buffer):
            return slice(0)
        stored, loaded = self._compute_fingerprints(buffer[:]), self._compute_fingerprints(transitions)
        if (start := _find_overlap_start(stored, loaded)) is not None:
            return slice(len(buffer) - start)
        if (start := _find_overlap_start(loaded, stored)) is not None:
            evicted_count = buffer.added_count - len(buffer)
            return slice(max(start - evicted_count, 0), start + len(buffer))
        return slice(0)

    def _compute_fingerprints(self, transitions: Transitions) -> bytes:
        """Return a hash per transition, of the fields that a round trip through SB3's buffer preserves exactly."""
        columns = [transitions.observations, transitions.rewards.astype(np.float32)]
        if not isinstance(self.action_space, spaces.Box):
            columns.append(transitions.actions)
        hashes = [hash(tuple(field.tobytes() for field in row)) for row in zip(*columns, strict=True)]
        return np.array(hashes, np.int64).tobytes()


def _find_overlap_start(first: bytes, second: bytes) -> int | None:
    """Return the index of the fingerprint in `first` from which `second` matches it until either ends, or None."""
    prefix = second[: MIN_OVERLAP_TRANSITIONS * FINGERPRINT_BYTES]
    offset = -1
    while (offset := first.find(prefix, offset + 1)) >= 0:
        if offset % FINGERPRINT_BYTES == 0 and first.startswith(memoryview(second)[: len(first) - offset], offset):
            return offset // FINGERPRINT_BYTES
    return None
