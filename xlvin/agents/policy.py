"""`XLVINPolicy`, the policy for XLVIN, PPO and A2C. Saved models pickle the class by this module's path."""

import warnings
from dataclasses import asdict
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution, StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from xlvin.agents.distributions import PRE_TANH_ACTION_SCALE, LazyCategoricalDistribution
from xlvin.agents.extractors import SpaceExtractor, is_custom_extractor, preprocess_observations
from xlvin.agents.planner_mixin import PlannerMixin, pop_planner_kwargs
from xlvin.agents.safety import SafetyLayer
from xlvin.agents.spaces import make_map_batch
from xlvin.datasets.masks import validate_action_masks
from xlvin.errors import InputError
from xlvin.planning.data.actions import ContinuousActionCodec
from xlvin.planning.data.observations import get_subspaces, is_image
from xlvin.planning.decoder import SkipFeatures
from xlvin.planning.graphs.search import Plan
from xlvin.planning.grid.maps import NEIGHBORHOOD_CELL_COUNT, MapEncoder
from xlvin.planning.layers import to_float_tensor
from xlvin.planning.settings import PlannerSettings
from xlvin.threads import limit_optimizer_threads, limit_to_one_thread

MAX_STATELESS_CALLS = 3  # consecutive calls of `predict`, before a warning
# Each key is a policy attribute that an incompatible algorithm reads during its setup.
INCOMPATIBLE_ALGORITHM_HINTS = {
    "q_net": "DQN requires XLVINDQNPolicy",
    "actor": "SAC requires XLVINSACPolicy",
    "quantile_net": "QR-DQN requires its own MlpPolicy",
}


