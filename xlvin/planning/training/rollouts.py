"""Roll out a policy in the world model, and let the executor compute the lambda-returns."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xlvin.executor.processor import Processor
from xlvin.planning.config import ActorCriticConfig
from xlvin.planning.graphs.model_search import ModelSearch
from xlvin.planning.graphs.tree import Level, Tree
from xlvin.planning.models.proposals import Candidates, pair_states_with_actions
from xlvin.planning.models.world_model import MEMBER_COUNT, WorldModel

MIN_ROLLOUT_COUNT = 4


class Rollouts(NamedTuple):
    """The M model transitions of N rollouts. Only `returns` has a gradient."""

    states: Tensor  # [M, D]
    actions: Tensor  # [M, F]
    targets: Tensor  # [M, 1], the backed-up action values
    weights: Tensor  # [M, 1], the discounted probability of reaching each state
    returns: Tensor  # [N, 1], the actor's objective: the lambda-return, divided by the sum of its steps' weights


def run_actor_rollouts(
    search: ModelSearch, actor: Candidates, states: Tensor, config: ActorCriticConfig, rng: np.random.Generator
) -> Rollouts:
    """Return rollouts of a differentiable actor, whose returns have a gradient through the world model.

    :param search: Provides the world model, the critic and the executor.
    :param actor: Selects the actions.
    :param states: [B, D]. The rollouts start from as many of the first rows as `config.rollout_transitions` allows.
    :param config: The hyperparameters.
    :param rng: The source of the noise.
    """
    model, critic, trace_decay = search.world_model, search.critic, config.actor_trace_decay
    noises = _sample_noise(model, states, trace_decay, config.rollout_transitions, rng)
    count = noises.shape[1]
    random_count = round(config.random_start_fraction * count)
    random_actions = torch.from_numpy(actor.codec.encode(actor.codec.sample(rng, random_count))).to(states)
    random_actions = actor.restrict(states[count - random_count : count], random_actions)
    actor_actions = actor.sample_actions(states[: count - random_count], critic, config, rng)
    step_states, step_actions, steps = [states[:count]], [torch.cat([actor_actions, random_actions])], []
    for noise in noises:
        steps.append(model.predict_dynamics(step_states[-1], step_actions[-1], splits_rows=not model.pessimism))
        step_states.append(model.sample_next_states(steps[-1], noise))
        step_actions.append(actor.sample_actions(step_states[-1], critic, config, rng))
    states, actions = torch.cat(step_states), torch.cat(step_actions)
    estimates = critic.forward(states, actions)
    rewards, continuations = model.predict_outcomes(steps)
    discounts = model.gamma * continuations

    columns = (column.unsqueeze(1).split(count) for column in (discounts, rewards, actions, estimates))
    levels = [Level(*fields) for fields in zip(*columns, strict=False)]  # the last states are leaves
    targets = compute_targets(search.executor, Tree(levels, estimates[-count:], trace_decay))
    step_weight_sum = sum(trace_decay**step for step in range(len(step_states)))
    returns = estimates[:count].lerp(targets[:count], trace_decay) / step_weight_sum
    weights = _compute_weights(discounts.detach().view(-1, count)).view(-1, 1)
    return Rollouts(states.detach()[:-count], actions.detach()[:-count], targets.detach(), weights, returns)


@torch.no_grad()
def run_lookahead_rollouts(
    search: ModelSearch, states: Tensor, config: ActorCriticConfig, rng: np.random.Generator
) -> Rollouts:
    """Return rollouts that back up every candidate at each step, and follow the best one epsilon-greedily.

    All candidates of a state get a target from the same rollout, so its noise cancels in their differences. The
    arguments are those of `run_actor_rollouts`.
    """
    model, actor, trace_decay = search.world_model, search.candidates, config.pool_trace_decay
    noises = _sample_noise(model, states, trace_decay, config.pool_transitions // actor.count, rng)
    count = noises.shape[1]
    states, first_rows = states[:count], actor.count * torch.arange(count, device=states.device)
    is_random = torch.from_numpy(rng.random(noises.shape[:2]) < config.epsilon).to(states.device)
    random_indices = torch.from_numpy(rng.integers(actor.count, size=noises.shape[:2])).to(states.device)
    steps = []
    for step, noise in enumerate(noises):
        candidates = actor.restrict(states, actor.forward(states))
        pairs = pair_states_with_actions(states, candidates)
        dynamics = model.predict_dynamics(*pairs)
        rewards, continuations = model.predict_outcomes([dynamics])
        discounts, next_values = model.gamma * continuations, search.estimate_values(dynamics.next_states)
        level = Level(discounts.view(count, -1, 1), rewards.view(count, -1, 1), candidates)
        action_values = compute_targets(search.executor, Tree([level], next_values)).view(count, -1)
        rows = first_rows + torch.where(is_random[step], random_indices[step], action_values.argmax(1))
        steps.append((*pairs, action_values, discounts[rows], next_values[rows]))
        # The noise is added after the choice, which could otherwise select lucky outcomes.
        states = model.sample_next_states(dynamics, noise.repeat_interleave(actor.count, 0))[rows]
    all_states, actions, action_values, discounts, next_values = map(torch.cat, zip(*steps, strict=True))

    # A state's lambda-return is its one-step value, plus a fraction of the amount by which the next return exceeds the
    # estimate of it. Every candidate's target gets the same correction.
    values = action_values.amax(1, keepdim=True).lerp(action_values.mean(1, keepdim=True), config.epsilon)
    traces = trace_decay * discounts
    columns = (column.unsqueeze(1).split(count) for column in (traces, values - traces * next_values, values))
    tree = Tree([Level(*fields) for fields in zip(*columns, strict=True)], search.estimate_values(states))
    returns = compute_targets(search.executor, tree)
    weights = _compute_weights(discounts.view(-1, count))
    targets = (action_values + returns - values).view(-1, 1)
    return Rollouts(all_states, actions, targets, weights.repeat_interleave(actor.count).unsqueeze(1), returns[:count])


def sample_rollout_steps(rollouts: Rollouts, candidate_count: int, count: int, rng: np.random.Generator) -> Rollouts:
    """Return about `count` transitions of `rollouts`: all `candidate_count` of each state, drawn by its weight."""
    weights = rollouts.weights[::candidate_count, 0].double().cpu().numpy()
    state_indices = rng.choice(
        len(weights), max(count // candidate_count, MIN_ROLLOUT_COUNT), p=weights / weights.sum()
    )
    rows = torch.from_numpy(candidate_count * state_indices[:, None] + np.arange(candidate_count)).flatten()
    targets = rollouts.targets[rows]
    return Rollouts(rollouts.states[rows], rollouts.actions[rows], targets, torch.ones_like(targets), rollouts.returns)


def compute_targets(executor: Processor, tree: Tree) -> Tensor:
    """Return the backed-up value of every edge of `tree`, [edge count, 1]. All levels must have the same branching."""
    return executor.decode_messages(torch.cat(tree.run_backups(executor)))[..., 0].reshape(-1, 1)


def _sample_noise(
    model: WorldModel, states: Tensor, trace_decay: float, transition_count: int, rng: np.random.Generator
) -> Tensor:
    """Return the state noise of rollouts with about `transition_count` steps in total, [length, rollout count, P]."""
    length = max(round(0.75 / (1 - trace_decay)), 2)  # later steps would have little weight in the lambda-return
    count = min(max(transition_count // length, MIN_ROLLOUT_COUNT), len(states))
    count -= count % MEMBER_COUNT
    return torch.from_numpy(rng.standard_normal((length, count, model.predicted_size))).to(states)


def _compute_weights(discounts: Tensor) -> Tensor:
    """Return the weight of each step, given the discounts of all steps, [length, rollout count]."""
    return torch.cat([torch.ones_like(discounts[:1]), discounts[:-1]]).cumprod(0)
