"""The hyperparameters of the learner. One set of defaults serves every env.

Rewards are measured in units of `RewardStatistics.scale`, and states in standard deviations.
"""

from dataclasses import dataclass

from xlvin.validation import validate_int


@dataclass(frozen=True)
class ActorCriticConfig:
    """The training of the encoder, the world model, the critic and the actor."""

    gradient_step_interval: int = 340  # the number of env steps that `LearnerConfig.gradient_steps` refers to
    critic_steps: int = 1  # cheaper gradient steps of the critic alone, after each one of all networks
    greedy_critic_steps: int = 2  # replaces `critic_steps` for a greedy actor, which needs no rollout gradients
    # Without good rollouts, the critic learns n-step returns of the stored transitions, although they are off-policy.
    return_steps: int = 3
    poor_model_weight: float = 0.6  # the measured weight below which rollouts are not good
    batch_size: int = 128  # stored transitions per gradient step
    recent_fraction: float = 0.15  # of a batch, sampled from the latest transitions, so that new data is learned early
    recent_count: int = 1000  # the number of transitions that count as the latest
    # Of a batch, sampled from rarely visited states. Once a policy holds its goal, most transitions are nearly equal.
    rare_fraction: float = 0.55
    terminal_count: int = 6  # terminal transitions that are added to a batch, because they are rare and matter most
    rollout_transitions: int = 192  # model transitions per gradient step, over all rollouts
    random_start_fraction: float = 0.2  # of the rollouts start with a random action, so the critic learns all actions
    actor_trace_decay: float = 0.8  # lambda of the lambda-returns, in rollouts that are differentiated
    # Rollouts without gradients are longer, and form a pool from which several gradient steps sample critic targets.
    pool_trace_decay: float = 0.92
    pool_transitions: int = 4096  # at most
    pool_interval: int = 12  # gradient steps of all networks
    # The bounds on the model's measured weight against the critic, which is lambda in the search tree.
    min_model_weight: float = 0.1
    max_model_weight: float = 0.85
    epsilon: float = 0.05  # the probability of a random action in a rollout, if the actor is greedy over candidates
    target_action_std: float = 0.3  # a Gaussian actor's entropy bonus is tuned to reach it; actions span [-1, 1]
    max_entropy_weight: float = 0.1
    # Unless terminations limit it, the effective horizon 1 / (1 - gamma) starts short, which lowers the variance of the
    # targets, and grows linearly to that of the user's gamma.
    initial_horizon: float = 12.0
    horizon_growth: float = 0.012  # per env step
    # Learning rates, as multiples of the user's `learning_rate`, which the encoder uses unchanged.
    model_learning_rate_scale: float = 8.0
    actor_critic_learning_rate_scale: float = 2.0
    model_weight_decay: float = 0.1
    weight_decay: float = 0.03
    polyak_rate: float = 0.03  # the planner's networks are moving averages of the trained ones, at this rate
    critic_polyak_rate: float = 0.08  # higher, so that values propagate faster
    transition_gradient_scale: float = 0.1  # on a learned encoder, so that predictability does not outweigh rewards
    pessimism: float = 1.0  # offline, the penalty on model transitions per multiple of the typical disagreement
    # After these numbers of env steps, the learning rates and the gradient steps per env step decay as 1 / sqrt(steps).
    learning_rate_decay_start: int = 5000
    gradient_step_decay_start: int = 10_000


@dataclass(frozen=True)
class LandmarkConfig:
    """The landmark graph, which directs exploration."""

    max_edges: int = 4000
    neighbor_count: int = 5  # the landmarks from which a state's value is interpolated
    action_repeat: int = 4  # env steps per edge; one step would rarely pass the nearest landmarks
    sweep_count: int = 60  # executor steps, so the graph looks 240 env steps ahead
    novelty_weight: float = 2.0  # the bonus per env step in the most novel states, in reward ranges
    novelty_decay_steps: int = 4000  # the bonus has halved after this many env steps
    resolution: float = 0.3  # the bonus is halved if edges end this far from their nearest landmark
    min_reliability: float = 0.05  # a smaller factor on the bonus becomes 0, and random actions explore instead


@dataclass(frozen=True)
class ExplorationConfig:
    """The behavior policy, which alternates between exploration phases and greedy phases."""

    warmup_steps: int = 200  # env steps in which a planner with networks repeats random actions
    fallback_warmup_steps: int = 500  # env steps in which a fallback policy acts, if there is one
    max_phase_steps: int = 200
    # Factors on a Gaussian actor's standard deviation. Greedy phases reveal where the final policy stalls.
    exploration_std_scale: float = 1.3
    greedy_std_scale: float = 0.6
    # Exploration phases add correlated noise to a Gaussian actor, which moves a body further than white noise does.
    correlated_noise_std: float = 0.6
    noise_correlation: float = 0.9  # between consecutive env steps
    correlated_noise_decay_steps: int = 3000  # the standard deviation has halved after this many env steps
    planned_action_std: float = 0.15  # the noise on a continuous action that a search selected
    action_repeat_exponent: float = 2.0  # of the Zipf distribution of the duration of a random action
    max_action_repeat: int = 100
    action_repeat_decay_steps: int = 1000  # the probability of starting a repeat has halved after this many env steps


@dataclass(frozen=True)
class ConstraintConfig:
    """The safety filter, and the penalty that teaches the actor to keep clear of the constraint."""

    horizon: int = 10  # env steps
    margin_stds: float = 2.5  # standard deviations of the forecast, which are added to the constraint's predicted value
    penalty_width_stds: float = 0.25  # the penalty starts this many standard deviations of the stored values before 0


@dataclass(frozen=True)
class LearnerConfig:
    """All hyperparameters of a `Learner`."""

    capacity: int = 100_000  # transitions
    gradient_steps: int = 200  # of all networks, per `gradient_step_interval` env steps
    logit_gap: float = 4.0  # the mean difference between the logits of the best and the worst action
    restriction_steps: int = 2000  # env steps over which the restriction to the actions in the logs is lifted
    actor_critic: ActorCriticConfig = ActorCriticConfig()
    landmarks: LandmarkConfig = LandmarkConfig()
    exploration: ExplorationConfig = ExplorationConfig()
    constraints: ConstraintConfig = ConstraintConfig()

    def __post_init__(self) -> None:
        for name in ("capacity", "gradient_steps"):
            object.__setattr__(self, name, validate_int(name, getattr(self, name)))
