"""The grid of a policy that never sees a transition: the policy gradient alone shapes its rewards and moves."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlvin.executor.processor import ExactProcessor, Processor
from xlvin.planning.graphs.end_to_end import INITIAL_CONTINUATION_LOGIT
from xlvin.planning.graphs.search import Plan, Search
from xlvin.planning.grid.maps import NEIGHBORHOOD_CELL_COUNT, MapEncoder

HIDDEN_SIZE = 16
LONGEST_SIDE = 16  # in cells, of the training map, where no cell size is given
GRADIENT_STEPS, MOST_STEPS = 6, 256
CELLS_READ = 16  # a softmax over all cells would leak more mass on a larger map


@dataclass(frozen=True)
class Lattice:
    """A `Graph` whose actions move alike in every cell."""

    moves: Tensor  # [A, 1, 3, 3], each summing to 1
    gates: Tensor  # [B, 1, rows, columns], the discount on entering each cell
    rewards: Tensor  # [B * N, A, 1]

    def gather_neighbors(self, nodes: Tensor) -> Tensor:
        count, _, rows, columns = self.gates.shape
        planes = nodes.view(count, rows, columns, -1).permute(0, 3, 1, 2) * self.gates
        around = F.conv2d(planes, self.moves.repeat(nodes.shape[1], 1, 1, 1), padding=1, groups=nodes.shape[1])
        return around.permute(0, 2, 3, 1).reshape(len(nodes), nodes.shape[1], -1).transpose(1, 2)


class EndToEndGrid(Search):
    """A convolution gives each cell a reward, a gate and a score for holding the agent.

    Only the last few steps of the executor carry a gradient, so memory does not grow with the others.
    """

    def __init__(self, executor: Processor | None, encoder: MapEncoder, actions: int, cell_size: int | None) -> None:
        super().__init__()
        self.executor, self.cell_size = executor, cell_size or math.ceil(max(encoder.sides) / LONGEST_SIDE)
        self.cells = nn.Conv2d(encoder.size, HIDDEN_SIZE, self.cell_size, self.cell_size)
        self.heads = nn.Conv2d(HIDDEN_SIZE, 3, 1)
        self.moves = nn.Parameter(torch.randn(actions, NEIGHBORHOOD_CELL_COUNT))

    def forward(self, states: Tensor, optimistic: bool = False) -> Plan:
        processor, size = self.executor or ExactProcessor(), self.cell_size
        maps = F.pad(states, (0, -states.shape[3] % size, 0, -states.shape[2] % size))
        rewards, gates, presence = self.heads(self.cells(maps).relu()).split(1, 1)
        moves = self.moves.softmax(1).view(-1, 1, 3, 3)
        rewards = F.conv2d(rewards, moves, padding=1).permute(0, 2, 3, 1).flatten(0, 2).unsqueeze(-1)
        graph = Lattice(moves, (gates + INITIAL_CONTINUATION_LOGIT).sigmoid(), rewards)

        steps = 0 if self.executor is None else min(sum(gates.shape[2:]), MOST_STEPS)
        latent, reward_term = rewards.new_zeros(len(rewards), processor.width), processor.project_rewards(rewards)
        for remaining in range(steps, 0, -1):
            with torch.set_grad_enabled(torch.is_grad_enabled() and remaining <= GRADIENT_STEPS):
                latent = processor(graph, latent, reward_term)

        scores, cells = presence.flatten(1).topk(min(CELLS_READ, presence[0].numel()))

        def read(by_cell: Tensor) -> Tensor:
            chosen = by_cell[torch.arange(len(cells)).unsqueeze(1), cells]
            return torch.einsum("bn,bn...->b...", scores.softmax(1), chosen)

        messages = read(processor.compute_messages(graph, latent, reward_term).unflatten(0, (len(maps), -1)))
        nearby = read(F.unfold(F.avg_pool2d(maps, size), 3, padding=1).transpose(1, 2))
        action_values = processor.decode_messages(messages)[..., :1]
        return Plan(action_values, action_values.detach().amax(1).tanh(), nearby)
