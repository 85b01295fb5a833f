"""Dynamic int8 quantisation of a graph's large matmuls, with standard ONNX operators only.

Activations are scaled per frame. ONNX Runtime's quantiser uses one range per batch, which would make the
output depend on padding and batch composition.
"""

import re

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

from sonant.models.int8 import quantize_weight

MIN_QUANTIZED_DIM = 64

_CONSTANTS: dict[str, np.ndarray] = {
    "last_axis": np.array([-1], np.int64),
    "levels": np.array(255, np.float32),
    "tiny": np.array(1e-12, np.float32),
    "one": np.array(1, np.float32),
}


def quantize_graph(model: onnx.ModelProto, encoder: nn.Module) -> None:
    """Quantise the encoder's linear layers in place. Filterbanks and heads need full precision."""
    # Node names contain the module path, as in `/blocks/layers.0/feed_forward.1/MatMul`.
    linears = (name for name, module in encoder.named_modules() if isinstance(module, nn.Linear))
    suffixes = tuple({"/" + re.split(r"\.(?!\d)", name)[-1] + "/MatMul" for name in linears})
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes, constants = [], {f"int8/{name}": value for name, value in _CONSTANTS.items()}
    for node in graph.node:
        weight = weights.get(node.input[1]) if node.name.endswith(suffixes) else None
        if weight and min(weight.dims) >= MIN_QUANTIZED_DIM:
            nodes += _quantize_matmul(node, numpy_helper.to_array(weight), constants)
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    initializers = [tensor for name, tensor in weights.items() if name in used]
    initializers += [
        numpy_helper.from_array(value, name) for name, value in constants.items() if name in used
    ]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))


def _quantize_matmul(
    node: onnx.NodeProto, weight: np.ndarray, constants: dict[str, np.ndarray]
) -> list[onnx.NodeProto]:
    """With each frame as `x = minimum + step * q`, `x @ W = step * (q @ W) + minimum * sum(W)`."""
    nodes: list[onnx.NodeProto] = []

    def add_constant(value: np.ndarray) -> str:
        constants[name := f"{node.name}/constant{len(constants)}"] = value
        return name

    def add_op(op_type: str, *inputs: str, **attributes: int) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{node.name}/{op_type}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    levels, scales = (part.numpy().T for part in quantize_weight(torch.tensor(weight).T))
    x = node.input[0]
    minimum, maximum = (add_op(op_type, x, "int8/last_axis") for op_type in ("ReduceMin", "ReduceMax"))
    step = add_op("Add", add_op("Div", add_op("Sub", maximum, minimum), "int8/levels"), "int8/tiny")
    unsigned = add_op("QuantizeLinear", add_op("Div", add_op("Sub", x, minimum), step), "int8/one")
    int_output = add_op("MatMulInteger", unsigned, add_constant(levels))
    output = add_op("Cast", int_output, to=onnx.TensorProto.FLOAT)
    scaled = add_op("Mul", add_op("Mul", output, add_constant(scales)), step)
    add_op("Add", scaled, add_op("Mul", minimum, add_constant(levels.sum(0, np.float32) * scales)))
    nodes[-1].output[0] = node.output[0]
    return nodes
