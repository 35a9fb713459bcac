"""Train a planner on stored transitions alone, and estimate how good the result is."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from xlvin.planning.data.episodes import find_episodes
from xlvin.planning.data.rewards import RewardStatistics
from xlvin.planning.data.training_data import TrainingData
from xlvin.planning.graphs.forecast import PARTICLE_COUNT, run_forecast
from xlvin.planning.graphs.model_search import ModelSearch
from xlvin.planning.learner import Learner
from xlvin.planning.training.actor_critic import ActorCriticTrainer

DEFAULT_GRADIENT_STEP_RANGE = (1500, 6000)
FIT_GRADIENT_STEPS = 50  # between two updates of the statistics
MAX_SCHEDULE_TRANSITIONS = 10_000  # more of them would lower the learning rate, although training has just begun
HELD_OUT_FRACTION = 0.1  # of the episodes
HELD_OUT_PHASE_FRACTION = 0.7  # of the gradient steps; the remaining ones train on all episodes
MAX_HELD_OUT_EPISODES = 64
MAX_EPISODE_STEPS = 200  # longer episodes are split, because the model's error grows with every step
MIN_EPISODE_COUNT = 10  # fewer episodes are split too
UNCALIBRATED_NOTE = (
    "\nThe model mispredicts the logged return by over a quarter, so do not rely on its prediction for the new policy. "
    "Use more gradient steps, more data or a history."
)


@dataclass(frozen=True)
class OfflineReport:
    """The result of `XLVIN.learn_offline`. `print` formats it.

    The errors are measured on held-out episodes, before the last part of training includes them. The returns are means
    over the same episodes, without discounting. With a constraint, rewards include the penalty near its limit. All
    five are None without a neural world model.

    :param transition_count: The number of stored transitions.
    :param held_out_count: The number of those in the held-out episodes.
    :param state_error: The root mean square error of the predicted next state, as a fraction of that of predicting no
        change. It includes the system's own noise.
    :param reward_error: The root mean square error of the predicted reward, as a fraction of the rewards' standard
        deviation.
    :param logged_return: The return in the logs.
    :param predicted_logged_return: The model's prediction of that return, from the first state and the logged actions.
        Its distance from `logged_return` indicates how far `predicted_return` can be trusted.
    :param predicted_return: The model's prediction of the new policy's return from the same first states. It tends to
        be optimistic, because the policy was optimized in the same model.
    """

    transition_count: int
    held_out_count: int = 0
    state_error: float | None = None
    reward_error: float | None = None
    logged_return: float | None = None
    predicted_logged_return: float | None = None
    predicted_return: float | None = None

    @property
    def is_calibrated(self) -> bool:
        """Whether the error of `predicted_logged_return` is within a quarter of `logged_return`."""
        if self.logged_return is None or self.predicted_logged_return is None:
            return False
        return abs(self.predicted_logged_return - self.logged_return) <= abs(self.logged_return) / 4

    def __str__(self) -> str:
        title = f"Trained on {self.transition_count:,} transitions."
        if self.state_error is None:
            return f"{title} This planner has no neural world model to evaluate."
        return (
            f"{title} On {self.held_out_count:,} that were held out:\n"
            f"  next-state error, relative to predicting no change: {self.state_error:.3f}\n"
            f"  reward error, relative to predicting the mean:      {self.reward_error:.3f}\n"
            f"  return of the logged policy:                        {self.logged_return:.4g}\n"
            f"  predicted return of the logged policy:              {self.predicted_logged_return:.4g}\n"
            f"  predicted return of the new policy:                 {self.predicted_return:.4g}"
        ) + ("" if self.is_calibrated else UNCALIBRATED_NOTE)


@torch.no_grad()
def train_offline(
    learner: Learner,
    training_data: TrainingData,
    gradient_steps: int | None,
    report_progress: Callable[[int, int], None],
) -> OfflineReport:
    """Train the planner of `learner`, whose trainer is an `ActorCriticTrainer`, with a learning rate that decays to 0.

    :param learner: The learner.
    :param training_data: All stored transitions.
    :param gradient_steps: The total. By default it is what collecting the transitions online would have run, within
        `DEFAULT_GRADIENT_STEP_RANGE`.
    :param report_progress: Receives the completed and the total gradient steps after each fit.
    """
    trainer, buffer = cast(ActorCriticTrainer, learner.trainer), training_data.buffer
    if gradient_steps is None:
        online_steps = trainer.count_gradient_steps(learner.config.gradient_steps, 0, len(buffer))
        gradient_steps = int(np.clip(online_steps, *DEFAULT_GRADIENT_STEP_RANGE))
    schedule_count = min(training_data.transition_count, MAX_SCHEDULE_TRANSITIONS)
    training_data = replace(training_data, transition_count=schedule_count)
    episodes = _select_held_out_episodes(training_data)
    held_out_indices = np.concatenate(episodes)
    kept_data = replace(training_data, buffer=buffer.copy_rows(np.delete(np.arange(len(buffer)), held_out_indices)))
    held_out_data = replace(training_data, buffer=learner.relabel(buffer.copy_rows(held_out_indices)))
    held_out_statistics = RewardStatistics.compute(held_out_data)
    relabeled_data = replace(training_data, buffer=learner.relabel(buffer))
    offset = len(relabeled_data.buffer) - len(buffer)  # `relabel` keeps the stored transitions last

    def run_fits(data: TrainingData, first_step: int, last_step: int) -> None:
        for step in range(first_step, last_step, FIT_GRADIENT_STEPS):
            learning_rate = data.learning_rate * min(1, 2 * (1 - step / gradient_steps))
            step_count = min(FIT_GRADIENT_STEPS, last_step - step)
            learner.fit_on(replace(data, gradient_steps=step_count, learning_rate=learning_rate), schedule_count)
            if data is kept_data:
                trainer.test_model(held_out_data, len(held_out_indices), held_out_statistics)
            report_progress(step + step_count, gradient_steps)

    held_out_steps = math.ceil(HELD_OUT_PHASE_FRACTION * gradient_steps)
    run_fits(kept_data, 0, held_out_steps)
    has_model = isinstance(learner.search, ModelSearch)
    errors = _compute_errors(learner, relabeled_data, offset + held_out_indices) if has_model else ()
    run_fits(training_data, held_out_steps, gradient_steps)
    learner.planner.fitted_transition_count = buffer.added_count
    returns = _compute_returns(learner, relabeled_data, [offset + episode for episode in episodes]) if has_model else ()
    return OfflineReport(len(buffer), len(held_out_indices), *errors, *returns)


def _select_held_out_episodes(training_data: TrainingData) -> list[np.ndarray]:
    """Return the indices of each of a few random episodes, of which long ones are split."""
    buffer = training_data.buffer
    order, lengths = find_episodes(buffer)
    max_length = min(MAX_EPISODE_STEPS, math.ceil(len(buffer) / MIN_EPISODE_COUNT))
    ends = lengths.cumsum()
    starts = np.flatnonzero((np.arange(len(order)) - np.repeat(ends - lengths, lengths)) % max_length == 0)
    ends = np.append(starts[1:], len(order))
    count = min(math.ceil(HELD_OUT_FRACTION * len(starts)), MAX_HELD_OUT_EPISODES)
    return [order[starts[index] : ends[index]] for index in training_data.rng.choice(len(starts), count, replace=False)]


def _compute_errors(learner: Learner, training_data: TrainingData, indices: np.ndarray) -> tuple[float, float]:
    """Return `state_error` and `reward_error` of `OfflineReport` on the transitions at `indices`."""
    model, encoder = cast(ModelSearch, learner.search).world_model, learner.planner.encoder
    batch = training_data.get_batch(indices[: training_data.chunk_size])
    states, next_states = encoder(batch.observations), encoder(batch.successors)
    dynamics = model.predict_dynamics(states, batch.actions)
    # A single member's outputs exempt the rewards from the pessimism.
    rewards = model.predict_outcomes([dynamics._replace(member_outputs=dynamics.member_outputs[:1])])[0][:, 0]

    def compute_state_error(predictions: Tensor) -> Tensor:
        differences = (predictions - next_states)[:, : model.predicted_size] / model.change_scale
        return (differences * (1 - batch.terminated).unsqueeze(1)).norm()

    state_error = compute_state_error(dynamics.next_states) / compute_state_error(states)
    reward_error = (rewards - batch.rewards).norm() / (batch.rewards - batch.rewards.mean()).norm()
    return float(state_error), float(reward_error)


def _compute_returns(learner: Learner, training_data: TrainingData, episodes: list[np.ndarray]) -> tuple[float, ...]:
    """Return the three returns of `OfflineReport` for `episodes`."""
    search, horizon = cast(ModelSearch, learner.search), max(map(len, episodes))
    indices = np.stack([np.pad(episode, (0, horizon - len(episode)), "edge") for episode in episodes], 1)  # [H, N]
    is_logged = training_data.to_tensor(np.arange(horizon)[:, None] < [len(episode) for episode in episodes])
    # The new policy may last longer than a logged episode that terminated, but not than one that was truncated.
    is_allowed = is_logged.maximum(training_data.get_column("terminated", indices[-1]))
    states = learner.planner.encoder(training_data.get_column("observations", indices[0]))

    def replay_actions(step: int, _particles: Tensor) -> Tensor:
        return training_data.get_column("actions", indices[step]).repeat(PARTICLE_COUNT, 1)

    def select_actions(_step: int, particles: Tensor) -> Tensor:
        return search.candidates.select_actions(particles, search.critic)

    rewards = [training_data.get_column("rewards", indices.ravel()).view(indices.shape) * is_logged]
    for policy, is_counted in ((replay_actions, is_logged), (select_actions, is_allowed)):
        forecast = run_forecast(search.world_model, states, policy, horizon)
        rewards.append((forecast.rewards * forecast.reach_probabilities).mean(1) * is_counted)
    return tuple(float(step_rewards.sum(0).mean()) for step_rewards in rewards)
