import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from xlvin.errors import InputError
from xlvin.planning.executors import make_executor
from xlvin.planning.graphs.tree import Level, Tree, count_nodes


@pytest.fixture(scope="module", params=["pretrained", "exact"])
def processor(request):
    return make_executor(request.param)


def compute_edge_value(tree, depth, node, action):
    """Return the backed-up value of one edge by recursion on Python floats."""
    level = tree.levels[depth]
    child = node * level.weights.shape[1] + action
    if depth + 1 == len(tree.levels):
        child_value = tree.leaf_values[child].item()
    else:
        child_level = tree.levels[depth + 1]
        values = [compute_edge_value(tree, depth + 1, child, index) for index in range(child_level.weights.shape[1])]
        if child_level.estimates is not None:
            pairs = zip(child_level.estimates[child, :, 0].tolist(), values, strict=True)
            values = [(1 - tree.trace_decay) * estimate + tree.trace_decay * value for estimate, value in pairs]
        child_value = max(values)
    return level.rewards[node, action].item() + level.weights[node, action].item() * child_value


@settings(max_examples=40)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.floats(-9, 9), st.none() | st.floats(0, 1))
def test_backups_match_recursive_reference(processor, branching_factors, mean_reward, trace_decay):
    torch.manual_seed(0)
    levels, node_count = [], 2
    for branching_factor in branching_factors:
        shape = (node_count, branching_factor, 1)
        weights = torch.rand(shape) * (torch.rand(shape) > 0.2)
        estimates = None if trace_decay is None else mean_reward + torch.randn(shape)
        levels.append(Level(weights, mean_reward + torch.randn(shape), torch.zeros(shape), estimates))
        node_count *= branching_factor
    tree = Tree(levels, torch.randn(node_count, 1), 1.0 if trace_decay is None else trace_decay)
    for depth, messages in enumerate(tree.run_backups(processor)):
        node_count, action_count, _ = messages.shape
        expected = [[compute_edge_value(tree, depth, n, a) for a in range(action_count)] for n in range(node_count)]
        values = processor.decode_messages(messages)[..., 0]
        torch.testing.assert_close(values, torch.tensor(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("trace_decay", "expected"), [(0, 1 + 0.5 * 10), (0.5, 1 + 0.5 * 7), (1, 1 + 0.5 * 4)])
def test_chain_backup_is_lambda_return(processor, trace_decay, expected):
    # The second edge has the estimate 10, and the backed-up value 2 + 0.5 * 4 = 4.
    levels = [Level(*torch.tensor([0.5, reward, 0, 10]).view(4, 1, 1, 1)) for reward in (1, 2)]
    messages = Tree(levels, torch.tensor([[4.0]]), trace_decay).run_backups(processor)[0]
    assert float(processor.decode_messages(messages)[0, 0, 0]) == pytest.approx(expected, rel=1e-4)


def test_node_count_is_limited():
    assert count_nodes([2, 2]) == 7
    assert count_nodes([9, 1, 1]) == 28
    with pytest.raises(InputError, match="depth 6 over 18 actions has 36,012,943 nodes"):
        count_nodes([18] * 6)
    with pytest.raises(InputError, match=r"over 10\^80 nodes"):
        count_nodes([18] * 64)