class XLVINPolicy(PlannerMixin, ActorCriticPolicy):
    """An actor-critic policy that plans with a frozen executor, for `XLVIN`, PPO and A2C.

    Its planner encodes the observation, builds a graph of future states with a learned world model, and runs the
    *executor* on that graph. The executor is a graph neural network that was pre-trained to perform value iteration. A
    decoder converts the resulting action values, the *plan*, into action logits and a state value. The decoder also
    receives the output of the *skip connection*, which is SB3's usual features extractor and MLP.

    With PPO or A2C alone, the policy gradient trains the planner *end to end*. With `XLVIN` or `WorldModelCallback`,
    the planner is *fitted*: it is trained on stored transitions, and data collection alternates between the greedy
    policy and an exploration policy.

    Pass the keywords from `graph` onwards in the algorithm's `policy_kwargs`. The other xlvin policies accept them too.

    :param observation_space: A `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary`, or a non-nested `Dict` of those.
    :param action_space: A `Discrete`, `MultiDiscrete`, `MultiBinary`, or bounded floating-point `Box`.
    :param lr_schedule: A function from the remaining progress (1 to 0) to the learning rate.
    :param graph: The graph to plan on. `"tree"` is a search tree from the current state. `"grid"` has a node for each
        cell of a map observation, and ignores `depth`, `memory`, `latent`, `latent_size` and `hidden_size`. The
        default, `"auto"`, selects the grid for a floating-point `Box` of shape (channels, rows, columns) within [0, 1]
        with at most 1,024 actions, and otherwise the tree. In a fitted planner, the tree replaces that grid if the
        transitions show no agent after 750 steps, or rewards or terminations that depend on moving objects.
    :param cell_size: The side of one map cell in pixels, from 1 to 64. Setting it selects the grid. By default it is
        inferred from the transitions.
    :param executor: `"pretrained"` (the default), or the path of a file from `save_executor`. The ablations are
        `"random"` (frozen and untrained), `"exact"` (exact Bellman backups) and `"none"` (no backups; a network
        predicts the action values).
    :param depth: The depth of the search tree, from 1 to 64. In a fitted planner, the root expands every candidate, a
        deeper level expands all discrete actions if that gives at most 100 edges, and any other level follows the
        actor. The default is 4, or 2 with sampled candidates, or 1 if `latent` is `"task"` or `"extractor"`. End to
        end, every level expands every candidate. The default is then 2 if that gives at most 1,000 leaves (100 with
        sampled candidates or one of those two latents), and otherwise 1.
    :param memory: Whether a fitted planner also plans over the visited states. For `Discrete` observations and small
        products of categories it does so with a tabular model, and otherwise with a landmark graph, which directs only
        the exploration. The default is True.
    :param skip: Whether the skip connection contributes to the action logits, and in a fitted tree the critic's
        estimates at the root to the plan. The default is True.
    :param latent: The state representation to plan in. `"observation"` is the observation itself. `"learned"` is an
        embedding that is trained with the world model. `"task"` is an embedding that is also trained to predict values,
        with a CNN for images. `"extractor"` is `"task"` on top of a copy of `features_extractor_class`. The default,
        `"auto"`, selects `"observation"` for up to 128 features or a tabular model, and otherwise `"extractor"` if
        there is a custom extractor, `"task"` for images and a fitted planner's vectors, and `"learned"` for the rest.
    :param latent_size: The dimension of a learned embedding, from 1 to 1,024. The default is 16. For `"task"` and
        `"extractor"` it is 64, or 128 end to end with sampled candidates.
    :param hidden_size: The hidden layer width of the planner's networks, from 1 to 1,024. The default is 128, or 64 end
        to end if `latent` is `"observation"` or `"learned"`.
    :param proposal: How the tree selects the candidate actions to expand in each state. `"all"` expands every action,
        up to 1,024. `"gaussian"` uses a learned Gaussian, and requires a `Box`. `"policy"` samples from learned
        categorical distributions that imitate their best samples according to the critic, and `"sampler"` trains those
        through a Gumbel softmax instead. `"fixed"` uses an untrained distribution. The default, `"auto"`, selects
        `"all"` for up to 64 actions (1,024 with a tabular model or the grid), `"gaussian"` for a `Box`, and otherwise
        `"policy"`. In a fitted planner, the proposal is also the actor.
    :param candidates: The number of sampled candidate actions per expanded state, from 2 to 1,024. The default is 9 for
        a `Box` (5 end to end if it has one dimension), and otherwise 16.
    :param world_model: The path of a file from `save_world_model`. That world model stays frozen, and only an encoder
        is trained for it. It requires `XLVIN` or `WorldModelCallback`.
    :param history_length: The number of earlier observations and actions that the encoder also receives, from 0 (the
        default) to 32, for systems with delays or unobserved state. `predict` carries them in `state`. It requires
        `XLVIN`, and selects the tree with a neural world model.
    :param kwargs: The keywords of SB3's `ActorCriticPolicy`, such as `net_arch`. The network keywords configure the
        skip connection. For a `Box`, `log_std_init` refers to actions that are scaled to [-1, 1]. The exception is gSDE
        with `full_std=False` and more than one action dimension, where it is in the env's units.
    :raises InputError: If a space is unsupported or a keyword is invalid. An unreadable `executor` or `world_model`
        file raises it at the policy's first use.
    """

    # For a Box action space, the distribution's mean is `action_offset + action_scale * decoder_output`.
    action_offset: Tensor
    action_scale: Tensor

    @limit_to_one_thread
    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        planner_kwargs = pop_planner_kwargs(observation_space, action_space, kwargs)
        if isinstance(observation_space, spaces.Dict):
            kwargs.setdefault("features_extractor_class", SpaceExtractor)
        if (
            kwargs.get("optimizer_kwargs") is None
            and kwargs.get("optimizer_class", torch.optim.Adam) is torch.optim.Adam
        ):
            kwargs["optimizer_kwargs"] = {"eps": 1e-5, "fused": True}  # SB3's default epsilon, with the faster kernel
        self._initial_settings = PlannerSettings(**planner_kwargs)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        del self.action_net, self.value_net  # replaced by the planner's decoder
        if isinstance(action_space, spaces.Discrete):
            self.action_dist = LazyCategoricalDistribution(int(action_space.n))
        if isinstance(action_space, spaces.Box):
            self._init_action_scaling(ContinuousActionCodec(action_space))
        self.add_planner(planner_kwargs, self)
        self._stateless_call_count = 0
        self.safety = SafetyLayer()  # `XLVIN` gives it the user's functions
        limit_optimizer_threads(self.optimizer)

    def _init_action_scaling(self, action_codec: ContinuousActionCodec) -> None:
        """Scale the mean, and `log_std` if it has an entry per action dimension, from [-1, 1] to the action bounds."""
        offset = to_float_tensor(action_codec.midpoint)  # (high + low) / 2
        scale = to_float_tensor(action_codec.half_range)  # (high - low) / 2
        if self.squash_output:  # SB3 rescales the output of tanh to the bounds
            offset = 0 * offset
            scale = torch.full_like(scale, PRE_TANH_ACTION_SCALE)
        elif self.log_std.shape[-1] == len(scale):  # gSDE with full_std=False shares one entry among all dimensions
            self.log_std.data += torch.where(scale > 0, scale, 1).log()
        self.register_buffer("action_offset", offset, persistent=False)
        self.register_buffer("action_scale", scale, persistent=False)

    def _get_plan_feature_count(self, settings: PlannerSettings) -> int | None:
        """Return the size of `Plan.features` if they replace the features extractor's output, and otherwise None.

        For the grid planner, these features are the cells around the agent, so their size is independent of the map
        size. For images, they are the planner's embedding.
        """
        if is_custom_extractor(self.features_extractor_class):
            return None
        if settings.graph == "grid":
            return NEIGHBORHOOD_CELL_COUNT * MapEncoder(cast(spaces.Box, self.observation_space)).size
        if settings.latent == "task" and any(map(is_image, get_subspaces(self.observation_space))):
            return settings.latent_size
        return None

    def _build_mlp_extractor(self) -> None:
        plan_feature_count = self._get_plan_feature_count(self._resolve_settings(self._initial_settings))
        self.features_dim = plan_feature_count or self.features_extractor.features_dim
        super()._build_mlp_extractor()

    def _configure_skip_connection(self, settings: PlannerSettings) -> tuple[int, int]:
        """Rebuild the MLPs if `settings` changes their input size. Return the actor and critic output sizes."""
        plan_feature_count = self._get_plan_feature_count(settings)
        self._uses_plan_features = plan_feature_count is not None
        if (features_dim := plan_feature_count or self.features_extractor.features_dim) != self.features_dim:
            self.features_dim = features_dim
            super()._build_mlp_extractor()
        return self.mlp_extractor.latent_dim_pi, self.mlp_extractor.latent_dim_vf

    def _has_same_skip_features(self, previous_settings: PlannerSettings) -> bool:
        return self._get_plan_feature_count(previous_settings) == self._get_plan_feature_count(self.settings)

    def get_extra_state(self) -> Tensor:
        """Return the planner's settings and format version as a tensor, which PyTorch adds to the state dict.

        :raises InputError: If the executor file or the world model file was unreadable.
        """
        self.raise_deferred_file_error()
        return super().get_extra_state()

    def obs_to_tensor(self, observation: np.ndarray | dict[str, np.ndarray]) -> tuple[PyTorchObs, bool]:
        """Convert an observation or a batch to tensors as SB3 does. The grid planner accepts maps of any size.

        :param observation: One observation, or a batch of observations.
        :return: The batched tensors, and whether `observation` was a batch.
        :raises InputError: If a map is too large, has the wrong number of axes or channels, or is not finite.
        """
        if self.settings.graph != "grid" or isinstance(observation, dict):
            return super().obs_to_tensor(observation)
        maps = make_map_batch(observation, cast(spaces.Box, self.observation_space))
        return torch.from_numpy(maps).to(self.planner.decoder.scale.device), np.ndim(observation) == 4

    def _extract_mlp_inputs(self, obs: PyTorchObs, plan: Plan, extractor: nn.Module) -> Tensor:
        """Return the input of the skip connection's MLP, shape [batch_size, features_dim]."""
        if self._uses_plan_features:
            return cast(Tensor, plan.features)
        inputs = preprocess_observations(obs, self.observation_space, self.normalize_images, plan.root.dtype)
        if type(extractor) is FlattenExtractor:  # avoids the overhead of two module calls, which exceeds the work
            return cast(Tensor, inputs).flatten(1)
        try:
            return extractor(inputs)
        except RuntimeError as error:
            if self.settings.graph != "grid" or cast(Tensor, inputs).shape[1:] == self.observation_space.shape:
                raise
            raise InputError(
                f"The features extractor failed on a map of shape {tuple(cast(Tensor, inputs).shape[1:])}: {error}. "
                "To act on maps of any size, omit features_extractor_class or use one that accepts any input size."
            ) from error

    def compute_skip_features(self, obs: PyTorchObs, plan: Plan) -> SkipFeatures:
        """Return the skip connection's outputs for the actor and the critic. `plan` is the plan for `obs`."""
        actor_inputs = self._extract_mlp_inputs(obs, plan, self.pi_features_extractor)
        if self.share_features_extractor:
            critic_inputs = actor_inputs
        else:
            critic_inputs = self._extract_mlp_inputs(obs, plan, self.vf_features_extractor)
        mlp = self.mlp_extractor
        return SkipFeatures(mlp.forward_actor(actor_inputs), mlp.forward_critic(critic_inputs))

    def _make_distribution(self, logits: Tensor, actor_features: Tensor) -> Distribution:
        """Return the action distribution for the decoder's output. For a `Box`, `logits` is the mean in [-1, 1]."""
        if isinstance(self.action_space, spaces.MultiBinary):  # two logits per bit give one Bernoulli logit
            return self.action_dist.proba_distribution(logits[:, 1::2] - logits[:, ::2])
        if not isinstance(self.action_space, spaces.Box):
            return self.action_dist.proba_distribution(logits)
        sde_inputs = [actor_features] if isinstance(self.action_dist, StateDependentNoiseDistribution) else []
        mean_actions = self.action_offset + self.action_scale * logits
        return self.action_dist.proba_distribution(mean_actions, self.log_std, *sde_inputs)

    def _compute_distribution_and_values(
        self, obs: PyTorchObs, use_plan_cache: bool = True
    ) -> tuple[Distribution, Tensor]:
        """Return the action distribution and the state values for `obs`.

        :param use_plan_cache: Whether to reuse the plans of the current rollout, which belong to the exploration policy
            if `WorldModelCallback` selected it. If False, the greedy policy's plans are computed anew.
        """
        plan, is_exploring = self.compute_plan(obs, use_plan_cache)
        skip_features = self.compute_skip_features(obs, plan)
        logits, values = self.planner.decoder.forward(plan, skip_features, is_exploring)
        return self._make_distribution(logits, skip_features.actor), values

    def _compute_inference_distribution(self, obs: PyTorchObs, plan: Plan | None = None) -> Distribution:
        """Return the action distribution for `predict`, which needs neither the exploration policy nor the critic."""
        plan = plan or self.compute_plan(obs, use_plan_cache=False)[0]
        actor_inputs = self._extract_mlp_inputs(obs, plan, self.pi_features_extractor)
        actor_features = self.mlp_extractor.forward_actor(actor_inputs)
        return self._make_distribution(self.planner.decoder.compute_logits(plan, actor_features), actor_features)

    @limit_to_one_thread
    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Select actions for a batch of observations.

        :param obs: The observations, shape [batch_size, ...].
        :param deterministic: Whether to return the mode of the greedy policy instead of a sample.
        :return: The actions [batch_size, ...], the state values [batch_size, 1] and the log-probabilities [batch_size].
        """
        distribution, values = self._compute_distribution_and_values(obs, use_plan_cache=not deterministic)
        actions = distribution.get_actions(deterministic)
        return actions.reshape(-1, *(self.action_space.shape or ())), values, distribution.log_prob(actions)

    @torch.inference_mode()
    @limit_to_one_thread
    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self._compute_inference_distribution(observation).get_actions(deterministic)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the action for an observation, or the actions for a batch, and the state for the next call.

        :param observation: One observation, or a batch.
        :param state: With `history_length`, the state that the previous call returned, or None at the first one. It
            assumes that the returned action was applied.
        :param episode_start: With `history_length`, whether each observation starts an episode.
        :param deterministic: Whether to return the most probable action.
        :param action_masks: True for each valid action, in sb3-contrib's layout. Without it, a planner that was trained
            with masks uses its prediction of them.
        :raises InputError: If, with masks, a history or a constraint, the observation is not finite, `state` or
            `action_masks` has the wrong shape, or a constraint function is missing.
        """
        self.check_constraint_is_set()
        has_safety_functions = self.safety.safety_filter is not None or self.safety.fallback_policy is not None
        if action_masks is None and not (self.settings.history_length or has_safety_functions):
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        observations, is_batch = self.obs_to_tensor(observation)
        actions, histories = self._predict_in_context(observations, state, episode_start, deterministic, action_masks)
        return actions if is_batch else actions.squeeze(0), state if histories is None else (histories,)

    @torch.inference_mode()
    @limit_to_one_thread
    def _predict_in_context(
        self,
        observations: PyTorchObs,
        state: tuple[np.ndarray, ...] | None,
        episode_start: np.ndarray | None,
        deterministic: bool,
        action_masks: Any,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a batch of actions that respect the masks and the constraint, and the histories after them."""
        self.raise_deferred_file_error()
        planner = self.planner
        batch = planner.concatenate_observations(observations)
        if not batch.isfinite().all():
            raise InputError("observation contains NaN or infinity, so no valid or safe action can be selected.")
        if not (state is None or isinstance(state, tuple | list)):
            raise InputError(f"state must be None or the tuple that the previous call returned, got {state!r:.40}.")
        self._warn_if_state_is_omitted(state is None and episode_start is None)
        is_start = np.broadcast_to(np.asarray(episode_start, bool).ravel(), len(batch))  # None is False
        inputs = planner.append_histories(batch, None if state is None else np.asarray(state[0]), is_start)
        masks = None
        if action_masks is not None:
            masks = torch.from_numpy(validate_action_masks(self.action_space, action_masks, len(batch))).to(
                batch.device
            )
        distribution = self._compute_inference_distribution(observations, planner.plan(inputs, masks=masks))
        actions = distribution.get_actions(deterministic).cpu().numpy()
        if isinstance(space := self.action_space, spaces.Box):
            actions = actions.reshape(-1, *space.shape)
            actions = self.unscale_action(actions) if self.squash_output else actions.clip(space.low, space.high)
        actions = self.safety.restrict_actions(planner, inputs, planner.actions.cast_to_space(actions), masks)
        return actions, planner.advance_histories(inputs, actions)

    def _warn_if_state_is_omitted(self, is_omitted: bool) -> None:
        self._stateless_call_count = self._stateless_call_count + 1 if is_omitted else 0
        if self.settings.history_length and self._stateless_call_count == MAX_STATELESS_CALLS:
            warnings.warn(
                f"predict was called {MAX_STATELESS_CALLS} times in a row without state, so it takes every observation "
                "as the start of an episode, and its actions and constraint checks ignore the history. Write `action, "
                "state = model.predict(observation, state)`, or pass episode_start=True if each does start an episode.",
                stacklevel=2,
            )

    def check_constraint_is_set(self) -> None:
        """Raise `InputError` if this policy's parameters come from a model with a constraint that it does not have."""
        if self.requires_constraint and self.safety.safety_filter is None:
            raise InputError(
                "These parameters were saved with a constraint_function, which is not stored in the file. Load the "
                "whole model with XLVIN.load(path, constraint_function=...), or assign model.constraint_function."
            )

    @limit_to_one_thread
    def evaluate_actions(self, obs: PyTorchObs, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Evaluate actions under the current policy.

        :param obs: The observations, shape [batch_size, ...].
        :param actions: One action per observation, shape [batch_size, ...].
        :return: The state values [batch_size, 1], the log-probabilities [batch_size] and the entropies [batch_size].
            The entropies are None if the distribution has no closed form for them.
        """
        distribution, values = self._compute_distribution_and_values(obs)
        return values, distribution.log_prob(actions), distribution.entropy()

    @limit_to_one_thread
    def get_distribution(self, obs: PyTorchObs) -> Distribution:
        """Return the action distribution for the batch of observations `obs`."""
        return self._compute_distribution_and_values(obs)[0]

    @limit_to_one_thread
    def predict_values(self, obs: PyTorchObs) -> Tensor:
        """Return the state values of the batch of observations `obs`, shape [batch_size, 1]."""
        return self._compute_distribution_and_values(obs)[1]

    def set_training_mode(self, mode: bool) -> None:
        """Switch to training mode if `mode` is True, and otherwise to evaluation mode."""
        # `predict` calls this every time, and traversing the submodules takes as long as planning.
        if mode != self.training:
            self.train(mode)
            # A rollout's cached plans and exploration setting apply until its gradient update ends, which is this
            # switch to evaluation mode. `WorldModelCallback` cannot reset them if an exception interrupts `learn`.
            if not mode:
                self.disable_plan_cache()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        sb3_kwargs = {name: value for name, value in super()._get_constructor_parameters().items() if value is not None}
        return {**sb3_kwargs, "share_features_extractor": self.share_features_extractor, **asdict(self.settings)}

    def __getattr__(self, name: str) -> Any:
        """Raise a `TypeError` that names the correct policy if an incompatible algorithm reads its own attribute."""
        if name in INCOMPATIBLE_ALGORITHM_HINTS:
            raise TypeError(
                f"{type(self).__name__} supports only XLVIN and on-policy algorithms such as PPO. "
                f"{INCOMPATIBLE_ALGORITHM_HINTS[name]}."
            )
        return super().__getattr__(name)
