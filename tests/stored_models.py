"""The saved-model fixtures: how each is trained, and which outputs are recorded for it.

`python tests/stored_models.py DIRECTORY` records the fixtures of the current formats that DIRECTORY lacks. The
`extractor` fixture pickles `LinearExtractor` by its import path, so this module and that class keep their names.
"""

import contextlib
import io
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import xlvin
from xlvin import XLVIN
from xlvin.agents.planner_mixin import find_planner_modules

FIXTURE_DIRECTORY = Path(__file__).resolve().with_name("fixtures")
WORLD_MODEL_FILE_NAME = "world_model_3.safetensors"
OBSERVATION_COUNT = 12
GRID_SIZE = 7


class ReachEnv(gym.Env):
    """A point moves on a 7 by 7 grid and is rewarded for approaching the centre. Both spaces are configurable."""

    def __init__(self, observation_type="vector", action_space=None):
        self.observation_type, self.action_space = observation_type, action_space or spaces.Discrete(4)
        vector, image = spaces.Box(-1, 7, (2,)), spaces.Box(0, 255, (14, 14, 3), np.uint8)
        self.observation_space = {
            "vector": vector,
            "lattice": vector,
            "wide": spaces.Box(-1, 1, (12,)),
            "multi_discrete": spaces.MultiDiscrete([GRID_SIZE, GRID_SIZE]),
            "image": image,
            "small_image": spaces.Box(0, 1, (GRID_SIZE, GRID_SIZE, 3), bool),
            "dict": spaces.Dict(position=vector, row=spaces.Discrete(GRID_SIZE)),
            "image_dict": spaces.Dict(position=vector, image=image),
        }[observation_type]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.step_count = self.np_random.integers(GRID_SIZE, size=2), 0
        return self.get_observation(self.observation_type), {}

    def step(self, action):
        if isinstance(self.action_space, spaces.Discrete):
            move = [(-1, 0), (0, 1), (1, 0), (0, -1)][int(action)]
        else:
            move = np.where(np.asarray(action) > 0, 1, -1)
        self.cell, self.step_count = np.clip(self.cell + move, 0, GRID_SIZE - 1), self.step_count + 1
        distance = np.abs(self.cell - GRID_SIZE // 2).sum()
        return self.get_observation(self.observation_type), -distance / 6, False, self.step_count == 20, {}

    def get_observation(self, observation_type):
        small_image = np.zeros((GRID_SIZE, GRID_SIZE, 3), bool)
        small_image[self.cell[0], self.cell[1], 0] = small_image[GRID_SIZE // 2, GRID_SIZE // 2, 1] = True
        position = np.float32(self.cell + self.np_random.uniform(-0.3, 0.3, 2))
        image = 255 * small_image.repeat(2, 0).repeat(2, 1).astype(np.uint8)
        return {
            "vector": position,
            "lattice": np.float32(self.cell),  # without noise, states recur, so format 2 stored a tabular model
            "wide": np.float32(np.sin(np.outer(position, np.arange(1, 7)) / 4).ravel()),
            "multi_discrete": self.cell.copy(),
            "image": image,
            "small_image": small_image,
            "dict": {"position": position, "row": int(self.cell[0])},
            "image_dict": {"position": position, "image": image},
        }[observation_type]


class MaskedReachEnv(ReachEnv):
    def action_masks(self):
        return np.array([True, True, False, True])


class LinearExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.layer = torch.nn.Linear(observation_space.shape[0], 8)

    def forward(self, observations):
        return self.layer(observations)


@dataclass(frozen=True)
class ModelSpec:
    """How one fixture is trained."""

    make_env: Callable
    planner: str  # "<search class> <encoder class>" of the loaded planner
    policy_kwargs: dict = field(default_factory=dict)  # `train_model` fills in the path of a `world_model`
    algorithm: type = XLVIN
    use_callback: bool = False
    step_count: int = 200
    source: str | None = None  # a fixture of an earlier format, which is loaded and saved again instead of training

    def make_callback(self):
        return xlvin.WorldModelCallback(fit_every=64, gradient_steps=20) if self.use_callback else None


POLICY_NAMES = {DQN: "XLVINDQNPolicy", SAC: "XLVINSACPolicy", MaskablePPO: "XLVINMaskablePolicy"}
ALGORITHM_KWARGS = {
    XLVIN: {"gradient_steps": 30},
    PPO: {"n_steps": 50, "batch_size": 50, "n_epochs": 2},
    MaskablePPO: {"n_steps": 50, "batch_size": 50, "n_epochs": 2},
    A2C: {},
    DQN: {"learning_starts": 50, "buffer_size": 500, "target_update_interval": 50},
    SAC: {"learning_starts": 150, "buffer_size": 500, "batch_size": 16},
}

cartpole = partial(gym.make, "CartPole-v1")
pendulum = partial(gym.make, "Pendulum-v1", max_episode_steps=50)
frozen_lake = partial(gym.make, "FrozenLake-v1", is_slippery=False)
maze = partial(gym.make, "xlvin/Maze-v0", size=6)
box_actions = spaces.Box(-1, 1, (2,))

# Each key is the file stem of a fixture.
FORMAT_2_SPECS = {
    "tree": ModelSpec(cartpole, "EnsembleSearch Standardizer", step_count=600),
    "tree_dict": ModelSpec(partial(ReachEnv, "dict"), "EnsembleSearch OneHot"),
    "tree_learned_latent": ModelSpec(cartpole, "EnsembleSearch VectorEmbedding", {"latent": "learned"}),
    "tree_no_memory": ModelSpec(partial(ReachEnv), "EnsembleSearch Standardizer", {"memory": False, "skip": False}),
    "tree_discrete_embedding": ModelSpec(frozen_lake, "EnsembleSearch DiscreteEmbedding", {"memory": False}),
    "tree_multi_binary_actions": ModelSpec(
        partial(ReachEnv, "vector", spaces.MultiBinary(2)), "EnsembleSearch Standardizer"
    ),
    "tree_multi_discrete_actions": ModelSpec(
        partial(ReachEnv, "vector", spaces.MultiDiscrete([9, 9])), "EnsembleSearch Standardizer"
    ),
    **{
        f"tree_{proposal}_proposal": ModelSpec(pendulum, "EnsembleSearch Standardizer", {"proposal": proposal})
        for proposal in ("gaussian", "fixed", "policy", "sampler")
    },
    "tree_exact_executor": ModelSpec(cartpole, "EnsembleSearch Standardizer", {"executor": "exact"}),
    "tree_random_executor": ModelSpec(cartpole, "EnsembleSearch Standardizer", {"executor": "random"}),
    "table": ModelSpec(frozen_lake, "TableSearch IndexEncoder", step_count=600),
    "lattice": ModelSpec(partial(ReachEnv, "lattice"), "TableSearch LatticeEncoder", step_count=1500),
    "lattice_multi_discrete": ModelSpec(
        partial(ReachEnv, "multi_discrete"), "TableSearch LatticeEncoder", step_count=1500
    ),
    "task_latent": ModelSpec(partial(ReachEnv, "wide", box_actions), "LatentSearch Projection"),
    "extractor": ModelSpec(
        cartpole, "LatentSearch Projection", {"latent": "extractor", "features_extractor_class": LinearExtractor}
    ),
    "pixels": ModelSpec(partial(ReachEnv, "image"), "LatentSearch Projection"),
    "pixels_egocentric": ModelSpec(partial(ReachEnv, "small_image"), "LatentSearch Projection"),
    "pixels_dict": ModelSpec(partial(ReachEnv, "image_dict"), "LatentSearch Projection"),
    "frozen_world_model": ModelSpec(partial(ReachEnv, "image"), "EnsembleSearch Aligner", {"world_model": None}),
    "grid": ModelSpec(maze, "GridSearch MapEncoder", step_count=1200),
    "grid_textures": ModelSpec(partial(gym.make, "xlvin/Terrain-v0", size=4), "GridSearch MapEncoder", step_count=400),
    "grid_headings": ModelSpec(
        partial(gym.make, "xlvin/MiniGrid-v0", task="MiniGrid-Empty-Random-5x5-v0"),
        "GridSearch MapEncoder",
        step_count=1200,
    ),
    "no_search": ModelSpec(cartpole, "ActionScorer Standardizer", {"executor": "none"}),
    "ppo_tree": ModelSpec(cartpole, "EndToEndSearch AsinhScaler", algorithm=PPO),
    "ppo_tree_dict": ModelSpec(partial(ReachEnv, "dict", box_actions), "EndToEndSearch OneHot", algorithm=PPO),
    "ppo_pixels": ModelSpec(partial(ReachEnv, "image"), "EndToEndSearch Projection", algorithm=PPO),
    "ppo_grid": ModelSpec(maze, "EndToEndGrid MapEncoder", algorithm=PPO),
    "ppo_no_search": ModelSpec(cartpole, "ActionScorer AsinhScaler", {"executor": "none"}, PPO),
    "ppo_callback": ModelSpec(cartpole, "EnsembleSearch Standardizer", algorithm=PPO, use_callback=True),
    "a2c_callback": ModelSpec(pendulum, "EnsembleSearch Standardizer", algorithm=A2C, use_callback=True),
    "dqn": ModelSpec(cartpole, "EndToEndSearch AsinhScaler", algorithm=DQN),
    "dqn_callback": ModelSpec(partial(ReachEnv, "dict"), "EnsembleSearch OneHot", algorithm=DQN, use_callback=True),
    "sac": ModelSpec(pendulum, "EndToEndSearch AsinhScaler", algorithm=SAC),
    "sac_callback": ModelSpec(pendulum, "EnsembleSearch Standardizer", algorithm=SAC, use_callback=True),
    "maskable_ppo": ModelSpec(MaskedReachEnv, "EndToEndSearch AsinhScaler", algorithm=MaskablePPO),
    "maskable_ppo_callback": ModelSpec(
        MaskedReachEnv, "EnsembleSearch Standardizer", algorithm=MaskablePPO, use_callback=True
    ),
}
FORMAT_3_SPECS = {
    "tree": ModelSpec(cartpole, "ModelSearch Standardizer"),
    "tree_continuous": ModelSpec(partial(ReachEnv, "dict", box_actions), "ModelSearch OneHot"),
    "pixels": ModelSpec(partial(ReachEnv, "image"), "ModelSearch Projection", {"latent_size": 16}),
    "table": ModelSpec(partial(ReachEnv, "multi_discrete"), "TableSearch IndexEncoder"),
    "no_search": ModelSpec(cartpole, "ModelFreeSearch Standardizer", {"executor": "none"}),
    "frozen_world_model": ModelSpec(
        partial(ReachEnv, "wide"), "FrozenSearch Aligner", {"world_model": None}, step_count=300
    ),
    "ppo_callback": ModelSpec(
        partial(ReachEnv, "vector", spaces.MultiDiscrete([9, 9])),
        "ModelSearch Standardizer",
        algorithm=PPO,
        use_callback=True,
    ),
    "dqn_callback": ModelSpec(cartpole, "ModelSearch Standardizer", algorithm=DQN, use_callback=True),
    "legacy_tree": replace(FORMAT_2_SPECS["tree_gaussian_proposal"], source="models_2/tree_gaussian_proposal.zip"),
}
FORMAT_4_SPECS = {
    **{name: FORMAT_3_SPECS[name] for name in ("tree", "frozen_world_model", "ppo_callback")},
    "history": ModelSpec(partial(ReachEnv, "dict", box_actions), "ModelSearch HistoryEncoder", {"history_length": 2}),
    "masks": ModelSpec(MaskedReachEnv, "ModelSearch Standardizer"),
    "legacy_tree": replace(FORMAT_3_SPECS["tree"], source="models_3/tree.zip"),
}
MODEL_SPECS = {"models_2": FORMAT_2_SPECS, "models_3": FORMAT_3_SPECS, "models_4": FORMAT_4_SPECS}  # by directory


@torch.no_grad()
def compute_outputs(model, observations):
    """Return the deterministic actions, the values and, for actor-critic policies, those actions' log-probabilities."""
    policy = model.policy
    masks = {"action_masks": np.tile(MaskedReachEnv().action_masks(), (OBSERVATION_COUNT, 1))}
    masks = masks if isinstance(model, MaskablePPO) else {}
    actions = model.predict(observations, deterministic=True, **masks)[0]
    batch = policy.obs_to_tensor(observations)[0]
    if isinstance(model, DQN):
        return {"actions": actions, "values": torch.stack([policy.q_net(batch), policy.q_net_target(batch)]).numpy()}
    if isinstance(model, SAC):
        values = policy.critic(batch, torch.as_tensor(policy.scale_action(actions)))
        return {"actions": actions, "values": torch.stack(values).numpy()}
    values, log_probabilities, _ = policy.evaluate_actions(batch, torch.as_tensor(actions).float(), **masks)
    return {"actions": actions, "values": values.numpy(), "log_probabilities": log_probabilities.numpy()}


def load_expected(path):
    """Return the observations and the expected outputs that `record_fixture` stored at `path`."""
    with np.load(path) as stored:
        arrays = dict(stored)
    entries = {key.partition(".")[2]: arrays.pop(key) for key in list(arrays) if key.startswith("observations")}
    return entries.get("", entries), arrays


def sample_observations(env):
    """Return a batch of observations, each from its own episode after up to three random steps."""
    observations = []
    env.action_space.seed(0)
    for index in range(OBSERVATION_COUNT):
        observation = env.reset(seed=1000 + index)[0]
        for _ in range(index % 4):
            next_observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                break
            observation = next_observation
        observations.append(observation)
    if isinstance(env.observation_space, spaces.Dict):
        return {key: np.array([observation[key] for observation in observations]) for key in env.observation_space}
    return np.array(observations)


def get_planner(model):
    return find_planner_modules(model.policy)[0].planner


def describe_planner(planner):
    """Return the classes of the search and the encoder, in the format of `ModelSpec.planner`."""
    return f"{type(planner.search).__name__} {type(planner.encoder).__name__}"


def train_model(spec):
    policy_kwargs = {"hidden_size": 16, "net_arch": [8], **spec.policy_kwargs}
    if "world_model" in policy_kwargs:
        policy_kwargs["world_model"] = WORLD_MODEL_FILE_NAME
    policy = getattr(xlvin, POLICY_NAMES.get(spec.algorithm, "XLVINPolicy"))
    options = {"seed": 0, "device": "cpu", "policy_kwargs": policy_kwargs, **ALGORITHM_KWARGS[spec.algorithm]}
    return spec.algorithm(policy, spec.make_env(), **options).learn(spec.step_count, spec.make_callback())


def record_fixture(spec, path):
    """Write the model of `spec` to `path` with the suffix .zip, and its outputs with the suffix .npz."""
    model = spec.algorithm.load(FIXTURE_DIRECTORY / spec.source, device="cpu") if spec.source else train_model(spec)
    planner, content = get_planner(model), io.BytesIO()
    assert describe_planner(planner) == spec.planner
    assert planner.decoder.adds_plan_advantages
    observations = sample_observations(spec.make_env())
    arrays = compute_outputs(model, observations)
    if isinstance(observations, dict):
        arrays |= {f"observations.{key}": entry for key, entry in observations.items()}
    else:
        arrays["observations"] = observations
    np.savez_compressed(path.with_suffix(".npz"), transition_count=planner.transitions.added_count, **arrays)
    model.save(content)
    with zipfile.ZipFile(content) as source, zipfile.ZipFile(path.with_suffix(".zip"), "x") as destination:
        for name in source.namelist():
            if name != "system_info.txt":
                destination.writestr(name, source.read(name), zipfile.ZIP_DEFLATED)


def record_missing_fixtures(directory):
    """Record the fixtures of the current formats that `directory` lacks."""
    Path(directory, "models_4").mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(directory):  # so that no fixture contains an absolute path of the world model file
        if not Path(WORLD_MODEL_FILE_NAME).exists():
            xlvin.save_world_model(train_model(ModelSpec(ReachEnv, "")), WORLD_MODEL_FILE_NAME)
        for name, spec in FORMAT_4_SPECS.items():
            if not (path := Path("models_4", f"{name}.zip")).exists():
                print(path)
                record_fixture(spec, path)


if __name__ == "__main__":
    import stored_models  # so that classes are pickled by reference, and not as part of __main__

    stored_models.record_missing_fixtures(sys.argv[1])
