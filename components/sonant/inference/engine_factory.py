"""Selects the engine and backend for a PyTorch model or an export."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sonant.decoding.strategy import DecodingStrategy, Strategy, read_decoding_settings
from sonant.inference.ctc_engine import CtcEngine
from sonant.inference.ctranslate2_backend import CTranslate2Backend, is_ctranslate2_export
from sonant.inference.engine import TranscriptionEngine
from sonant.inference.generation_engine import GenerationEngine
from sonant.inference.model_loading import Device, Precision
from sonant.inference.onnx_backend import OnnxBackend, is_onnx_export

if TYPE_CHECKING:
    from sonant.models.asr_model import AsrModel


def create_engine(
    model: "AsrModel",
    directory: Path | None = None,
    strategy: Strategy | None = None,
    precision: Precision = "auto",
    **options: Any,
) -> TranscriptionEngine:
    """`directory` holds the tuned decoding settings. `options` are `phrases`, `method` and `language`."""
    if model.network.token_head:
        from sonant.inference.torch_backend import TorchBackend

        strategy = strategy or DecodingStrategy.from_model(model, directory, **options)
        assert isinstance(strategy, DecodingStrategy)
        return CtcEngine(TorchBackend(model.network), strategy)
    from sonant.inference.whisper_backend import WhisperBackend

    backend = WhisperBackend(model, pools_padding=precision != "float32")
    settings = strategy.settings if strategy else read_decoding_settings(directory, model.tokens)
    return GenerationEngine(backend, settings, **options)


def load_export_engine(
    path: Path, device: Device, precision: Precision, **options: Any
) -> TranscriptionEngine | None:
    """Return None if `path` is not an export."""
    if is_onnx_export(path):
        onnx = OnnxBackend(path, device, precision)
        return CtcEngine(onnx, DecodingStrategy.load(onnx.directory, onnx.tokens, onnx.stride, **options))
    if is_ctranslate2_export(path):
        backend = CTranslate2Backend(path, device, precision)
        return GenerationEngine(backend, read_decoding_settings(path, backend.tokens), **options)
    return None
