"""ONNX tracing of a CTC network, from features to log probabilities."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from sonant.inference.onnx_backend import INPUT_NAMES, OUTPUT_NAMES
from sonant.models.asr_model import CtcNetwork

OPSET = 18

TRACED_FRAMES = 200

MAX_EMBEDDED_BYTES = 1_900_000_000  # a protobuf file holds at most 2 GiB

# Smaller tensors stay in the graph, since shape inference reads some of them.
MIN_EXTERNAL_BYTES = 1024


class _ExportWrapper(nn.Module):
    def __init__(self, network: CtcNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        emissions = self.network(features, lengths)
        return emissions.tokens, emissions.lengths, emissions.phones


def _export_sinc(graph: Any, x: Any) -> Any:
    """ONNX has no sinc operator. sinc is even, so clamping |x| away from zero avoids 0 / 0."""
    pi, epsilon = (graph.op("Constant", value_t=torch.tensor(value)) for value in (torch.pi, 1e-20))
    angle = graph.op("Max", graph.op("Mul", graph.op("Abs", x), pi), epsilon)
    return graph.op("Div", graph.op("Sin", angle), angle)


def _export_unflatten(graph: Any, x: Any, dim: Any, sizes: Any) -> Any:
    """The built-in symbolic function treats the traced length as constant."""
    axis = int(dim.node().t("value"))
    before, after = graph.op("Shape", x, end_i=axis), graph.op("Shape", x, start_i=axis + 1 or 2**31)
    return graph.op("Reshape", x, graph.op("Concat", before, sizes, after, axis_i=0))


@torch.no_grad()
def trace_network(network: CtcNetwork, scratch_directory: Path) -> onnx.ModelProto:
    """Return a graph with dynamic batch and time axes, with its weights in memory."""
    example = torch.zeros(2, TRACED_FRAMES, network.encoder.spec.bins), torch.tensor([TRACED_FRAMES, 100])
    axes = ["batch", "frames"], ["batch"], ["batch", "output_frames"], ["batch"], ["batch", "output_frames"]
    # The tracing exporter is tens of times faster than dynamo. `ParityCheck` covers what its warnings report.
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory(dir=scratch_directory) as name:
        path = Path(name, "traced.onnx")  # above 2 GiB, each weight is written to a file beside it
        torch.onnx.register_custom_op_symbolic("aten::sinc", _export_sinc, OPSET)
        torch.onnx.register_custom_op_symbolic("aten::unflatten", _export_unflatten, OPSET)
        torch.onnx.export(
            _ExportWrapper(network).eval(),
            example,
            str(path),
            input_names=INPUT_NAMES,
            output_names=OUTPUT_NAMES,
            dynamic_axes={
                name: dict(enumerate(a)) for name, a in zip(INPUT_NAMES + OUTPUT_NAMES, axes, strict=True)
            },
            opset_version=OPSET,
            dynamo=False,
        )
        graph = onnx.load(path)
    tokens, _, phones = graph.graph.output
    for output, head in (tokens, network.token_head), (phones, network.phone_head):
        output.type.tensor_type.shape.dim[2].dim_value = head.out_features if head else 0
    return graph


def save_graph(graph: onnx.ModelProto, path: Path) -> None:
    """Weights too large to embed are moved out of `graph`, into the file `path` + `.data`."""
    sizes = [len(tensor.raw_data) for tensor in graph.graph.initializer]
    if sum(sizes) > MAX_EMBEDDED_BYTES:
        data_path = path.with_name(f"{path.name}.data")
        data_path.touch()  # onnx would create it readable by its owner only
        for tensor, size in zip(graph.graph.initializer, sizes, strict=True):
            if size >= MIN_EXTERNAL_BYTES:
                onnx.external_data_helper.set_external_data(tensor, data_path.name)
    onnx.save_model(graph, path)
