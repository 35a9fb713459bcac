"""The tables of the generality suite."""

from statistics import mean, median

from benchmarks.generality.tasks import BUDGETS, CONTROL_SUITE_TASKS, DEVELOPMENT_BUDGETS, HELD_OUT_BUDGETS
from benchmarks.harness import Results, Row
from benchmarks.tables import Table

TARGETS = dict.fromkeys(CONTROL_SUITE_TASKS, 300.0) | {
    "Reacher-v5": -5,
    "InvertedDoublePendulum-v5": 9000,
    "Pusher-v5": -35,
    "Hopper-v5": 1000,
    "HalfCheetah-v5": 5400,
    "Inventory": 0.95,
    "Battery": 0.95,
}
CONTROL_SUITE_MEAN_TARGET = 750


def build_development_table(results: Results) -> Table:
    """Return the score of XLVIN on each development task, beside its target and the baselines."""
    table: Table = [("Task", "Env steps", "Target", "XLVIN, median", "XLVIN, each seed", "SAC", "CrossQ")]
    medians = {}
    for task, steps in DEVELOPMENT_BUDGETS.items():
        medians[task] = median(_get_scores(results, results.select_rows(task=task, agent="XLVIN")))
        cells = (_format_cell(results, task, agent) for agent in ("XLVIN", "SAC", "CrossQ"))
        table.append((task, f"{steps:,}", *_format_target_and_score(TARGETS[task], medians[task]), *cells))
        if task == CONTROL_SUITE_TASKS[-1]:
            summary = _format_target_and_score(CONTROL_SUITE_MEAN_TARGET, mean(medians.values()))
            table.append((f"Mean of these {len(medians)}", f"{steps:,}", *summary, "", "", ""))
    return table


def build_held_out_table(results: Results) -> Table:
    """Return the scores of XLVIN and SAC on each held-out task."""
    return _build_task_by_agent_table(results, list(HELD_OUT_BUDGETS), ["XLVIN", "SAC"])


def build_ablation_table(results: Results) -> Table:
    """Return the scores of XLVIN and of each ablation."""
    agents = ["XLVIN", *results.list_job_values("ablations", "agent")]
    return _build_task_by_agent_table(results, results.list_job_values("ablations", "task"), agents)


def build_predict_table(results: Results) -> Table:
    """Return the time of `predict` on one observation."""
    table: Table = [("Task", "XLVIN", "SAC", "Ratio")]
    for row in results.select_rows("predict"):
        times = (f"{1000 * row[agent]:.2f} ms" for agent in ("XLVIN", "SAC"))
        table.append((row["job"]["task"], *times, f"{row['XLVIN'] / row['SAC']:.1f}"))
    return table


def _build_task_by_agent_table(results: Results, tasks: list[str], agents: list[str]) -> Table:
    rows = ((task, f"{BUDGETS[task]:,}", *(_format_cell(results, task, agent) for agent in agents)) for task in tasks)
    return [("Task", "Env steps", *agents), *rows]


def _get_scores(results: Results, rows: list[Row]) -> list[float]:
    """Return the return of each row, normalized if its task has a reference policy."""
    scores = []
    for row in rows:
        score = row["mean_return"]
        for references in results.select_rows("references", task=row["job"]["task"]):
            score = (score - references["random"]) / (references["reference"] - references["random"])
        scores.append(score)
    return scores


def _format_cell(results: Results, task: str, agent: str) -> str:
    """Format the score of each seed and the median training time, or nothing if there is no result."""
    if not (rows := results.select_rows(task=task, agent=agent)):
        return ""
    return (
        f"{'; '.join(map(_format_score, _get_scores(results, rows)))} ({median(row['seconds'] for row in rows):.0f} s)"
    )


def _format_target_and_score(target: float, score: float) -> tuple[str, str]:
    return f"{target:,g}", _format_score(score) + (", **missed**" if score < target else "")


def _format_score(score: float) -> str:
    return f"{score:,.0f}" if abs(score) >= 100 else f"{score:.1f}" if abs(score) >= 10 else f"{score:.2f}"
