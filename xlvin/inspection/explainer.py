"""Build an `Explanation` of the action that a model takes for one observation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from xlvin.agents.inference import get_acting_module, use_inference_mode
from xlvin.datasets.masks import validate_action_masks
from xlvin.errors import InputError
from xlvin.evaluation.action_masks import accepts_action_masks
from xlvin.evaluation.episodes import EVALUATION_SEED
from xlvin.inspection.decisions import Decision, PolicyState, append_history, get_safety_filter, predict_decision
from xlvin.inspection.explanation import Explanation
from xlvin.inspection.feature_names import validate_feature_names
from xlvin.inspection.forecasts import compute_forecast
from xlvin.inspection.grid_plots import draw_plan
from xlvin.inspection.notes import (
    EPISODE_START_NOTE,
    describe_exclusions,
    describe_forecast,
    describe_planner,
    describe_table,
    describe_tree,
)
from xlvin.inspection.rollout_errors import (
    TransitionFunction,
    compute_rollout_errors,
    make_neural_transition_function,
    make_tabular_transition_function,
)
from xlvin.inspection.search_tree import (
    Branch,
    extract_tabular_branches,
    extract_tree_branches,
    format_action,
    rank_distinct_actions,
    reduce_value_channels,
)
from xlvin.inspection.state_values import compute_state_values
from xlvin.inspection.transitions import collect_transitions, encode_stored_transitions
from xlvin.planning.constraints import can_forecast_observations
from xlvin.planning.data.actions import ActionCodec, ContinuousActionCodec, DiscreteActionCodec
from xlvin.planning.graphs.search import Plan, TreeSearch
from xlvin.planning.graphs.table_search import TableSearch
from xlvin.planning.planner import Planner
from xlvin.validation import validate_int

# A candidate is an action that the planner evaluates at the root. These limits apply in order of descending value. The
# candidates that match the model's action and the planner's are always displayed and expanded in addition.
MAX_DISPLAYED_CANDIDATES = 9
MAX_EXPANDED_CANDIDATES = 2
MAX_ROLLOUT_DEPTH = 100  # env steps
RELATIVE_MATCH_TOLERANCE = 0.1  # between a continuous action and a candidate, as a fraction of the action range
RELATIVE_BACKUP_TOLERANCE = 1e-4  # a larger error of the executor, as a fraction of the largest value, is reported


def explain(
    model: BaseAlgorithm,
    observation: Any,
    env: gym.Env | None = None,
    *,
    depth: int = 8,
    seed: int = EVALUATION_SEED,
    feature_names: Sequence[str] | None = None,
    state: PolicyState = None,
    action_masks: Any = None,
) -> Explanation:
    """Explain `model.predict(observation, deterministic=True)`: its plan, its forecast and the world model's error.

    :param model: A trained SB3 algorithm with an xlvin policy. It is not modified, but its constraint function and
        its fallback policy are called as in `predict`.
    :param observation: One observation, as passed to `model.predict`. Under `VecNormalize`, the normalized one.
    :param env: A Gymnasium env, which is reset and run for 1,000 steps to collect test transitions for the world
        model. By default, the error is measured on the latest 1,000 training transitions, which underestimates it.
        It is unused if the planner has no world model.
    :param depth: The length of the forecast, and of the open-loop rollouts whose error is measured, from 1 to 100 env
        steps. With a constraint function, the forecast covers at least the safety filter's horizon.
    :param seed: Episode `i` of `env` is reset with `seed + i`.
    :param feature_names: One name per element of the flattened observation, with the entries of a `Dict` in the order
        of the space's keys. By default, they are the keys and the indices.
    :param state: As passed to `model.predict` with `observation`. With `history_length`, None starts an episode.
    :param action_masks: As passed to `model.predict` of XLVIN or MaskablePPO.
    :return: The explanation, which can be printed, or plotted with its `draw` method.
    :raises InputError: If the model has no planner or is untrained, `observation` is not one finite element of the
        observation space, `env` is a `VecEnv` or has other spaces, or another argument is invalid.
    """
    planner = get_acting_module(model).planner
    depth = validate_int("depth", depth, maximum=MAX_ROLLOUT_DEPTH)
    seed = validate_int("seed", seed, 0)
    feature_names = validate_feature_names(feature_names, planner.observation_space)
    if action_masks is not None:
        if not accepts_action_masks(model):
            raise InputError(f"{type(model).__name__}.predict takes no action_masks. Use XLVIN or MaskablePPO.")
        action_masks = validate_action_masks(model.action_space, action_masks, 1)
    if env is not None and not isinstance(env, gym.Env):
        raise InputError(f"env must be a single Gymnasium env, as gym.make returns, got a {type(env).__name__}.")
    # The decoder, which maps the planner's action values to the policy's output, ignores them until the first fit.
    if not planner.decoder.adds_plan_advantages:
        raise InputError(
            "The world model has not been fitted yet, so the plan does not affect the action. Call model.learn or "
            "model.learn_offline first."
        )
    with use_inference_mode(model):
        encoder_input = _make_encoder_input(model, planner, observation, state)
        decision = predict_decision(model, observation, state, action_masks)
        explanation, transition_function = _explain_plan(model, planner, encoder_input, decision, action_masks)
        notes = [*explanation.notes, *describe_planner(model, planner)]
        if planner.settings.history_length and state is None:
            notes.append(EPISODE_START_NOTE)
        if can_forecast_observations(planner):
            safety_filter = get_safety_filter(model)
            horizon = depth if safety_filter is None else max(depth, safety_filter.config.horizon)
            forecast = compute_forecast(model, encoder_input, decision.action, horizon, feature_names)
            explanation = replace(explanation, forecast=forecast)
            notes += describe_forecast(forecast, horizon)
        explanation = replace(explanation, notes=notes)
        is_grid = planner.settings.graph == "grid"
        if planner.settings.fitted and is_grid and planner.executor is not None:
            explanation = replace(explanation, draw_grid_plan=partial(draw_plan, model, np.array(observation)))
        if planner.settings.fitted and not is_grid and len(planner.transitions):
            explanation = replace(explanation, memory=compute_state_values(model, encoder_input, feature_names))
        if transition_function is None or (env is None and not len(planner.transitions)):
            return explanation
        transitions = encode_stored_transitions(model) if env is None else collect_transitions(model, env, seed)
        source = f"{len(transitions.states):,} {'training' if env is None else 'test'} transitions"
        errors = compute_rollout_errors(planner, transitions, transition_function, source, depth)
    if not errors.by_depth:
        note = "Every transition is terminal, so no rollout error was measured."
        return replace(explanation, notes=[*explanation.notes, note])
    return replace(explanation, errors=errors)


def _make_encoder_input(model: BaseAlgorithm, planner: Planner, observation: Any, state: PolicyState) -> Tensor:
    """Validate `observation`, and return it with its history as a batch of one."""
    try:
        encoder_input = planner.concatenate_observations(model.policy.obs_to_tensor(observation)[0])
    except (ValueError, KeyError, TypeError, AssertionError) as error:  # SB3 raises each of these
        raise InputError(f"observation does not match the space {model.observation_space}: {error}") from error
    if len(encoder_input) != 1 or not encoder_input.isfinite().all():
        raise InputError("observation must be one observation, not a batch, and must contain no NaN or infinity.")
    return append_history(planner, encoder_input, state)


def _explain_plan(
    model: BaseAlgorithm, planner: Planner, encoder_input: Tensor, decision: Decision, masks: np.ndarray | None
) -> tuple[Explanation, TransitionFunction | None]:
    """Return an explanation of the search alone, and the transition function if there is a world model."""
    action_codec, search = planner.actions, planner.search
    plan = planner.plan(encoder_input, masks=None if masks is None else torch.from_numpy(masks).to(model.device))
    values = reduce_value_channels(planner, plan.action_values)[0]  # [A]
    if plan.candidates is None:  # the planner evaluated every discrete action
        candidates = cast(DiscreteActionCodec, action_codec).from_indices(np.arange(len(values)))
    else:
        candidates = action_codec.decode(plan.candidates[0].cpu().numpy())
    permitted_indices = np.arange(len(values))
    if plan.masks is not None:
        is_permitted = cast(DiscreteActionCodec, action_codec).is_permitted(candidates, plan.masks.cpu().numpy())
        permitted_indices = permitted_indices[is_permitted]
    ranking = permitted_indices[rank_distinct_actions(candidates[permitted_indices], values[permitted_indices])]
    matches_proposal = _match_candidates(action_codec, candidates, decision.proposed_action)
    matches_action = _match_candidates(action_codec, candidates, decision.action)
    chosen_indices = [*ranking[matches_proposal[ranking]][:1], *ranking[matches_action[ranking]][:1]]

    notes: list[str] = []
    trace_decay, transition_function = 1.0, None
    if isinstance(search, TreeSearch):
        tree = search.expand_tree(planner.encoder(encoder_input), search.depth)
        branches = extract_tree_branches(planner, tree, [*ranking[:MAX_EXPANDED_CANDIDATES], *chosen_indices])
        notes, trace_decay = describe_tree(tree, planner.settings.fitted), tree.trace_decay
        if (world_model := getattr(search, "world_model", None)) is not None:
            transition_function = make_neural_transition_function(planner, world_model)
    elif isinstance(search, TableSearch):
        # The transitions that arrived after the last fit are not in the table yet.
        stored_count = len(planner.transitions)
        fitted_count = stored_count - (planner.transitions.added_count - planner.fitted_transition_count)
        transitions = encode_stored_transitions(model, np.arange(fitted_count if fitted_count > 0 else stored_count))
        branches = extract_tabular_branches(model, encoder_input, transitions)
        notes = describe_table(search, planner.encoder(encoder_input))
        transition_function = make_tabular_transition_function(planner, transitions)
    else:
        branches = list(map(Branch, map(format_action, candidates), values.tolist(), strict=True))
    displayed_indices = {*ranking[:MAX_DISPLAYED_CANDIDATES], *chosen_indices}
    branches = [branches[index] for index in ranking if index in displayed_indices]

    backup_error = max((branch.compute_backup_error(trace_decay) for branch in branches), default=0.0)
    if backup_error > RELATIVE_BACKUP_TOLERANCE * np.abs(values).max():
        notes.append(f"The executor's values differ from this formula by up to {backup_error:.3g}.")
    best_indices = permitted_indices[values[permitted_indices] == values[permitted_indices].max(initial=-np.inf)]
    explanation = Explanation(
        action=decision.action,
        proposed_action=decision.proposed_action,
        intervention=decision.intervention,
        candidates=candidates[permitted_indices],
        values=values[permitted_indices],
        overruled=not matches_proposal[best_indices].any(),
        branches=branches,
        notes=[*notes, *describe_exclusions(len(values) - len(permitted_indices), len(values))],
        trace_decay=trace_decay,
        blends_candidates=len(ranking) > 0 and _is_choice_blended(planner, plan, candidates, ranking[0]),
    )
    return explanation, transition_function


def _is_choice_blended(planner: Planner, plan: Plan, candidates: np.ndarray, best_index: int) -> bool:
    """Return whether the decoder starts from a weighted mean of the candidates, instead of from the best one."""
    decoder = planner.decoder
    if decoder.has_logit_per_action:  # each discrete action's value maps to its logit
        return False
    features = planner.actions.encode(candidates) if plan.candidates is None else plan.candidates[0].cpu().numpy()
    decoded_features = (decoder.compute_candidate_logits(plan)[0] / decoder.gains).cpu().numpy()
    return not np.allclose(decoded_features, features[best_index], atol=1e-5)


def _match_candidates(action_codec: ActionCodec, candidates: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Return a mask `[A]` of the candidates that equal `action`, within the tolerance if actions are continuous."""
    distances = np.abs(action_codec.encode(candidates) - action_codec.encode(action[None])).max(1)
    is_continuous = isinstance(action_codec, ContinuousActionCodec)  # encodes actions in [-1, 1], a range of 2
    return distances <= (2 * RELATIVE_MATCH_TOLERANCE if is_continuous else 0)
