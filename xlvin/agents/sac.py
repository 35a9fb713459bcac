"""`XLVINSACPolicy`, the policy for SB3's SAC. Saved models pickle the class by this module's path."""

from dataclasses import asdict, replace
from typing import Any, ClassVar

from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, Actor, SACPolicy
from torch import Tensor

from xlvin.agents.distributions import PRE_TANH_ACTION_SCALE
from xlvin.agents.extractors import SpaceExtractor, preprocess_observations
from xlvin.agents.planner_mixin import PlannerMixin, pop_planner_kwargs
from xlvin.errors import InputError
from xlvin.planning.settings import PlannerSettings
from xlvin.threads import limit_to_one_thread

DEFAULT_TREE_DEPTH = 1  # shallow, because SAC runs the planner on two minibatches per env step


class PlanningActor(PlannerMixin, Actor):
    """A SAC actor whose mean action is the planner's best candidate action plus a learned residual.

    SB3's `latent_pi` network is the skip connection that bypasses the planner. It feeds the residual and the standard
    deviation.
    """

    # The defaults with `WorldModelCallback`. Given skip features, SAC trains the residual to cancel the planner's
    # output, and their sum then jumps each time that the callback retrains the planner.
    _fitted_mode_defaults: ClassVar[dict[str, Any]] = {"skip": False}

    def __init__(self, **actor_kwargs: Any) -> None:
        super().__init__(**actor_kwargs)
        del self.mu  # replaced by the planner's decoder

    def _configure_skip_connection(self, settings: PlannerSettings) -> tuple[int, None]:
        """Return the skip connection's output size, and None because this module has no state-value head."""
        return [self.features_dim, *self.net_arch][-1], None

    def _has_same_skip_features(self, previous_settings: PlannerSettings) -> bool:
        return previous_settings.skip == self.settings.skip

    def _resolve_settings(self, settings: PlannerSettings) -> PlannerSettings:
        return super()._resolve_settings(replace(settings, depth=settings.depth or DEFAULT_TREE_DEPTH))

    @limit_to_one_thread
    def get_action_dist_params(self, obs: PyTorchObs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the mean and the log standard deviation before tanh, and the distribution's extra keywords."""
        plan, _ = self.compute_plan(obs)  # the search's action values, and `plan.root`, the current state's embedding
        inputs = preprocess_observations(obs, self.observation_space, self.normalize_images, plan.root.dtype)
        skip_features = self.latent_pi(self.features_extractor(inputs))
        # For a Box action space, the "logits" are the unscaled mean action.
        mean = PRE_TANH_ACTION_SCALE * self.planner.decoder.compute_logits(plan, skip_features)
        if self.use_sde:
            clipped_mean = mean.clamp(-self.clip_mean, self.clip_mean) if self.clip_mean > 0 else mean
            return clipped_mean, self.log_std, {"latent_sde": skip_features}
        return mean, self.log_std(skip_features).clamp(LOG_STD_MIN, LOG_STD_MAX), {}  # type: ignore[operator]


class XLVINSACPolicy(SACPolicy):
    """A policy for SAC whose mean action is the planner's best candidate action plus a learned residual.

    SAC's actor loss trains the planner, unless `WorldModelCallback` trains it on stored transitions. The critics and
    the exploration noise are those of SB3's SAC.

    :param observation_space: The observation space. See `XLVINPolicy` for the supported types.
    :param action_space: A `Box` with finite bounds and a floating-point dtype.
    :param lr_schedule: A function from the remaining progress (1 to 0) to the learning rate.
    :param kwargs: The planner keywords of `XLVINPolicy`, and the keywords of SB3's `SACPolicy`, which configure the
        skip connection and the critics. `depth` defaults to 1. With `WorldModelCallback`, `skip` defaults to False.
    :raises InputError: If a space is unsupported or a planner keyword is invalid.
    """

    actor: PlanningActor

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Box, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        self._planner_kwargs = pop_planner_kwargs(observation_space, action_space, kwargs)
        if not isinstance(action_space, spaces.Box):
            raise InputError(
                f"XLVINSACPolicy supports only SAC with a Box action space, got {action_space}. PPO, A2C and XLVIN "
                "require XLVINPolicy, and DQN requires XLVINDQNPolicy."
            )
        kwargs.setdefault("features_extractor_class", SpaceExtractor)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> PlanningActor:
        """Return a new actor with a planner. It uses `features_extractor`, or a new extractor if that is None."""
        actor = PlanningActor(**self._update_features_extractor(self.actor_kwargs, features_extractor))
        actor.add_planner(self._planner_kwargs, self)
        return actor.to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            **super()._get_constructor_parameters(),
            "share_features_extractor": self.share_features_extractor,
            **asdict(self.actor.settings),
        }
