"""`XLVINDQNPolicy`, the policy for SB3's DQN. Saved models pickle the class by this module's path."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import Tensor, nn

from xlvin.agents.extractors import SpaceExtractor, preprocess_observations
from xlvin.agents.planner_mixin import PlannerMixin, pop_planner_kwargs
from xlvin.errors import InputError
from xlvin.planning.settings import MAX_ENUMERATED_ACTIONS, PlannerSettings
from xlvin.threads import limit_to_one_thread


class PlanningQNetwork(PlannerMixin, QNetwork):
    """A Q-network whose output is the planner's action values plus a learned residual.

    SB3's MLP, without its output layer, is the skip connection that feeds the residual.
    """

    # Converts the planner's values, which are in the env's reward units, to the units of `VecNormalize`'s rewards.
    reward_scale: Tensor

    def __init__(self, **net_args: Any) -> None:
        super().__init__(**net_args)
        self.register_buffer("reward_scale", torch.tensor(1.0))
        self.q_net = nn.Sequential(*create_mlp(self.features_dim, -1, self.net_arch, self.activation_fn))

    def _configure_skip_connection(self, settings: PlannerSettings) -> tuple[int, None]:
        """Return the skip connection's output size, and None because this module has no state-value head."""
        return [self.features_dim, *self.net_arch][-1], None

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}reward_scale", torch.tensor(1.0))  # absent in format 2
        super()._load_from_state_dict(state_dict, prefix, *args)

    @limit_to_one_thread
    def forward(self, obs: PyTorchObs) -> Tensor:
        """Return the Q-values, shape [batch_size, action_count]."""
        plan, _ = self.compute_plan(obs)  # the search's action values, and `plan.root`, the current state's embedding
        inputs = preprocess_observations(obs, self.observation_space, self.normalize_images, plan.root.dtype)
        plan = plan._replace(action_values=self.reward_scale * plan.action_values)
        return self.planner.decoder.compute_action_values(plan, self.q_net(self.features_extractor(inputs)))


class XLVINDQNPolicy(DQNPolicy):
    """A policy for DQN whose Q-values are the planner's action values plus a learned residual.

    DQN's loss trains the planner, unless `WorldModelCallback` trains it on stored transitions. Exploration is DQN's
    epsilon-greedy. The target network has its own copy of the planner, because SB3's in-place Polyak update would
    corrupt shared parameters.

    :param observation_space: The observation space. See `XLVINPolicy` for the supported types.
    :param action_space: A `Discrete` space with at most 1,024 actions.
    :param lr_schedule: A function from the remaining progress (1 to 0) to the learning rate.
    :param kwargs: The planner keywords of `XLVINPolicy`, and the keywords of SB3's `DQNPolicy`, which configure the
        skip connection. `proposal` must be `"auto"` or `"all"`, so that the search expands every action.
    :raises InputError: If a space is unsupported, a planner keyword is invalid, or the algorithm is not DQN.
    """

    q_net: PlanningQNetwork

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Discrete, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        self._planner_kwargs = pop_planner_kwargs(observation_space, action_space, kwargs)
        # PPO, A2C and SAC pass `use_sde` to their policy, and DQN does not.
        if "use_sde" in kwargs or not isinstance(action_space, spaces.Discrete):
            raise InputError(
                "XLVINDQNPolicy supports only DQN with a Discrete action space. PPO, A2C and XLVIN require "
                "XLVINPolicy, and SAC requires XLVINSACPolicy."
            )
        proposal = self._planner_kwargs.get("proposal", "all")
        if action_space.n > MAX_ENUMERATED_ACTIONS or proposal not in ("all", "auto"):
            raise InputError(
                'DQN computes the value of every action, so it requires proposal="auto" or "all" and at most '
                f"{MAX_ENUMERATED_ACTIONS:,} actions, got proposal={proposal!r} and action space {action_space}. "
                "Use XLVINPolicy with XLVIN or PPO."
            )
        kwargs.setdefault("features_extractor_class", SpaceExtractor)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        self.q_net = PlanningQNetwork(**self._update_features_extractor(self.net_args))
        self.q_net.add_planner({**self._planner_kwargs, "proposal": "all"}, self)
        self.q_net_target = copy.deepcopy(self.q_net)
        self.q_net_target.set_training_mode(False)
        self.optimizer = self.optimizer_class(self.q_net.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        self.q_net.optimizer = self.optimizer  # so that rebuilding the planner updates the optimizer's parameters

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **asdict(self.q_net.settings)}
