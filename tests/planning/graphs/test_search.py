import torch
from gymnasium import spaces

from xlvin.planning.data.actions import DiscreteActionCodec
from xlvin.planning.executors import make_executor
from xlvin.planning.graphs.end_to_end import EndToEndSearch
from xlvin.planning.settings import PlannerSettings


def test_chunking_preserves_values_and_gradients():
    settings = PlannerSettings(depth=2, hidden_size=64, proposal="all")
    search = EndToEndSearch(make_executor("pretrained"), 3, DiscreteActionCodec(spaces.Discrete(2)), settings)
    states, results = torch.randn(7, 3), []
    for chunk_size in (7, 2):
        search.tree_chunk_size = chunk_size
        values = search(states).action_values
        results.append([values, *torch.autograd.grad(values.sum(), [*search.parameters()])])
    torch.testing.assert_close(*results)
