"""The hyperparameters for pre-training an executor.

An *executor* is a message-passing network that is trained to imitate one step of a dynamic program.
"""

import tomllib
from dataclasses import dataclass, fields
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from xlvin.errors import InputError
from xlvin.executor.algorithms import VALUE_ITERATION, Algorithm, resolve_algorithm
from xlvin.executor.axioms import ProductStructure
from xlvin.executor.network import MAX_HIDDEN_UNITS, MAX_LATENT_WIDTH
from xlvin.executor.pretraining.traces import MIN_TRAINING_NODES
from xlvin.validation import validate_choice, validate_int

MAX_TRAINING_NODES = 100


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters that determine an executor's trained weights.

    The defaults are those of value iteration. `for_algorithm` returns the defaults of any algorithm.

    :param algorithm: The algorithm to imitate.
    :param seed: The seed of the initial weights and the training graphs.
    :param channels: The number of independent problems on the same graph that one node latent holds, at most `width`.
    :param width: The latent width, at most 32.
    :param hidden: The number of ReLU units in the message function, at most 64. It must be 0 for value iteration.
    :param biases: Whether the ReLU units have biases.
    :param families: The graph distributions to train on, as keys of `algorithm.families`.
    :param most_nodes: The maximum node count of a training graph, from 4 to 100.
    :param steps: The number of Adam steps.
    :param learning_rate: The peak learning rate of Adam's one-cycle schedule, in (0, 1].
    :param polish_steps: The maximum number of Levenberg-Marquardt steps after Adam.
    :param attempts: The maximum number of training runs from random weights. A relative error below 1e-12 skips the
        remaining runs.
    :raises InputError: If a value has the wrong type or is out of range.
    """

    algorithm: Algorithm = VALUE_ITERATION
    seed: int = 0
    channels: int = 4
    width: int = 16
    hidden: int = 0
    biases: bool = False
    families: tuple[str, ...] = ("deterministic", "stochastic", "tree", "weighted_graph")
    most_nodes: int = 20
    steps: int = 6000
    learning_rate: float = 0.02
    polish_steps: int = 80
    attempts: int = 1

    def __post_init__(self) -> None:
        integer_bounds = {
            "seed": (0, 2**32 - 1),
            "width": (1, MAX_LATENT_WIDTH),
            "channels": (1, self.width),
            "hidden": (0, MAX_HIDDEN_UNITS),
            "most_nodes": (MIN_TRAINING_NODES, MAX_TRAINING_NODES),
            "steps": (1, None),
            "polish_steps": (0, None),
            "attempts": (1, None),
        }
        for name, (minimum, maximum) in integer_bounds.items():
            object.__setattr__(self, name, validate_int(name, getattr(self, name), minimum, maximum))
        object.__setattr__(self, "algorithm", resolve_algorithm(self.algorithm))
        valid_families = list(self.algorithm.families)
        if (
            not isinstance(self.families, list | tuple)
            or not self.families
            or any(not isinstance(family, str) or family not in valid_families for family in self.families)
        ):
            raise InputError(
                f"families must be a non-empty list of names from {', '.join(valid_families)}, got {self.families!r}."
            )
        learning_rate = self.learning_rate
        if isinstance(learning_rate, bool) or not (isinstance(learning_rate, Real) and 0 < learning_rate <= 1):
            raise InputError(f"learning_rate must be a number > 0 and <= 1, got {learning_rate!r}.")
        if not isinstance(self.biases, bool | np.bool_):
            raise InputError(f"biases must be a boolean, got {self.biases!r}.")
        if self.hidden and self.algorithm.mdp:
            raise InputError(f"hidden must be 0 for value iteration, whose messages are linear, got {self.hidden}.")
        object.__setattr__(self, "biases", bool(self.biases) and self.hidden > 0)
        object.__setattr__(self, "families", tuple(self.families))
        object.__setattr__(self, "learning_rate", float(self.learning_rate))

    @classmethod
    def for_algorithm(cls, /, algorithm: Algorithm | str = VALUE_ITERATION, **overrides: Any) -> Recipe:
        """Return the default recipe of an algorithm, whose architecture depends on its semiring product.

        :param algorithm: An `Algorithm`, the name of a built-in algorithm, or an import path "module:NAME".
        :param overrides: Field values that replace the defaults.
        :raises InputError: If the algorithm, a key or a value is invalid.
        """
        for name in overrides:
            validate_choice("A recipe key", name, [field.name for field in fields(cls)])
        algorithm = resolve_algorithm(algorithm)
        defaults: dict[str, Any] = {} if algorithm.mdp else _get_path_defaults(algorithm.product_structure)
        if algorithm != VALUE_ITERATION:
            defaults["families"] = tuple(algorithm.families)
        return cls(algorithm, **defaults | overrides)

    @classmethod
    def from_toml(cls, path: str | PathLike[str], **overrides: Any) -> Recipe:
        """Read a recipe from a TOML file. Fields that it omits have the algorithm's defaults.

        :param path: A UTF-8 TOML file. A leading `~` is expanded.
        :param overrides: Field values that replace those in the file.
        :raises InputError: If the file is not valid TOML, or a key or a value is invalid.
        :raises OSError: If the file cannot be read.
        """
        try:
            file_settings = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise InputError(f"{path} is not a valid UTF-8 TOML recipe: {error}") from error
        return cls.for_algorithm(**file_settings | overrides)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields in JSON-serializable form, with the algorithm replaced by its name."""
        return {**vars(self), "algorithm": self.algorithm.name, "families": list(self.families)}


def _get_path_defaults(product: ProductStructure) -> dict[str, Any]:
    """Return the default recipe fields for a path algorithm with this semiring product."""
    if product.is_sum:
        hidden, attempts = 0, 3
    elif product.is_curved:  # ReLUs can only approximate it
        hidden, attempts = 16, 2
    else:  # a few ReLUs can fit a piecewise linear product exactly, but not from every initialization
        hidden, attempts = 4, 6
    architecture = {"channels": 1, "width": 4, "hidden": hidden, "biases": not product.is_homogeneous}
    return {**architecture, "most_nodes": 16, "steps": 1500, "attempts": attempts}
