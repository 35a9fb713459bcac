"""The jobs and tables of the reasoning suite."""

from pathlib import Path

from benchmarks.harness import DOCS_DIRECTORY, THREE_SEEDS, Group, Suite, make_job_grid
from benchmarks.reasoning import clrs, cost_learning, large_graphs, mdp_accuracy, processors
from xlvin.executor.samplers import MDP_SAMPLERS

SINGLE_SEED = THREE_SEEDS[0]
SHORTEST_PATH_EXECUTORS = ("bellman_ford", "value_iteration")

SUITE = Suite(
    groups={
        "mdp-accuracy": Group(mdp_accuracy.evaluate_on_mdp, make_job_grid(family=MDP_SAMPLERS)),
        "path-accuracy": Group(
            mdp_accuracy.evaluate_on_shortest_paths,
            [{"node_count": 64, "graph_count": 100}, {"node_count": 5000, "graph_count": 3}],
        ),
        "clrs": Group(
            clrs.measure_pointer_accuracy,
            [
                {"task_name": name, "node_count": node_count, "seed": SINGLE_SEED}
                for name, task in clrs.TASKS.items()
                for node_count in (clrs.TEST_NODE_COUNT, task.large_node_count)
            ],
        ),
        "processors": Group(
            processors.train_and_evaluate, make_job_grid(processor_name=processors.TRAINERS, seed=THREE_SEEDS)
        ),
        "large-graphs": Group(
            large_graphs.benchmark_generated_problem,
            make_job_grid(
                problem_name=large_graphs.PROBLEM_GENERATORS, executor_name=SHORTEST_PATH_EXECUTORS, seed=[SINGLE_SEED]
            ),
        ),
        # "arena" is a grid map of the Moving AI pathfinding benchmark.
        "arena": Group(large_graphs.benchmark_arena_map, make_job_grid(executor_name=SHORTEST_PATH_EXECUTORS)),
        "cost-learning": Group(
            cost_learning.train_and_evaluate,
            make_job_grid(
                method=cost_learning.LOSS_FACTORIES,
                demonstration_count=cost_learning.DEMONSTRATION_COUNTS,
                seed=THREE_SEEDS,
            ),
        ),
    },
    tables={
        "mdp-accuracy": mdp_accuracy.build_mdp_table,
        "path-accuracy": mdp_accuracy.build_shortest_path_table,
        "clrs": clrs.build_table,
        "processors": processors.build_table,
        "large-graphs": large_graphs.build_table,
        "cost-learning": cost_learning.build_table,
    },
    results_path=Path(__file__).with_name("results.jsonl"),
    page_path=DOCS_DIRECTORY / "reasoning.md",
)
