"""The functions that worker processes execute.

Their arguments and results contain only built-in types, so that they can be sent to and from another machine.
"""

import time
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import stable_baselines3

from xlvin.agents.spaces import check_spaces
from xlvin.env_factory import make_env
from xlvin.evaluation.episodes import EVALUATION_SEED, has_time_limit
from xlvin.experiments.agents import AGENTS, list_compatible_agents
from xlvin.experiments.heartbeat import HeartbeatWrapper, register_optimizer_heartbeat
from xlvin.experiments.periodic_evaluation import PeriodicEvaluationCallback, warm_up_torch
from xlvin.experiments.result_log import ResultRow
from xlvin.planning.settings import PlannerSettings
from xlvin.validation import validate_int
from xlvin.version import __version__

MAX_EPISODES_PER_EVALUATION = 10_000
MAX_EVALUATIONS_PER_RUN = 1000


@dataclass(frozen=True)
class ComparisonSettings:
    """The settings that all runs of a comparison share. The field names are the keys stored in comparison.json.

    :param env_id: A Gymnasium env id, optionally prefixed with "module:".
    :param steps: The training budget of each run, in env steps.
    :param episodes: The number of episodes per evaluation.
    :param checks: The number of evenly spaced evaluations per run. The last one evaluates the final policy.
    :param env_kwargs: Keyword arguments of the env's constructor.
    :param policy_kwargs: Keyword arguments of `XLVINPolicy`. The baselines ignore them.
    :param max_episode_steps: The step limit of evaluation episodes. None selects the default of `run_episodes`.
    :raises InputError: If `steps`, `episodes`, `checks` or `max_episode_steps` is out of range.
    """

    env_id: str
    steps: int
    episodes: int
    checks: int
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    policy_kwargs: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None

    def __post_init__(self) -> None:
        validate_int("steps", self.steps)
        validate_int("episodes", self.episodes, maximum=MAX_EPISODES_PER_EVALUATION)
        validate_int("checks", self.checks, maximum=MAX_EVALUATIONS_PER_RUN)
        if self.max_episode_steps is not None:
            validate_int("max_episode_steps", self.max_episode_steps)

    def make_env(self) -> gym.Env:
        """Return a new instance of the env, which sends heartbeats. Raise `InputError` if it cannot be created."""
        return HeartbeatWrapper(make_env(self.env_id, self.env_kwargs))


def probe_env(settings_fields: dict[str, Any]) -> dict[str, Any]:
    """Create and reset the env once, to validate the settings before any training starts.

    :param settings_fields: The fields of a `ComparisonSettings`.
    :return: A dict with "compatible_agents" (the names of the agents that support the env's action space),
        "reward_threshold" (from the env's spec, or None) and "has_time_limit".
    :raises InputError: If the env cannot be created, its spaces are unsupported, or `policy_kwargs` are invalid for it.
    """
    settings = ComparisonSettings(**settings_fields)
    with settings.make_env() as env:
        check_spaces(env.observation_space, env.action_space)
        # Resolving the planner's defaults raises InputError if `policy_kwargs` do not suit the env's spaces.
        PlannerSettings(**settings.policy_kwargs, fitted=True).resolve_defaults(env.observation_space, env.action_space)
        env.reset(seed=EVALUATION_SEED)  # some envs validate their keyword arguments only in `reset`
    reward_threshold = env.spec.reward_threshold if env.spec else None
    return {
        "compatible_agents": list_compatible_agents(env.action_space),
        "reward_threshold": None if reward_threshold is None else float(reward_threshold),
        "has_time_limit": has_time_limit(env),
    }


def train_and_evaluate(job: dict[str, Any]) -> ResultRow:
    """Train one agent with one seed, and evaluate it periodically and after training.

    Training time is wall-clock time, since CPU time would omit an env's simulator that runs in another process.

    :param job: A dict with "settings" (the fields of a `ComparisonSettings`), "agent" (a key of `AGENTS`) and "seed".
    :return: The run's row of results.jsonl, with these keys in addition to "agent", "seed" and "versions":

        - "checks": `[env steps, training seconds, mean return]` for each evaluation.
        - "cut_short": the number of episodes in each evaluation that were stopped at "cut_at", and not by the env.
        - "cut_at": the step limit of evaluation episodes, or None if none was given and no episode was truncated.
        - "fallback": `[mean return, truncated episode count]` for each evaluation, under the step limit
          `FALLBACK_MAX_EPISODE_STEPS`. Present only if that limit would truncate an episode that ran to its end.
          The report uses these values if another run was truncated at that limit.
    """
    warm_up_torch()
    register_optimizer_heartbeat()
    settings = ComparisonSettings(**job["settings"])
    evaluation_steps = {settings.steps * index // settings.checks for index in range(settings.checks)} - {0}
    with settings.make_env() as env:
        callback = PeriodicEvaluationCallback(
            settings.make_env, evaluation_steps, settings.episodes, time.perf_counter, settings.max_episode_steps
        )
        model = AGENTS[job["agent"]].build_model(env, job["seed"], settings.steps, settings.policy_kwargs)
        model.learn(settings.steps, callback)
        evaluations = [*callback.results, callback.evaluate_policy(settings.episodes)]
    row = {
        "agent": job["agent"],
        "seed": job["seed"],
        "checks": [[result.steps, round(result.seconds, 3), result.mean_return] for result in evaluations],
        "cut_short": [result.truncated_count for result in evaluations],
        "cut_at": callback.max_episode_steps,
        "versions": f"xlvin {__version__}, Stable-Baselines3 {stable_baselines3.__version__}",
    }
    if any(result.fallback[1] > result.truncated_count for result in evaluations):
        row["fallback"] = [result.fallback for result in evaluations]
    return row
