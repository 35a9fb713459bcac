"""Learn a model of edge costs from demonstrated shortest paths, by backpropagating through a frozen executor.

The executor is a message-passing network that is pre-trained to imitate Bellman-Ford. The graph is a square grid. Each
edge has random features, which the model observes. A fixed function, unknown to the model, maps them to its true cost.
Shapes use B for the batch size and E for the number of edges in one grid.

Usage: python examples/learn_costs.py --routes 100
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import typer
from scipy import sparse
from scipy.sparse import csgraph
from torch import Tensor, nn

from xlvin import Edges, load_executor
from xlvin.executor.network import Executor

FEATURE_COUNT = 8  # per edge
BATCH_SIZE = 16
INVERSE_TEMPERATURE = 50  # of the softmax over incoming edges, for costs that are normalized to a mean of 1
TEST_SAMPLE_COUNT = 500


class GridGraph:
    """A square grid graph with edges in both directions. Every path goes from node 0 to the opposite corner.

    :param side_length: The number of nodes along each side.
    """

    def __init__(self, side_length: int) -> None:
        nodes = torch.arange(side_length**2).view(side_length, side_length)
        neighbor_pairs = [(nodes[:-1], nodes[1:]), (nodes[:, :-1], nodes[:, 1:])]
        forward_edges = torch.cat([torch.stack(pair).flatten(1) for pair in neighbor_pairs], 1)
        self.node_count = side_length**2
        self.edge_index = torch.cat([forward_edges, forward_edges.flip(0)], 1)  # [2, E]

    def make_batch(self, costs: Tensor) -> Edges:
        """Return a batch of B copies of the grid, with `costs`, [B, E], as edge weights."""
        graph_indices = torch.arange(len(costs))
        edge_index = (self.edge_index[:, None] + self.node_count * graph_indices[:, None]).flatten(1)
        return Edges(edge_index, costs.flatten(), batch=graph_indices.repeat_interleave(self.node_count))

    def find_shortest_paths(self, costs: Tensor) -> Tensor:
        """Return a mask, [B, E], of the edges on the shortest path under each row of `costs`, using Dijkstra."""
        senders, receivers = self.make_batch(costs).edge_index.numpy()
        total_nodes = len(costs) * self.node_count
        adjacency = sparse.csr_array((costs.detach().flatten().numpy(), (senders, receivers)), (total_nodes,) * 2)
        sources = np.arange(0, total_nodes, self.node_count)
        predecessors = csgraph.dijkstra(adjacency, indices=sources, min_only=True, return_predecessors=True)[1]
        is_on_path = np.zeros(total_nodes, bool)
        current_nodes = sources + self.node_count - 1  # backtrack from each goal
        while len(current_nodes := current_nodes[current_nodes >= 0]):
            is_on_path[current_nodes] = True
            current_nodes = predecessors[current_nodes]
        return torch.tensor(is_on_path[receivers] & (predecessors[receivers] == senders)).view(costs.shape)


class PathDataset(NamedTuple):
    """B samples of the grid's edge features, each with its true costs and its shortest path."""

    features: Tensor  # [B, E, FEATURE_COUNT]
    costs: Tensor  # [B, E], the true costs; used only for evaluation
    path_masks: Tensor  # [B, E], true at the edges of the shortest path


def sample_datasets(grid_graph: GridGraph, *dataset_sizes: int) -> list[PathDataset]:
    """Return one dataset of each size. In all of them, the same random MLP maps edge features to true costs."""
    hidden_weights = torch.randn(FEATURE_COUNT, 16) / 2
    output_weights = torch.randn(16) / 3
    datasets = []
    for size in dataset_sizes:
        features = torch.randn(size, grid_graph.edge_index.shape[1], FEATURE_COUNT)
        costs = ((features @ hidden_weights).tanh() @ output_weights).exp()
        datasets.append(PathDataset(features, costs, grid_graph.find_shortest_paths(costs)))
    return datasets


LossFunction = Callable[[GridGraph, Tensor, Tensor], Tensor]  # (grid, predicted costs, path masks) -> scalar loss


def make_predecessor_loss(executor: Executor) -> LossFunction:
    """Return a cross-entropy loss on the incoming edge of each node on a demonstrated path.

    The logit of an edge decreases with the cost of the shortest path that ends with that edge. `executor.reason`
    returns these costs as `offers`, and the shortest distance to each node as `values`.
    """

    def compute_loss(grid_graph: GridGraph, costs: Tensor, path_masks: Tensor) -> Tensor:
        graph = grid_graph.make_batch(costs)
        receivers = graph.edge_index[1]
        output = executor.reason(graph, sources=0)
        logits = INVERSE_TEMPERATURE * (output.values.detach()[receivers] - output.offers)  # at most 0
        softmax_denominators = torch.zeros_like(output.values).index_add(0, receivers, logits.exp())
        is_on_path = path_masks.flatten()
        return (softmax_denominators[receivers[is_on_path]].log() - logits[is_on_path]).mean()

    return compute_loss


def train_cost_model(
    grid_graph: GridGraph,
    dataset: PathDataset,
    compute_loss: LossFunction,
    steps: int = 600,
    learning_rate: float = 0.03,
) -> nn.Module:
    """Train a cost model on the paths of `dataset`, with `steps` Adam steps on `compute_loss`.

    :return: An MLP from edge features, [B, E, FEATURE_COUNT], to positive costs, [B, E].
    """
    model = nn.Sequential(nn.Linear(FEATURE_COUNT, 64), nn.Tanh(), nn.Linear(64, 1), nn.Softplus(), nn.Flatten())
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        batch_indices = torch.randperm(len(dataset.path_masks))[:BATCH_SIZE]
        optimizer.zero_grad()
        costs = model(dataset.features[batch_indices])
        normalized_costs = costs / costs.mean(1, keepdim=True)  # shortest paths do not identify the scale of the costs
        compute_loss(grid_graph, normalized_costs, dataset.path_masks[batch_indices]).backward()
        optimizer.step()
        scheduler.step()
    return model


@torch.no_grad()
def compute_excess_costs(grid_graph: GridGraph, model: nn.Module, dataset: PathDataset) -> Tensor:
    """Return the true cost of the path that `model` selects, divided by the optimal cost, minus 1, per sample, [B]."""
    predicted_masks = grid_graph.find_shortest_paths(model(dataset.features))
    return (dataset.costs * predicted_masks).sum(1) / (dataset.costs * dataset.path_masks).sum(1) - 1


def main(routes: int = 100, side: int = 12, steps: int = 600, seed: int = 0) -> float:
    """Train a cost model, and report the mean relative excess cost of its paths on held-out grids.

    Training runs STEPS Adam steps on ROUTES demonstrated paths, in a grid of SIDE x SIDE nodes.
    """
    torch.manual_seed(seed)
    grid_graph = GridGraph(side)
    train_dataset, test_dataset = sample_datasets(grid_graph, routes, TEST_SAMPLE_COUNT)
    model = train_cost_model(grid_graph, train_dataset, make_predecessor_loss(load_executor("bellman_ford")), steps)
    excess_costs = compute_excess_costs(grid_graph, model, test_dataset)
    optimal_fraction = (excess_costs < 1e-6).float().mean()
    mean_excess_cost = float(excess_costs.mean())
    print(f"On held-out grids, {optimal_fraction:.0%} of paths are optimal. Mean excess cost: {mean_excess_cost:.2%}.")
    return mean_excess_cost


if __name__ == "__main__":
    typer.run(main)
