"""Retrain a built-in executor network from its recipe (hyperparameters), and compare it with the packaged weights.

Usage: python pretrain/reproduce.py --out executor.safetensors [--algorithm widest_path]
"""

from pathlib import Path
from typing import Annotated

import typer

from xlvin import load_executor
from xlvin.cli import main
from xlvin.validation import parse_path

VALUE_ITERATION_RECIPE_PATH = Path(__file__).parent / "recipes" / "default.toml"


def reproduce_executor(
    out: Annotated[
        Path, typer.Option(parser=parse_path, metavar="FILE", help="The safetensors file to write. It must not exist.")
    ],
    algorithm: Annotated[str, typer.Option(help="The name of a built-in algorithm.")] = "value_iteration",
) -> None:
    """Retrain a built-in executor, and print the maximum absolute difference from its packaged weights."""
    packaged_executor = load_executor(algorithm)
    # `coding.mdp` is true only for value iteration. The other algorithms derive their recipes from their semirings.
    recipe_arguments = ["--recipe", str(VALUE_ITERATION_RECIPE_PATH)] if packaged_executor.coding.mdp else []
    try:
        main(["pretrain", "--algorithm", algorithm, *recipe_arguments, "--out", str(out)])
    except SystemExit as system_exit:
        if system_exit.code:
            raise
    weight_pairs = zip(load_executor(out).buffers(), packaged_executor.buffers(), strict=True)
    max_difference = max((retrained - packaged).abs().max().item() for retrained, packaged in weight_pairs)
    if max_difference == 0:
        print("\nThe new weights are identical to the packaged weights.")
    else:
        print(f"\nThe new weights differ from the packaged weights by up to {max_difference:.1e}.")
        print("Rounding depends on the CPU and the torch build. The table above shows the accuracy of the new weights.")


if __name__ == "__main__":
    typer.run(reproduce_executor)
