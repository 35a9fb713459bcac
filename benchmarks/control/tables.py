"""The tables and the learning curves of the control suite.

A row holds the results of one training run. Each entry of its `checkpoints` has the metrics of one evaluation at a
fixed step count; no model is saved. An env's budget is its `Task.budget_steps`.
"""

from pathlib import Path
from statistics import mean

import numpy as np
from matplotlib.figure import Figure

from benchmarks.control.tasks import CLASSIC_CONTROL_ENV_IDS, TASKS
from benchmarks.harness import Results, Row
from benchmarks.tables import Table, format_median, format_median_and_worst, format_return_and_time

# Deac et al., NeurIPS 2021, Table 1: the number of training episodes, and the return of the best variant.
PUBLISHED_RESULTS = {
    "CartPole-v0": (10, 199.2),
    "Acrobot-v1": (100, -245.4),
    "MountainCar-v0": (100, -168.9),
    "LunarLander-v3": (250, 99.3),
}


def build_xlvin_table(results: Results) -> Table:
    """Return XLVIN's return and training time on each env at its budget."""
    table: Table = [("Env", "Env steps", "Return threshold", "Seeds", "Return", "Training seconds")]
    for env_id, task in TASKS.items():
        rows = results.select_rows("xlvin", env_id=env_id)
        table.append(
            (
                env_id,
                f"{task.budget_steps:,}",
                f"{task.return_threshold}",
                f"{len(rows)}",
                _summarize_returns(rows),
                format_median(_get_metric(rows, "seconds")),
            )
        )
    return table


def build_baseline_table(results: Results) -> Table:
    """Return the return and training time of PPO and DQN on each env."""
    agents = results.list_job_values("baselines", "agent")
    table: Table = [("Env", "Env steps", *agents)]
    for env_id in TASKS:
        dqn_rows = results.select_rows("baselines", env_id=env_id, agent="DQN")  # PPO exceeds the requested steps
        cells = (
            _summarize_returns_and_time(results.select_rows("baselines", env_id=env_id, agent=agent))
            for agent in agents
        )
        table.append((env_id, format_median(_get_metric(dqn_rows, "steps")), *cells))
    return table


def build_ppo_table(results: Results) -> Table:
    """Return the return and training time of PPO with `MlpPolicy` and with `XLVINPolicy`."""
    table: Table = [("Agent", *CLASSIC_CONTROL_ENV_IDS)]
    for agent in (*results.list_job_values("ppo", "agent"), *results.list_job_values("ppo-callback", "agent")):
        rows_by_env = (
            results.select_rows("ppo", "ppo-callback", env_id=env_id, agent=agent) for env_id in CLASSIC_CONTROL_ENV_IDS
        )
        table.append((agent, *map(_summarize_returns_and_time, rows_by_env)))
    return table


def build_ablation_table(results: Results) -> Table:
    """Return the returns of XLVIN and of each ablation."""
    return _build_agent_by_env_table(results, ["xlvin", "ablations", "more-ablations"], CLASSIC_CONTROL_ENV_IDS)


def build_model_error_table(results: Results) -> Table:
    """Return the returns of the agents that were trained on noisy rewards."""
    return _build_agent_by_env_table(results, ["model-error"], results.list_job_values("model-error", "env_id"))


def build_perturbation_table(results: Results) -> Table:
    """Return XLVIN's return on each env without a perturbation and with each perturbation."""
    perturbations = results.list_job_values("perturbations", "perturbation")
    table: Table = [("Env", "Unmodified", *(name.capitalize() for name in perturbations))]
    for env_id in results.list_job_values("perturbations", "env_id"):
        rows_by_column = (
            results.select_rows("xlvin", "perturbations", env_id=env_id, perturbation=name)
            for name in (None, *perturbations)
        )
        table.append((env_id, *map(_summarize_returns, rows_by_column)))
    return table


def build_paper_table(results: Results) -> Table:
    """Return `PUBLISHED_RESULTS` next to XLVIN's training episodes, env steps and mean return."""
    table: Table = [
        ("Env", "Paper: episodes", "Paper: return", "xlvin: max episodes", "xlvin: env steps", "xlvin: mean return")
    ]
    for env_id, (published_episodes, published_return) in PUBLISHED_RESULTS.items():
        rows = results.select_rows("paper", "xlvin", env_id=env_id)
        table.append(
            (
                env_id,
                f"{published_episodes}",
                f"{published_return}",
                f"{max(_get_metric(rows, 'training_episodes'))}",
                format_median(_get_metric(rows, "steps")),
                _format_return(mean(_get_metric(rows, "mean_return"))),
            )
        )
    return table


