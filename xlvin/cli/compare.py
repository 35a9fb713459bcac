"""The `xlvin compare` command."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from xlvin.cli.env_kwargs import parse_env_kwargs
from xlvin.cli.evaluate import EPISODE_LIMIT_HELP
from xlvin.cli.terminal import GRAPH_HELP, make_directory_name, open_progress_bars
from xlvin.validation import parse_path

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

ENV_ID_HELP = "A Gymnasium env id, such as CartPole-v1 or module:MyEnv-v0."
AGENT_HELP = (
    "An agent to train: xlvin, a baseline (ppo, dqn or sac), or an ablation of xlvin: exact-backups (exact value "
    "iteration replaces the executor, the pretrained network that computes Bellman backups), random-executor (random "
    "executor weights), no-executor (no planning), no-skip (no skip connection around the planner) or no-memory (no "
    "landmark graph for exploration, and no tabular model). "
    "Repeatable. [default: all that support the env's action space]"
)
OUT_HELP = "The output directory: a new one, or that of a comparison to resume. [default: runs/compare-ENV_ID]"
TARGET_HELP = (
    "Report the steps and time that each agent needs to reach this return. "
    "[default: the env's reward threshold if an agent reaches it, otherwise slightly below the best final return]"
)
CHECKS_HELP = "The number of evenly spaced evaluations per run. The last one evaluates the final policy."
CELL_SIZE_HELP = "The side length of a map cell, in pixels. Implies --graph grid. [default: learned]"
ENV_KWARG_HELP = "A keyword argument of the env's constructor. Repeatable."
WORKERS_HELP = "The maximum number of concurrent runs. [default: one per CPU core]"
TIMEOUT_HELP = (
    "Kill a run after this many seconds without an env step, a reset or a gradient step. Pass inf for no limit."
)


def compare(
    env_id: Annotated[str, Argument(metavar="ENV_ID", help=ENV_ID_HELP)],
    steps: Annotated[int, Option(help="The training budget of each run, in env steps.")] = 5000,
    seed_count: Annotated[int, Option("--seeds", help="The number of runs per agent, with seeds 0, 1, 2, ...")] = 5,
    agent_names: Annotated[list[str] | None, Option("--agent", metavar="NAME", help=AGENT_HELP)] = None,
    output_directory: Annotated[Path | None, Option("--out", parser=parse_path, metavar="DIR", help=OUT_HELP)] = None,
    target_return: Annotated[float | None, Option("--target", help=TARGET_HELP)] = None,
    evaluation_count: Annotated[int, Option("--checks", help=CHECKS_HELP)] = 10,
    episode_count: Annotated[int, Option("--episodes", help="The number of episodes per evaluation.")] = 20,
    max_episode_steps: Annotated[int | None, Option(metavar="STEPS", help=EPISODE_LIMIT_HELP)] = None,
    graph: Annotated[str | None, Option(help=GRAPH_HELP)] = None,
    cell_size: Annotated[int | None, Option(help=CELL_SIZE_HELP)] = None,
    env_kwarg: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help=ENV_KWARG_HELP)] = None,
    worker_count: Annotated[int | None, Option("--workers", help=WORKERS_HELP)] = None,
    ray_address: Annotated[
        str | None, Option("--ray", metavar="ADDRESS", help="Run on this Ray cluster: auto or HOST:PORT.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help=TIMEOUT_HELP)] = 300,
    show_progress: Annotated[bool, Option("--progress/--no-progress", help="Show a progress bar.")] = True,
) -> None:
    """Train XLVIN, its ablations and SB3 baselines on an env, and write an HTML report."""
    # The workers inherit these variables, and numpy reads them at import, so they are set before the imports below.
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    from xlvin.experiments.conclusion import build_conclusion
    from xlvin.experiments.directory import REPORT_FILENAME
    from xlvin.experiments.jobs import ComparisonSettings
    from xlvin.experiments.runner import run_comparison

    policy_kwargs = {
        name: value for name, value in {"graph": graph, "cell_size": cell_size}.items() if value is not None
    }
    settings = ComparisonSettings(
        env_id=env_id,
        steps=steps,
        episodes=episode_count,
        checks=evaluation_count,
        env_kwargs=parse_env_kwargs(env_kwarg),
        policy_kwargs=policy_kwargs,
        max_episode_steps=max_episode_steps,
    )
    output_directory = output_directory or Path("runs", "compare-" + make_directory_name(env_id))
    try:
        with open_progress_bars(show_progress) as update_bar:
            summary = run_comparison(
                settings,
                output_directory,
                seed_count=seed_count,
                agent_names=agent_names or (),
                target_return=target_return,
                worker_count=worker_count,
                ray_address=ray_address,
                timeout=timeout,
                on_progress=lambda ended_count, run_count, status: update_bar("Runs", ended_count, run_count, status),
            )
    except KeyboardInterrupt:
        print("Interrupted. Finished runs are saved. Run the same command again to resume.", file=sys.stderr)
        raise

    headline, details = build_conclusion(summary)
    print(headline, *details, f"Report: {output_directory / REPORT_FILENAME}", sep="\n")
    if summary.failures:
        for (name, seed), failure in summary.failures.items():
            # Splitting on whitespace prints a multi-line reason on one line.
            print(f"Failed: {name}, seed {seed}:", *failure.reason.split(), file=sys.stderr)
        print("Run the same command again to retry the failed runs.", file=sys.stderr)
        raise Exit(1)
