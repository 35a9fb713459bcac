"""The executor: a message-passing network that is trained to imitate one step of a dynamic program.

A *score* is a path value or an edge weight, transformed by the algorithm's `Coding` so that higher is better. The
network encodes scores as node latents.

Shapes: N nodes (S states in an MDP), E edges, A actions, Q queries, H latent width, C channels (independent problems on
the same graph).
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from xlvin.errors import InputError
from xlvin.executor.algorithms import ALGORITHMS
from xlvin.executor.processor import Processor, get_rounding_error
from xlvin.executor.ragged import RaggedGraph
from xlvin.executor.semirings import Coding
from xlvin.executor.solvers.differentiable import ReasoningOutput, solve_differentiably
from xlvin.executor.solvers.mdp import Solution, solve_mdp
from xlvin.executor.solvers.paths import Paths, solve_paths
from xlvin.executor.solvers.spanning_tree import compute_minimum_spanning_tree
from xlvin.validation import validate_int

MAX_LATENT_WIDTH = 32  # the memory of Levenberg-Marquardt in pre-training is cubic in the width
MAX_HIDDEN_UNITS = 64
APPROXIMATION_THRESHOLD = 1e-6  # an executor with a larger relative error is reported as approximate


class Executor(Processor):
    """A processor with learned layers. The constructor initializes them randomly; `load_executor` loads trained ones.

    A message combines a *successor term*, from the latents of the nodes that an action leads to, with a *reward term*.
    The layers are linear and have no biases, so scaling the rewards by a positive factor scales every latent by that
    factor, and the relative error does not depend on the reward scale. If the semiring product is not a sum, the
    message function has a residual ReLU layer, with a bias only if the product is not homogeneous.

    The network weights are buffers, not parameters, so optimizers, SB3's initialization and Polyak averaging leave
    them unchanged. Gradients still propagate through the network to its inputs.

    :param channels: The number of value problems, C, that one latent holds. At most `width`.
    :param width: The latent width, H. At most 32.
    :param generator: The random generator for the initial weights. The default is torch's global generator.
    :param hidden: The number of ReLU units in the message function, from 0 to 64.
    :param biases: Whether the ReLU units have biases.
    :param coding: The algorithm's conversion between values and scores. The default is value iteration's.
    :raises InputError: If `channels`, `width` or `hidden` is out of range.
    """

    encoder: Tensor  # [H, C], scores to latent
    successor: Tensor  # [H, H], latent to the successor term of a message
    reward: Tensor  # [H, C], rewards to the reward term of a message
    updater: Tensor  # [H, H], aggregated message to the next latent
    decoder: Tensor  # [C, H], latent to scores
    into_hidden: Tensor  # [hidden, H], input weights of the ReLU layer
    from_hidden: Tensor  # [H, hidden], output weights of the ReLU layer
    hidden_bias: Tensor  # [hidden, 1]

    def __init__(
        self,
        channels: int = 4,
        width: int = 16,
        generator: torch.Generator | None = None,
        *,
        hidden: int = 0,
        biases: bool = False,
        coding: Coding | None = None,
    ) -> None:
        super().__init__()
        self.coding = coding or Coding()
        self.hidden = validate_int("hidden", hidden, 0, MAX_HIDDEN_UNITS)
        self.biases = biases
        self.width = validate_int("width", width, maximum=MAX_LATENT_WIDTH)
        self.channels = validate_int("channels", channels, maximum=self.width)
        self.recipe: dict[str, Any] = {}  # the pre-training hyperparameters; empty for an untrained executor
        weight_shapes = {
            "encoder": (width, channels),
            "successor": (width, width),
            "reward": (width, channels),
            "updater": (width, width),
            "decoder": (channels, width),
            **({"into_hidden": (hidden, width), "from_hidden": (width, hidden)} if hidden else {}),
            **({"hidden_bias": (hidden, 1)} if biases else {}),
        }
        for name, (output_size, input_size) in weight_shapes.items():
            weight = torch.empty(output_size, input_size, dtype=torch.float64).uniform_(-1, 1, generator=generator)
            self.register_buffer(name, weight / input_size**0.5)

    @property
    def error(self) -> float:
        """The larger of the relative error measured in pre-training and the rounding error of the network weights.

        The rounding error is that of the narrowest dtype that holds the weights exactly, so it persists after a
        conversion back to float64.
        """
        weights = torch.cat([weight.flatten() for weight in self.buffers()])
        lossless_dtypes = [
            dtype
            for dtype in (torch.bfloat16, torch.float16, torch.float32)
            if torch.equal(weights, weights.to(dtype).to(weights.dtype))
        ]
        return max([vars(self).get("error", 0.0), *map(get_rounding_error, lossless_dtypes)])

    @error.setter
    def error(self, measured_error: float) -> None:
        vars(self)["error"] = measured_error

    @property
    def is_homogeneous(self) -> bool:
        return not self.biases

    def describe_approximation(self) -> str | None:
        """Return a warning message if `error` is above 1e-6, and otherwise None."""
        if self.error <= APPROXIMATION_THRESHOLD:
            return None
        return (
            f"The executor of {self.coding.name} is approximate: its relative error is {self.error:.0e}. Keep its "
            "weights in float64, or pre-train with more steps, attempts or hidden units, or transform the edge weights "
            "so that the semiring's product is addition."
        )

    def encode(self, scores: Tensor) -> Tensor:
        return _project_channels(scores, self.encoder)

    def decode(self, latent: Tensor) -> Tensor:
        return F.linear(latent, self.decoder)

    def project_latent(self, latent: Tensor) -> Tensor:
        return F.linear(latent, self.successor)

    def project_rewards(self, rewards: Tensor) -> Tensor:
        return _project_channels(rewards, self.reward)

    def combine_terms(self, successor_term: Tensor, reward_term: Tensor) -> Tensor:
        term_sum = successor_term + reward_term
        if not self.hidden:
            return term_sum
        preactivations = F.linear(term_sum, self.into_hidden, self.hidden_bias[:, 0] if self.biases else None)
        return term_sum + F.linear(preactivations.relu(), self.from_hidden)

    def update(self, message: Tensor) -> Tensor:
        return F.linear(message, self.updater)

    def compute_candidate_scores(self, graph: RaggedGraph, latent: Tensor) -> Tensor:
        readout = self.decoder[:1] @ self.updater  # [1, H]; composing the linear layers saves most per-edge products
        if self.hidden:
            return F.linear(self.compute_messages(graph, latent), readout)
        sender_scores = graph.gather_neighbors(F.linear(latent, readout @ self.successor))
        return sender_scores + graph.rewards * (readout @ self.reward[:, :1])

    def solve_mdp(
        self,
        transitions: Iterable[Any],
        rewards: Any,
        gamma: float,
        *,
        tolerance: float = 1e-9,
        max_steps: int | None = None,
        record: bool = False,
    ) -> Solution:
        """Iterate the network on an MDP until the values converge, in float64 on the CPU.

        :param transitions: One [S, S] transition matrix per action, dense or sparse, whose rows sum to 1.
        :param rewards: [S, A], the expected reward of each state and action.
        :param gamma: The discount factor, from 0 to 1. At 1, the optimal values must be finite, and ties between
            actions are broken so that the policy attains those values.
        :param tolerance: The relative error of the values at which to stop.
        :param max_steps: The step limit. The default is twice the number of steps that `gamma` and `tolerance` imply.
        :param record: Whether to return the values of every step as `trace`.
        :return: The optimal values, the action values and a greedy policy.
        :raises InputError: If the MDP is malformed, or the executor was not trained on value iteration.
        :raises ConvergenceError: If the values overflow or do not converge within `max_steps`.
        """
        self.require_value_iteration("solve_mdp")
        return solve_mdp(self, transitions, rewards, gamma, tolerance=tolerance, max_steps=max_steps, record=record)

    def solve(self, graph: Any, sources: Any = None, *, directed: bool = True, record: bool = False) -> Paths:
        """Find the best paths from the sources in the semiring of the executor's algorithm, in float64 on the CPU.

        :param graph: `Edges`, a PyTorch Geometric `Data` or `Batch`, or an [N, N] adjacency matrix of edge weights. A
            matrix follows the conventions of `scipy.sparse.csgraph`: 0 in a dense matrix means no edge, and a stored
            zero in a sparse matrix is an edge unless it may be DIA or BSR padding. NaN and the semiring's zero, such as
            an infinite cost, also mean no edge.
        :param sources: A node index; a list of them, for one query each; or None for all pairs. For a batch, a query
            has one source per graph, indexed within that graph. A boolean mask, [N] or [Q, N], gives multi-source
            queries.
        :param directed: If False, each edge can be traversed in both directions.
        :param record: Whether to return the values of every step as `trace`.
        :return: The value and the predecessor of each node.
        :raises InputError: If an argument is invalid or too large, or a negative cycle is reachable from a source.
        :raises ConvergenceError: If the values overflow or do not converge.
        """
        return solve_paths(self, graph, sources, directed=directed, record=record)

    def shortest_paths(self, adjacency: Any, source: Any, *, directed: bool = True, record: bool = False) -> Paths:
        """Find shortest paths. This is `solve`, after checking that the executor's algorithm minimizes path sums.

        :param adjacency: The graph, in any format that `solve` accepts. Weights may be negative.
        :param source: The source nodes, like `sources` in `solve`.
        :param directed: If False, each edge can be traversed in both directions.
        :param record: Whether to return the distances of every step as `trace`.
        :return: The distance and the predecessor of each node.
        :raises InputError: As in `solve`, or if the algorithm is neither `value_iteration` nor `bellman_ford`.
        :raises ConvergenceError: If the distances overflow or do not converge.
        """
        if not self.coding.mdp:
            self._require_algorithm("shortest_paths", "bellman_ford")
        return self.solve(adjacency, source, directed=directed, record=record)

    def minimum_spanning_tree(self, graph: Any) -> sparse.csr_array:
        """Find a minimum spanning forest, like `scipy.sparse.csgraph.minimum_spanning_tree`.

        :param graph: A graph of at most 10,000 nodes, in any format that `solve` accepts. It is treated as undirected.
        :return: An [N, N] matrix that holds the weights of the selected edges.
        :raises InputError: If the graph is malformed or too large, or the algorithm is not `minimax_path`.
        """
        self._require_algorithm("minimum_spanning_tree", "minimax_path")
        return compute_minimum_spanning_tree(self, graph)

    def reason(self, graph: Any, sources: Any, *, steps: int | None = None) -> ReasoningOutput:
        """Find the values of the best paths on the executor's device, differentiably in the edge weights.

        :param graph: The graph, in any format that `solve` accepts. Gradients require `Edges` or a PyTorch Geometric
            graph. Edge weights of shape [E, C] define C independent problems, up to `channels`.
        :param sources: The source nodes, as in `solve`.
        :param steps: The number of message-passing steps, which is the maximum number of edges on a path. The default
            is the number that the best paths need. Setting `steps` skips the check for negative cycles.
        :return: The values and latents of the nodes, and the best value through each edge.
        :raises InputError: If an argument is invalid or too large, or a negative cycle is reachable from a source.
        :raises ConvergenceError: If `steps` is None and the values overflow or do not converge.
        """
        return solve_differentiably(self, graph, sources, steps)

    def require_value_iteration(self, caller_name: str) -> None:
        """Raise `InputError`, citing `caller_name`, unless the executor was trained on value iteration."""
        if not self.coding.mdp:
            self._require_algorithm(caller_name, "value_iteration")

    def _require_algorithm(self, caller_name: str, algorithm_name: str) -> None:
        if self.coding != ALGORITHMS[algorithm_name].coding:
            actual = "a different algorithm of that name" if self.coding.name == algorithm_name else self.coding.name
            raise InputError(
                f"{caller_name} needs an executor of {algorithm_name}, but this one was trained on {actual}. Use "
                f"load_executor({algorithm_name!r})."
            )

    def extra_repr(self) -> str:
        return f"{self.coding.name}, channels={self.channels}, width={self.width}, hidden={self.hidden}"


def _project_channels(scores: Tensor, weight: Tensor) -> Tensor:
    """Apply `weight`, [H, C], to `scores` with at most C channels. Missing channels are treated as zero."""
    channel_count = scores.shape[-1]
    return F.linear(scores, weight if channel_count == weight.shape[1] else weight[:, :channel_count])
