"""The agents that `xlvin compare` can train: XLVIN, its ablations, and SB3 baselines with default hyperparameters.

The ablations change the executor (the frozen network that computes the planner's Bellman backups), the skip connection
around the planner, or the landmark graph (a graph over visited states that directs exploration, which the `memory`
keyword enables, along with the tabular model).
"""

from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor

from xlvin.agents.algorithm import XLVIN
from xlvin.agents.policy import XLVINPolicy

MIN_CNN_SIDE_PIXELS = 36  # the convolutions of SB3's NatureCNN have an empty output for a smaller image
MAX_BUFFER_TRANSITIONS = 1_000_000  # the default `buffer_size` of DQN and SAC
MAX_TRAIN_FREQ_STEPS = 4  # DQN's default `train_freq`; `learn` can exceed its budget by up to one such rollout


@dataclass(frozen=True)
class XLVINAgentSpec:
    """The specification of XLVIN or of one of its ablations.

    :param label: The agent's display name in reports and plots.
    :param description: A one-line description for the report.
    :param policy_overrides: The `policy_kwargs` that differ from XLVIN's defaults.
    """

    label: str
    description: str
    policy_overrides: dict[str, Any] = field(default_factory=dict)

    def build_model(self, env: gym.Env, seed: int, steps: int, policy_kwargs: dict[str, Any]) -> BaseAlgorithm:
        """Create an untrained `XLVIN` model on the CPU.

        :param env: The training env.
        :param seed: The model's random seed.
        :param steps: The training budget in env steps. Only baselines use it.
        :param policy_kwargs: Arguments of `XLVINPolicy`. `policy_overrides` takes precedence over them.
        :return: The model.
        """
        return XLVIN(XLVINPolicy, env, seed=seed, device="cpu", policy_kwargs=policy_kwargs | self.policy_overrides)


@dataclass(frozen=True)
class BaselineAgentSpec:
    """The specification of an SB3 algorithm with its default hyperparameters.

    :param label: The agent's display name in reports and plots.
    :param algorithm: The SB3 algorithm class.
    :param action_space_type: The type of action space that the algorithm supports.
    """

    label: str
    algorithm: type[PPO | DQN | SAC]
    action_space_type: type[spaces.Space] = spaces.Space
    description = "Stable-Baselines3's default hyperparameters, untuned"

    def build_model(self, env: gym.Env, seed: int, steps: int, policy_kwargs: dict[str, Any]) -> BaseAlgorithm:
        """Create an untrained model on the CPU, with the SB3 policy class that matches the observation space.

        :param env: The training env.
        :param seed: The model's random seed.
        :param steps: The training budget in env steps, which bounds the size of the replay buffer.
        :param policy_kwargs: Ignored, because these are arguments of `XLVINPolicy`.
        :return: The model.
        """
        model_kwargs: dict[str, Any] = {}
        if self.algorithm is not PPO:
            # At the default size, a replay buffer of images would not fit in memory. A smaller buffer that still holds
            # every transition does not change the training.
            model_kwargs["buffer_size"] = min(steps + MAX_TRAIN_FREQ_STEPS, MAX_BUFFER_TRANSITIONS)
        if isinstance(env.observation_space, spaces.Dict):
            policy_name = "MultiInputPolicy"
            model_kwargs["policy_kwargs"] = {"features_extractor_class": _SmallImageCombinedExtractor}
        else:
            policy_name = "CnnPolicy" if _is_cnn_compatible(env.observation_space) else "MlpPolicy"
        return self.algorithm(policy_name, env, seed=seed, device="cpu", **model_kwargs)


class _SmallImageCombinedExtractor(CombinedExtractor):
    """A `CombinedExtractor` that flattens the images that are too small for `NatureCNN`."""

    def __init__(self, observation_space: spaces.Dict) -> None:
        # SB3 does not treat a float Box as an image, so it flattens the subspaces that are replaced here.
        subspaces = {
            key: spaces.Box(0, 1, space.shape) if is_image_space(space) and not _is_cnn_compatible(space) else space
            for key, space in observation_space.items()
        }
        super().__init__(spaces.Dict(list(subspaces.items())))


def _is_cnn_compatible(space: spaces.Space) -> bool:
    """Return whether `space` is an image space that is large enough for `NatureCNN`."""
    # The smallest dimension is the channel count, so the second smallest is the shorter side.
    return is_image_space(space) and sorted(space.shape or ())[1] >= MIN_CNN_SIDE_PIXELS


# The keys of these dicts are the agent names that `--agent` accepts.
XLVIN_AGENT_NAME = "xlvin"
ABLATIONS = {
    "exact-backups": XLVINAgentSpec(
        "Exact backups", "Exact value iteration replaces the neural executor", {"executor": "exact"}
    ),
    "random-executor": XLVINAgentSpec(
        "Random executor", "The executor has random weights instead of pretrained ones", {"executor": "random"}
    ),
    "no-executor": XLVINAgentSpec("No executor", "No planning", {"executor": "none"}),
    "no-skip": XLVINAgentSpec("No skip connection", "Actions depend only on the planner's output", {"skip": False}),
    "no-memory": XLVINAgentSpec(
        "No landmark graph or table",
        "Disables the landmark graph, which directs exploration, and the tabular model. Grid maps use neither",
        {"memory": False},
    ),
}
XLVIN_AGENTS = {XLVIN_AGENT_NAME: XLVINAgentSpec("XLVIN", "xlvin's default hyperparameters"), **ABLATIONS}
BASELINE_AGENTS = {
    "ppo": BaselineAgentSpec("PPO", PPO),
    "dqn": BaselineAgentSpec("DQN", DQN, spaces.Discrete),
    "sac": BaselineAgentSpec("SAC", SAC, spaces.Box),
}
AGENTS: dict[str, XLVINAgentSpec | BaselineAgentSpec] = {**XLVIN_AGENTS, **BASELINE_AGENTS}


def list_compatible_agents(action_space: spaces.Space) -> list[str]:
    """Return the names of the agents that support `action_space`, in the order of `AGENTS`."""
    baseline_names = [
        name for name, baseline in BASELINE_AGENTS.items() if isinstance(action_space, baseline.action_space_type)
    ]
    return [*XLVIN_AGENTS, *baseline_names]
