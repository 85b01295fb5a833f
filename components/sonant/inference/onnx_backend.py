"""ONNX Runtime backend for the output of `sonant export`. Does not import torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from sonant.errors import SonantError
from sonant.features.settings import FeatureSpec
from sonant.inference.backend import InferenceBackend, UtteranceEmissions
from sonant.inference.model_loading import Device, Precision
from sonant.text.vocabulary import load_vocabulary
from sonant.utils.parallel import count_available_cores
from sonant.utils.settings import Settings

EXPORT_CONFIG_FILE = "export.json"

GRAPH_FILES = {"float32": "model.onnx", "int8": "model.int8.onnx"}

INPUT_NAMES = ("features", "lengths")

OUTPUT_NAMES = ("log_probs", "output_lengths", "phone_log_probs")

MIN_INPUT_FRAMES = 16  # convolutions fail on inputs shorter than their kernel


class ExportConfig(Settings):
    """The schema of `export.json`."""

    format_version: Literal[1] = 1
    features: FeatureSpec
    stride: PositiveInt
    """Input frames per output frame."""
    blank: int


def is_onnx_export(path: Path) -> bool:
    return path.suffix == ".onnx" if path.is_file() else (path / EXPORT_CONFIG_FILE).is_file()


class OnnxBackend(InferenceBackend):
    """Returns no encoder output. Runs one chunk at a time, with intra-op parallelism."""

    max_batch_frames = 0

    def __init__(self, path: Path, device: Device = "cpu", precision: Precision = "auto") -> None:
        """`path` is a graph file, or an export directory from which `precision` selects the graph."""
        if device == "cuda" or precision == "bfloat16":
            raise SonantError("an ONNX export supports only device=cpu, in float32 or int8")
        self.directory = path.parent if path.is_file() else path
        graph = path if path.is_file() else path / GRAPH_FILES.get(precision, GRAPH_FILES["float32"])
        try:
            config = ExportConfig.model_validate_json(
                (self.directory / EXPORT_CONFIG_FILE).read_text("utf-8-sig")
            )
        except (OSError, ValueError) as error:
            raise SonantError(
                f"{path} is an incomplete Sonant export, or from a newer release: {error}"
            ) from error
        self.spec, self.stride = config.features, config.stride
        self.tokens = load_vocabulary(self.directory / "tokens")
        self.session = create_session(graph, count_available_cores())
        if self.session.get_outputs()[0].shape[-1] != len(self.tokens):
            raise SonantError(f"{graph} does not match the export's vocabulary of {len(self.tokens)} tokens")

    def run_batch(self, batch: Sequence[np.ndarray]) -> list[UtteranceEmissions]:
        lengths = np.array([len(chunk) for chunk in batch], np.int64)
        features = np.zeros((len(batch), max(*lengths, MIN_INPUT_FRAMES), self.spec.bins), np.float32)
        for padded, chunk in zip(features, batch, strict=True):
            padded[: len(chunk)] = chunk
        tokens, output_lengths, phones = self.session.run(
            OUTPUT_NAMES, dict(zip(INPUT_NAMES, (features, lengths), strict=True))
        )
        return [
            UtteranceEmissions(tokens[i, :n], phones[i, :n], tokens[i, :n, :0])
            for i, n in enumerate(output_lengths)
        ]


def create_session(graph: Path, thread_count: int) -> Any:
    """ONNX Runtime rejects weights outside the graph's directory, and loads no custom operators."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    options.enable_mem_pattern = False  # would cache a memory plan for every input length
    try:
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime errors have no other common base class
        raise SonantError(f"cannot load {graph}: {error}") from error
