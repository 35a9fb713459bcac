"""`XLVIN`, a model-based off-policy algorithm with SB3's interface."""

import io
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, Schedule
from stable_baselines3.common.vec_env import VecEnv

from xlvin.agents.collection import (
    TransitionCollector,
    fit_planner,
    get_observation_normalizer,
)
from xlvin.agents.packing import compute_packed_byte_count, pack_observations
from xlvin.agents.policy import XLVINPolicy
from xlvin.agents.replay_buffer import ReplayBufferView
from xlvin.agents.safety import FallbackPolicy
from xlvin.agents.spaces import check_spaces, make_channels_first_space
from xlvin.agents.without_env import AlgorithmWithoutEnv
from xlvin.datasets.masks import validate_action_masks
from xlvin.errors import InputError
from xlvin.planning.config import LearnerConfig
from xlvin.planning.constraints import ConstraintFunction
from xlvin.planning.data.buffer import MAX_BYTES
from xlvin.threads import limit_to_one_thread
from xlvin.validation import validate_bool, validate_int, validate_probability

LOG_STD_INIT = -2.3  # of continuous actions that are scaled to [-1, 1]; XLVIN does not explore by sampling them


class XLVIN(AlgorithmWithoutEnv):
    """A model-based off-policy algorithm that acts by planning with a learned world model and a frozen executor.

    It alternates between collecting transitions and a *fit*, in which it trains the planner's encoder, world model,
    critic and actor on stored transitions and short model rollouts. The decoder and the skip connection are trained by
    distillation from the search.

    Training episodes alternate between an exploration policy and the greedy policy, so training returns underestimate
    the final performance. `predict` never uses the exploration policy.

    :param policy: `XLVINPolicy`, a subclass of it, or one of its aliases: `"XLVINPolicy"`, `"MlpPolicy"`,
        `"CnnPolicy"` or `"MultiInputPolicy"`.
    :param env: The env to learn from, or its Gymnasium id. If it has `action_masks()`, no masked action is taken. It
        is None for learning from logs or in a control loop, which requires `observation_space` and `action_space`.
    :param learning_rate: The base learning rate, or a function from the remaining progress (1 to 0) to that rate. The
        encoder, the world model, the critic, the actor, the decoder and the skip connection each use a fixed multiple
        of it. For all but the last two, it also decays as 1 / sqrt(env steps) after
        `ActorCriticConfig.learning_rate_decay_start` steps. It does not affect the tabular model, the grid planner's
        model, or the encoder for a frozen world model.
    :param buffer_size: The maximum number of stored transitions. It is reduced if they would exceed 1 GiB. `save`
        includes the transitions.
    :param gamma: The discount factor, from 0 to 1. Until an episode terminates, the critic uses a lower one that rises
        to it during training.
    :param fit_every: The number of env steps between fits. If None, it is 20 at first (10 with a tabular model, 256
        with the grid planner, 300 with a frozen world model), and grows during the run.
    :param gradient_steps: The number of gradient steps per `ActorCriticConfig.gradient_step_interval` env steps. Each
        updates all of the planner's networks, and one or two cheaper steps of the critic follow it.
        The rate decays as 1 / sqrt(env steps) after `gradient_step_decay_start` steps, and does not depend on
        `fit_every`. With the grid planner or a frozen world model, it is the length of a fit that follows 320 new env
        steps.
    :param random_share: The probability of a uniformly random action during training (epsilon in epsilon-greedy).
    :param stats_window_size: The number of recent episodes over which the logged episode statistics are averaged.
    :param tensorboard_log: The directory for TensorBoard logs. If None, none are written.
    :param policy_kwargs: Keyword arguments for the policy. See `XLVINPolicy`.
    :param verbose: 0 for no output, 1 for progress messages, 2 for debug messages.
    :param seed: The seed of the random number generators, an integer >= 0.
    :param device: The PyTorch device. `"auto"` selects a GPU if one is available.
    :param _init_setup_model: Whether to build the networks in the constructor. `load` passes False.
    :param observation_space: The observation space, if `env` is None.
    :param action_space: The action space, if `env` is None.
    :param constraint_function: Maps a numpy batch of observations to shape [B] or [B, K]. An observation is safe if all
        its values are <= 0. In training and in `predict`, an action is replaced if the world model predicts that it
        leads to an unsafe one. This is not a guarantee.
    :param fallback_policy: Maps one observation to one action. It acts for the first 500 steps, unless logs are stored,
        and whenever no action is predicted to be safe.
    :param relabel_goals: Whether to also train on the goals that were achieved in hindsight. It applies if the env has
        `compute_reward`, and its observations have the keys `achieved_goal` and `desired_goal`.
    :raises InputError: If an argument is invalid, a space of `env` is unsupported, or an executor or world model file
        in `policy_kwargs` cannot be read.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(
        ("XLVINPolicy", "MlpPolicy", "CnnPolicy", "MultiInputPolicy"), XLVINPolicy
    )

    def __init__(
        self,
        policy: str | type[XLVINPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = LearnerConfig.capacity,
        gamma: float = 0.99,
        fit_every: int | None = None,
        gradient_steps: int = LearnerConfig.gradient_steps,
        random_share: float = 0.05,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        constraint_function: ConstraintFunction | None = None,
        fallback_policy: FallbackPolicy | None = None,
        relabel_goals: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            buffer_size=validate_int("buffer_size", buffer_size),
            learning_starts=0,
            gamma=validate_probability("gamma", gamma),
            train_freq=1,
            gradient_steps=validate_int("gradient_steps", gradient_steps),
            policy_kwargs=dict(policy_kwargs or {}),
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=None if seed is None else validate_int("seed", seed, minimum=0),
            sde_support=False,
            support_multi_env=True,
        )
        if not issubclass(self.policy_class, XLVINPolicy):
            raise InputError(f"policy must be XLVINPolicy or a subclass of it, got {self.policy_class.__name__}.")
        self.fit_every = None if fit_every is None else validate_int("fit_every", fit_every)
        self.random_share = validate_probability("random_share", random_share)
        self.relabel_goals = validate_bool("relabel_goals", relabel_goals)
        if _init_setup_model:
            self._set_spaces(observation_space, action_space)
            self._setup_model()
            self.policy.raise_deferred_file_error()
            self.constraint_function, self.fallback_policy = constraint_function, fallback_policy

    def _set_spaces(self, observation_space: spaces.Space | None, action_space: spaces.Space | None) -> None:
        """Use the given spaces if there is no env, and otherwise check that they are the env's."""
        if observation_space is not None:
            observation_space = make_channels_first_space(observation_space)
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if self.env is None:
                if not isinstance(space, spaces.Space):
                    raise InputError(f"With env=None, {name} must be a Gymnasium space, got {space!r}.")
                setattr(self, name, space)
            elif space not in (None, getattr(self, name)):
                raise InputError(f"{name} is {space}, but the env has {getattr(self, name)}. Omit {name}.")
        self.n_envs = 1 if self.env is None else self.env.num_envs

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Validate the spaces before wrapping, because SB3's wrappers fail with unclear errors on unsupported ones."""
        if isinstance(env, gym.Env | VecEnv):  # SB3 converts or rejects any other type
            check_spaces(env.observation_space, env.action_space)
        return OffPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        check_spaces(self.observation_space, self.action_space)
        observation_bytes = compute_packed_byte_count(self.observation_space)
        transition_bytes = 2 * observation_bytes + compute_packed_byte_count(self.action_space)
        self.buffer_size = min(self.buffer_size, MAX_BYTES // transition_bytes)
        # `load` compares the saved `policy_kwargs` with the caller's, so the additions must not be saved.
        # `fitted=True` means that `self.learner` trains the planner instead of a policy gradient.
        user_policy_kwargs = self.policy_kwargs
        self.policy_kwargs = {"log_std_init": LOG_STD_INIT, **user_policy_kwargs, "fitted": True}
        super()._setup_model()
        self.policy_kwargs = user_policy_kwargs

    @property
    def replay_buffer(self) -> ReplayBufferView:
        """The planner's transitions, with the interface of SB3's buffer. Assigning a buffer adds its transitions."""
        return ReplayBufferView(self)

    @replay_buffer.setter
    def replay_buffer(self, buffer: ReplayBuffer | None) -> None:
        if buffer is not None:  # SB3's constructor assigns None
            self.replay_buffer.merge(buffer)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's random number generators and the one for training and exploration. None has no effect."""
        if seed is not None:
            self._learner_seed = validate_int("seed", seed, minimum=0)
            super().set_random_seed(self._learner_seed)
            if hasattr(self, "learner"):
                self.learner.set_seed(self._learner_seed)

    @limit_to_one_thread
    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "XLVIN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train the model.

        With `reset_num_timesteps=False` and a constant `learning_rate`, several calls give the same result as one call
        with their total steps. The exception is the grid planner, which fits at the end of each completed call.

        :param total_timesteps: The number of env steps to collect, summed over all parallel envs.
        :param callback: An SB3 callback, a list of callbacks, or a function that is called at each step.
        :param log_interval: The number of episodes between log outputs.
        :param tb_log_name: The name of the run in TensorBoard.
        :param reset_num_timesteps: Whether to reset the step counter and the env. The stored transitions are kept
            in both cases.
        :param progress_bar: Whether to show a progress bar.
        :return: This model.
        :raises InputError: If `total_timesteps` is negative, or the env returns a NaN or infinite observation or
            reward. The model keeps the parameters of its last completed fit.
        """
        validate_int("total_timesteps", int(total_timesteps), minimum=0)
        if self.env is None:
            raise InputError("learn needs an env. Call set_env first, or use learn_offline or update_planner.")
        self._setup_learner()
        if self._has_untrained_logs:
            self.learn_offline()
        if not (hasattr(self, "_collector") and self._collector.env is self.env):
            self._collector: TransitionCollector = TransitionCollector(self)
            self._has_action_masks = not isinstance(self.action_space, spaces.Box) and self.env.has_attr("action_masks")
        if reset_num_timesteps or self._last_obs is None:  # SB3 then resets the envs
            self._is_episode_start = np.ones(self.n_envs, bool)
        super().learn(int(total_timesteps), callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        if self.logger.name_to_value:
            self.dump_logs()
        return self

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the greedy policy's action and the next state. See `XLVINPolicy.predict`."""
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Collect transitions as `OffPolicyAlgorithm.collect_rollouts` does."""
        rollout = super().collect_rollouts(*args, **kwargs)
        if not rollout.continue_training:
            self._last_obs = None  # forces an env reset; SB3 would otherwise resume from a stale observation
        return rollout

    def train(self, gradient_steps: int = 0, batch_size: int = 0) -> None:
        """Fit the planner if a fit is due. SB3 calls this after each env step.

        :param gradient_steps: Ignored. The constructor's `gradient_steps` applies.
        :param batch_size: Ignored.
        """
        if self.learner.is_fit_due(self.fit_every, is_final=self.num_timesteps >= self._total_timesteps):
            self._fit_planner()

    @limit_to_one_thread
    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Add the transitions in a replay buffer file to the stored ones, and fit the planner if any are new.

        A model from `XLVIN.load` does not need this, because `save` includes the transitions. If the file continues or
        repeats the model's own sequence of transitions, the overlap is not added again.

        :param path: The file that `save_replay_buffer` of `XLVIN` or of another SB3 algorithm wrote. It is a pickle, so
            loading it can execute code.
        :param truncate_last_traj: Ignored. SB3 uses it only for `HerReplayBuffer`.
        :raises InputError: If the buffer has other spaces, non-finite values, or `Box` actions outside [-1, 1].
        """
        if self.replay_buffer.merge(load_from_pkl(path, self.verbose)):
            self._setup_learner()
            self.learner, _ = fit_planner(self.learner, self, self.lr_schedule(1.0))

    def _read_action_masks(self) -> np.ndarray | None:
        """Return each env's `action_masks()`, shape [n_envs, mask_size], or None if the envs have no masks."""
        if not self._has_action_masks:
            return None
        return validate_action_masks(self.action_space, cast(VecEnv, self.env).env_method("action_masks"), self.n_envs)

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions to pass to the envs, twice: SB3 passes the second array to `_store_transition`."""
        self._pending_masks = self._read_action_masks()
        actions = self._select_actions(self._last_obs, self._pending_masks)
        return actions, actions.copy()  # an env can modify its action in place

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add the step to the learner's buffer, and advance the behavior policy."""
        if self.learner.planner is not self.policy.planner:  # a callback has loaded a planner with other settings
            self._setup_learner()
        raw_observations = self._last_obs if get_observation_normalizer(self) is None else self._last_original_obs
        observations = pack_observations(raw_observations, self.observation_space)
        step_result = (new_obs, reward, dones, infos)
        previous_count = self.learner.buffer.added_count
        self._collector.store_transitions(
            self.learner, self, observations, buffer_action, step_result, self._pending_masks
        )
        stored_count = self.learner.buffer.added_count - previous_count
        self._finish_step(self._last_obs, buffer_action, np.array(dones, bool), stored_count)
        self._last_obs = new_obs
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()
