"""The jobs and tables of the speed suite."""

from functools import partial
from pathlib import Path

from benchmarks.harness import DOCS_DIRECTORY, THREE_SEEDS, Group, Results, Suite, make_job_grid
from benchmarks.speed import agents, commands, solvers, time_to_threshold, tree_policy
from benchmarks.speed.timing import Timing
from benchmarks.tables import Table


def build_timing_table(group_names: list[str], results: Results) -> Table:
    """Return a table of the timings in `group_names`, their ratios to the baseline, and any target ratios."""
    timings = [Timing(**fields) for row in results.select_rows(*group_names) for fields in row["timings"]]
    table: Table = [("Operation", "Time", "Baseline", "Time / baseline's time", "Target ratio")]
    for timing in timings:
        ratio = timing.seconds / timing.baseline_seconds
        decimal_count = 2 if ratio < 10 else 0
        target = ""
        if timing.target_ratio is not None:
            is_missed = round(ratio, decimal_count) > timing.target_ratio
            target = f"{timing.target_ratio}{', **missed**' if is_missed else ''}"
        table.append(
            (timing.name, _format_duration(timing.seconds), timing.baseline_name, f"{ratio:,.{decimal_count}f}", target)
        )
    has_targets = any(timing.target_ratio is not None for timing in timings)
    return table if has_targets else [cells[:-1] for cells in table]


def _format_duration(seconds: float) -> str:
    """Format a duration with three significant digits, in milliseconds if it is below one second."""
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


SUITE = Suite(
    groups={
        "time-to-threshold": Group(
            time_to_threshold.measure_time_to_threshold,
            make_job_grid(env_id=time_to_threshold.ZOO_BUDGET_STEPS, agent=time_to_threshold.AGENTS, seed=THREE_SEEDS),
        ),
        "xlvin": Group(agents.time_xlvin, make_job_grid(env_id=agents.ENV_IDS)),
        "ppo": Group(agents.time_ppo, [{"env_id": "Acrobot-v1"}]),
        "tree-policy": Group(tree_policy.time_tree_policy),
        "solvers": Group(solvers.time_solvers),
        "commands": Group(commands.time_commands),
        "threads": Group(commands.time_thread_contention),
    },
    tables={
        "time-to-threshold": time_to_threshold.build_table,
        "xlvin": partial(build_timing_table, ["xlvin", "ppo"]),
        **{name: partial(build_timing_table, [name]) for name in ("tree-policy", "solvers", "commands", "threads")},
    },
    results_path=Path(__file__).with_name("results.jsonl"),
    page_path=DOCS_DIRECTORY / "speed.md",
    unmeasured_groups=("time-to-threshold", "xlvin", "ppo", "commands", "threads"),
    default_worker_count=1,  # parallel jobs would disturb each other's timings
)
