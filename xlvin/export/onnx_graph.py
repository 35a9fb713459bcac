"""Convert a function of one observation to an ONNX model with a dynamic batch size.

The planner has Python control flow that depends on its learned state and on the batch size. Tracing it on one concrete
observation fixes every such branch. An ONNX `Scan` node then applies the traced graph to each element of the batch.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnx import compose, helper
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from xlvin.version import __version__

OPSET_VERSION = 18
OUTPUT_NAME = "action"
BATCH_AXIS_NAME = "batch"


def convert_to_onnx(predict_action: Callable[..., Tensor], example_inputs: dict[str, Tensor]) -> bytes:
    """Trace `predict_action`, and wrap its graph in a loop over the batch axis.

    :param predict_action: Takes the values of `example_inputs` as positional arguments, and returns one action.
    :param example_inputs: The tensors of one observation, with no batch axis, keyed by ONNX input name.
    :return: The serialized ONNX model. Its inputs and its output have a leading batch axis.
    """
    inputs = tuple(example_inputs.values())
    with torch.no_grad(), _suppress_exporter_warnings():
        traced = make_fx(predict_action, DECOMPOSITIONS)(*inputs)
        traced.graph.eliminate_dead_code()  # removes the conditions of the branches that tracing fixed
        for node in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default  # the exporter may change strides, which invalidates a view
        traced.recompile()
        program = torch.onnx.export(traced.eval(), inputs, dynamo=True, opset_version=OPSET_VERSION, verbose=False)
    assert program is not None
    model = program.model_proto
    scan_body = compose.add_prefix_graph(model.graph, "row/")
    for node in scan_body.node:
        del node.metadata_props[:]  # stack traces, which would disclose local file paths
    input_names = list(example_inputs)
    scan_node = helper.make_node("Scan", input_names, [OUTPUT_NAME], body=scan_body, num_scan_inputs=len(input_names))
    input_infos = [_add_batch_axis(name, info) for name, info in zip(input_names, scan_body.input, strict=True)]
    output_info = _add_batch_axis(OUTPUT_NAME, scan_body.output[0])
    model.graph.CopyFrom(helper.make_graph([scan_node], "policy", input_infos, [output_info]))
    model.producer_name = "xlvin"
    model.producer_version = __version__
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _add_batch_axis(name: str, value_info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """Declare a tensor called `name`, with the type and shape of `value_info` and a leading dynamic axis."""
    tensor_type = value_info.type.tensor_type
    shape = [BATCH_AXIS_NAME, *(axis.dim_value for axis in tensor_type.shape.dim)]
    return helper.make_tensor_value_info(name, tensor_type.elem_type, shape)


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress warnings in the block. Those of `torch.onnx` concern its internals and the absence of torchvision."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _decompose_searchsorted(sorted_sequence: Tensor, values: Tensor) -> Tensor:
    """Compute `torch.searchsorted`, which has no ONNX operator, by counting the smaller elements."""
    return (sorted_sequence < values.unsqueeze(-1)).sum(-1)


def _decompose_integer_sum(
    tensor: Tensor, dims: list[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """Sum int64 values with `CumSum`. onnxruntime's `ReduceSum` rounds large integers, such as observation hashes."""
    if tensor.dtype != torch.int64 or dtype is not None or dims is None or len(dims) != 1:
        return NotImplemented
    total = tensor.cumsum(dims[0]).select(dims[0], -1)
    return total.unsqueeze(dims[0]) if keepdim else total


def _read_scalar(tensor: Tensor) -> Any:
    """Return the value of `tensor` as a constant. The tracer rejects `item()`, which `bool()` and `float()` call."""
    return tensor.numpy(force=True).item()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._local_scalar_dense.default: _read_scalar,  # `item()` in the documented Core ATen operator set
    torch.ops.aten.searchsorted.Tensor: _decompose_searchsorted,
    torch.ops.aten.sum.dim_IntList: _decompose_integer_sum,
}