def build_long_run_table(results: Results) -> Table:
    """Return the time per env step and the peak memory between successive checkpoints of each long run."""
    table: Table = [("Env", "0 to 1x budget", "1x to 4x", "4x to 7x", "7x to 10x", "Final return")]
    for row in results.select_rows("long-runs"):
        checkpoints = row["checkpoints"]
        interval_seconds = np.diff([checkpoint["seconds"] for checkpoint in checkpoints], prepend=0)
        interval_steps = np.diff([checkpoint["steps"] for checkpoint in checkpoints], prepend=0)
        cells = (
            f"{milliseconds:.1f} ms, {checkpoint['peak_megabytes']} MB"
            for milliseconds, checkpoint in zip(1000 * interval_seconds / interval_steps, checkpoints, strict=True)
        )
        table.append((row["job"]["env_id"], *cells, _format_return(checkpoints[-1]["mean_return"])))
    return table


def save_learning_curves(results: Results, path: Path) -> None:
    """Plot the median and the range over seeds of each agent's return against env steps, and save it to `path`."""
    figure = Figure(figsize=(11, 6), dpi=110, layout="constrained")
    for axes, (env_id, task) in zip(figure.subplots(2, 3).flat, TASKS.items(), strict=True):
        for agent_index, agent in enumerate(["XLVIN", *results.list_job_values("baselines", "agent")]):
            if rows := results.select_rows("xlvin", "baselines", env_id=env_id, agent=agent):
                steps, returns = np.array([_get_curve(row) for row in rows]).transpose(2, 0, 1)  # [seeds, points]
                color = f"C{agent_index}"
                axes.plot(steps[0], np.median(returns, 0), ".-", color=color, label=agent)
                axes.fill_between(steps[0], returns.min(0), returns.max(0), color=color, alpha=0.15, linewidth=0)
        axes.plot(task.budget_steps, task.return_threshold, "k*", label="Return threshold at the budget")
        axes.set(title=env_id, xscale="log")
        budget_multiples = (0.25, 1, 3, 10) if env_id in CLASSIC_CONTROL_ENV_IDS else (0.25, 0.5, 1)
        ticks = [task.budget_steps * multiple for multiple in budget_multiples]
        axes.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supxlabel("Env steps")
    figure.supylabel("Mean return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path)


def _build_agent_by_env_table(results: Results, group_names: list[str], env_ids: list[str]) -> Table:
    """Return a table of returns with a row per agent in `group_names` and a column per env in `env_ids`."""
    table: Table = [("Agent", *env_ids)]
    for group_name in group_names:
        for agent in results.list_job_values(group_name, "agent"):
            rows_by_env = (results.select_rows(group_name, env_id=env_id, agent=agent) for env_id in env_ids)
            table.append((agent, *map(_summarize_returns, rows_by_env)))
    return table


def _get_curve(row: Row) -> list[tuple[float, ...]]:
    """Return the (env steps, mean return) of every evaluation in `row`, including the checkpoints, sorted by steps."""
    checkpoint_points = [(checkpoint["steps"], checkpoint["mean_return"]) for checkpoint in row["checkpoints"]]
    return sorted([*map(tuple, row["curve"]), *checkpoint_points])


def _get_metric(rows: list[Row], metric_name: str) -> list[float]:
    """Return the value of `metric_name` at the first checkpoint of each row."""
    return [row["checkpoints"][0][metric_name] for row in rows]


def _format_return(value: float) -> str:
    """Format a return with two decimals if its magnitude is below 10, and otherwise with at most one."""
    return f"{value:.2f}" if abs(value) < 10 else f"{value:.1f}".removesuffix(".0")


def _summarize_returns(rows: list[Row]) -> str:
    """Format the median and the worst return of `rows` at the first checkpoint."""
    return format_median_and_worst(_get_metric(rows, "mean_return"), _format_return)


def _summarize_returns_and_time(rows: list[Row]) -> str:
    """Format the median and the worst return of `rows`, and their median training time, at the first checkpoint."""
    return format_return_and_time([row["checkpoints"][0] for row in rows], _format_return)
