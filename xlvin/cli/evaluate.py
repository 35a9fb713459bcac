"""The `xlvin evaluate` command."""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from xlvin.cli.env_kwargs import parse_env_kwargs
from xlvin.cli.terminal import EnvKwargOverrideOption, RunDirectoryArgument, TrustCodeOption, set_single_thread
from xlvin.errors import InputError, format_count
from xlvin.validation import parse_path, validate_int

MAX_EPISODES = 1_000_000
CURVE_FILENAME = "curve.png"
EPISODE_LIMIT_HELP = (
    "Truncate each evaluation episode at this many steps. "
    "[default: no limit, or 10,000 if the env's episodes do not terminate]"
)


def evaluate(
    run_directory: RunDirectoryArgument,
    episodes: Annotated[int, Option(help="The number of evaluation episodes.")] = 50,
    seed: Annotated[int, Option(help="Episode i is reset with this seed + i.")] = 1_000_000,
    deterministic: Annotated[
        bool, Option("--deterministic/--stochastic", help="Take the greedy action, or sample from the policy.")
    ] = True,
    envs: Annotated[
        int | None,
        Option(help="The number of envs to step as one batch. More envs are faster. [default: as in training]"),
    ] = None,
    max_episode_steps: Annotated[int | None, Option(metavar="STEPS", help=EPISODE_LIMIT_HELP)] = None,
    env_kwarg: EnvKwargOverrideOption = None,
    plan: Annotated[
        Path | None,
        Option(
            parser=parse_path,
            metavar="FILE",
            help="Plot the grid planner's route and cell values for the first episode to a new .png or .gif.",
        ),
    ] = None,
    video: Annotated[
        Path | None,
        Option(parser=parse_path, metavar="FILE", help="Record an episode, reset with --seed, to a new .mp4 or .gif."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as one JSON object.")] = False,
    curve: Annotated[bool, Option(help="Plot the learning curve to DIR/curve.png.")] = True,
    trust_code: TrustCodeOption = False,
) -> None:
    """Evaluate a run's final policy, and plot its learning curve."""
    from stable_baselines3.common.utils import set_random_seed

    from xlvin.env_factory import check_env_compatibility, make_env
    from xlvin.evaluation.episodes import describe_truncations, run_episodes
    from xlvin.evaluation.plots import format_learning_curve, plot_learning_curve
    from xlvin.evaluation.statistics import CONFIDENCE_LEVEL, compute_confidence_interval
    from xlvin.evaluation.videos import make_rendering_env, record_video, validate_video_path
    from xlvin.inspection.grid_plots import draw_plan
    from xlvin.output_files import validate_output_path
    from xlvin.runs.directory import MAX_ENVS, MAX_SEED, Run

    validate_int("episodes", episodes, maximum=MAX_EPISODES)
    validate_int("seed", seed, 0, MAX_SEED)
    validate_int("envs", 1 if envs is None else envs, maximum=MAX_ENVS)
    if max_episode_steps is not None:
        validate_int("max_episode_steps", max_episode_steps)
    plan_path = plan and validate_output_path(plan, "plot")
    video_path = video and validate_video_path(video)
    if plan_path is not None and video_path is not None and plan_path.resolve() == video_path.resolve():
        raise InputError(f"--plan and --video must be different files, got {plan_path} for both.")
    set_single_thread()
    run = Run.open(run_directory)
    run.check_env_module(trust_code)
    settings = run.settings
    env_kwargs = settings.env_kwargs | parse_env_kwargs(env_kwarg)
    # Returns from an env with other keyword arguments are not comparable with the training returns.
    should_plot_curve = curve and env_kwargs == settings.env_kwargs
    curve_data = (*run.read_episodes(), run.steps_taken) if should_plot_curve else None
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # keeps the env's own output out of the JSON
        # Rendering may consume random numbers, so it uses a separate env, created before the generators are seeded.
        rendering_env = video_path and stack.enter_context(make_rendering_env(settings.env_id, env_kwargs, seed))
        model = run.load_model(trust_code=trust_code)
        # Loading restores the training seed, so an env that uses a global generator would repeat its training episodes.
        set_random_seed(seed)
        env_count = min(envs or settings.envs, episodes)
        evaluation_envs = [stack.enter_context(make_env(settings.env_id, env_kwargs)) for _ in range(env_count)]
        check_env_compatibility(model, evaluation_envs[0])
        if plan_path is not None:
            draw_plan(model, evaluation_envs[0].reset(seed=seed)[0], plan_path)
        results = run_episodes(model, evaluation_envs, episodes, seed, deterministic, max_episode_steps)
        if video_path and rendering_env:
            recording = record_video(model, rendering_env, video_path, seed, deterministic, results.max_episode_steps)

    mean_return = float(results.returns.mean())
    interval = compute_confidence_interval(results.returns)
    if as_json:
        summary = {
            "env_id": settings.env_id,
            "env_kwargs": env_kwargs,
            "steps_taken": run.steps_taken,
            "episodes": episodes,
            "seed": seed,
            "deterministic": deterministic,
            "mean_return": mean_return,
            "confidence": CONFIDENCE_LEVEL,
            "confidence_interval": interval,
            "mean_length": float(results.lengths.mean()),
            "success_rate": results.success_rate,
            "cost_over_optimal": results.cost_over_optimal,  # path cost / optimal path cost, in successful episodes
            "cut_short": results.truncated_count,  # this key and the next are part of the documented JSON output
            "cut_at": results.max_episode_steps if results.truncated_count else None,
            "returns": results.returns.tolist(),
        }
        print(json.dumps(summary))
        if video_path and recording.truncated_count:
            print(f"The video was truncated at {format_count(recording.lengths[0], 'step')}.", file=sys.stderr)
    else:
        if curve_data:
            print(format_learning_curve(*curve_data), end="\n\n")
        interval_text = (
            f" ({CONFIDENCE_LEVEL:.0%} confidence interval {interval[0]:.5g} to {interval[1]:.5g})" if interval else ""
        )
        print(
            f"{settings.env_id} after {run.steps_taken:,} env steps: "
            f"mean return {mean_return:.5g} over {format_count(episodes, 'episode')}{interval_text}"
        )
        if results.success_rate is not None:
            cost_ratio = results.cost_over_optimal
            cost_text = "" if cost_ratio is None else f", at {cost_ratio:.4f} times the optimal cost"
            print(f"Success: {results.success_rate:.1%}{cost_text}")
        if results.truncated_count:
            print(describe_truncations(results.truncated_count, results.lengths.max(), max_episode_steps is None))
        if video_path:
            length_text = format_count(recording.lengths[0], "step") + (
                ", truncated" if recording.truncated_count else ""
            )
            print(f"Video: {video_path} ({length_text}, return {recording.returns[0]:.5g})")
    if curve_data:  # last, so that the results are printed even if the run directory is read-only
        curve_path = run_directory / CURVE_FILENAME
        title = f"{settings.env_id}, {settings.algorithm.upper()}"
        plot_learning_curve(*curve_data, results.returns, title, curve_path)
        if not as_json:
            print(f"Learning curve: {curve_path}")
