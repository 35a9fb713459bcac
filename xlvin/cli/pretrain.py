"""The `xlvin pretrain` command: train an executor, a GNN that imitates a graph algorithm, and report its accuracy."""

import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from xlvin.cli.terminal import open_progress_bars, set_single_thread
from xlvin.errors import InputError
from xlvin.validation import parse_path

if TYPE_CHECKING:
    from xlvin.executor.network import Executor
    from xlvin.executor.pretraining.recipes import Recipe

REPORT_GRAPH_COUNTS = {16: 10, 64: 10, 1000: 1, 5000: 1}  # node count -> number of graphs in the accuracy report
MAX_PATH_REPORT_NODES = 1000  # for path algorithms, whose samplers may return dense graphs
ALGORITHM_HELP = (
    "The algorithm to imitate: value_iteration (the default), bellman_ford, breadth_first, most_reliable_path, "
    "widest_path, minimax_path, or the import path module:NAME of an xlvin.Algorithm."
)


def pretrain(
    out: Annotated[
        Path, Option(parser=parse_path, metavar="FILE", help="The safetensors file to write. It must not exist.")
    ],
    algorithm: Annotated[str | None, Option(metavar="NAME", help=ALGORITHM_HELP)] = None,
    recipe: Annotated[
        Path | None,
        Option(parser=parse_path, metavar="FILE", help="A TOML file of hyperparameters that override the defaults."),
    ] = None,
    seed: Annotated[int | None, Option(help="The random seed. Overrides the recipe.")] = None,
    steps: Annotated[int | None, Option(help="The number of Adam steps. Overrides the recipe.")] = None,
    report: Annotated[bool, Option(help="After training, print the accuracy by graph family and size.")] = True,
    progress: Annotated[bool, Option(help="Show progress bars.")] = True,
) -> None:
    """Train an executor, a graph neural network, to imitate each step of an exact graph algorithm."""
    from xlvin.executor.pretraining.recipes import Recipe
    from xlvin.executor.pretraining.trainer import train_executor
    from xlvin.executor.storage import save_executor

    options: dict[str, Any] = {"algorithm": algorithm, "seed": seed, "steps": steps}
    overrides = {name: value for name, value in options.items() if value is not None}
    resolved_recipe = Recipe.for_algorithm(**overrides) if recipe is None else Recipe.from_toml(recipe, **overrides)
    if out.exists():
        raise InputError(f"{out} already exists, and an executor is never overwritten. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=out.parent).close()  # fail before training if the directory is not writable

    set_single_thread()
    with open_progress_bars(progress) as update_progress:
        executor = train_executor(
            resolved_recipe,
            lambda phase, completed, total, error: update_progress(phase, completed, total, f"error {error:.1e}"),
        )
    save_executor(executor, out)
    print(f"Saved the executor to {out}.")
    if warning := executor.describe_approximation():
        print("Warning:", warning, file=sys.stderr)
    if report:
        print_accuracy_report(executor, resolved_recipe)


def print_accuracy_report(executor: Executor, recipe: Recipe) -> None:
    """Print a table of the accuracy of `executor` by graph family and size, marking the families not in `recipe`."""
    from xlvin.executor.pretraining.accuracy import EVALUATION_GAMMA, measure_accuracy

    algorithm = recipe.algorithm  # `algorithm.mdp` is true for value iteration, and false for path algorithms
    decisions = "actions or predecessors" if algorithm.mdp else "predecessors"
    discount_suffix = f" at gamma={EVALUATION_GAMMA}" if algorithm.mdp else ""
    print(f"\nOptimal {decisions}, and relative value error, on held-out graphs{discount_suffix}:\n")
    graph_counts = {
        node_count: graph_count
        for node_count, graph_count in REPORT_GRAPH_COUNTS.items()
        if algorithm.mdp or node_count <= MAX_PATH_REPORT_NODES
    }
    print(f"{'Nodes':<16}" + "".join(f"{node_count:>16,}" for node_count in graph_counts))
    for family in algorithm.families:
        accuracies = [
            measure_accuracy(executor, algorithm, family, node_count, graph_count)
            for node_count, graph_count in graph_counts.items()
        ]
        cells = [
            f"{accuracy.optimal_fraction:.2%} {accuracy.value_error:.0e}" if accuracy else "no convergence"
            for accuracy in accuracies
        ]
        label = family if family in recipe.families else f"{family}*"
        print(f"{label:<16}" + "".join(f"{cell:>16}" for cell in cells), flush=True)
    if set(algorithm.families) - set(recipe.families):
        print("\n* This family was not in the training data.")
