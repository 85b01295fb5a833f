"""Writes an export directory atomically: ONNX for a CTC model, CTranslate2 for Whisper."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx

from sonant.decoding.settings import DEFAULT_WHISPER_SETTINGS, DecodingMethod
from sonant.decoding.strategy import DecodingStrategy, read_decoding_settings
from sonant.errors import SonantError
from sonant.export.onnx_graph import save_graph, trace_network
from sonant.export.parity import ParityCheck
from sonant.export.quantization import quantize_graph
from sonant.inference.ctranslate2_backend import WEIGHTS_FILE, is_ctranslate2_export
from sonant.inference.model_loading import load_resolved_model, resolve_model_source
from sonant.inference.onnx_backend import (
    EXPORT_CONFIG_FILE,
    GRAPH_FILES,
    ExportConfig,
    OnnxBackend,
    is_onnx_export,
)
from sonant.inference.torch_backend import TorchBackend
from sonant.models.serialization import AsrModel
from sonant.text.formatting.tagger import Tagger

GUIDE_PATH = Path(__file__).with_name("guide.md")


class ExportResult(NamedTuple):
    errors: dict[Path, float]
    """The relative error from `ParityCheck`, by graph path."""
    decoder_omitted: bool
    method: DecodingMethod


def export_model(source: str | Path, output_directory: Path, language: str | None = None) -> ExportResult:
    """`source` is anything that `Recognizer.load` accepts. `output_directory` must be new or empty."""
    if os.path.lexists(output_directory) and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise SonantError(
            f"{output_directory} already exists; nothing is overwritten. Use a new or empty directory."
        )
    with resolve_model_source(source) as resolved:
        model_path = resolved if isinstance(resolved, Path) else None
        if model_path and is_onnx_export(model_path):
            raise SonantError(f"{source} is already an ONNX export")
        if model_path and is_ctranslate2_export(model_path):
            raise SonantError(f"{source} is already a CTranslate2 export")
        model = load_resolved_model(resolved, language)
        if language and language != model.network.encoder.language:
            raise SonantError(f"cannot set language={language}: {source} has no adapters to choose from")
        if model.targets:
            raise SonantError(f"{source} translates with its attention decoder, which cannot be exported")
        if model.network.token_head:
            load = partial(DecodingStrategy.load, model_path, model.tokens, model.network.encoder.stride)
            settings = load().settings
            strategy = load(method="beam").with_settings(
                method=settings.method
            )  # loads the LM for any method
            write = partial(_write_export, model, strategy)
        else:
            from sonant.export.ctranslate2_export import write_ctranslate2_export  # imports transformers

            settings = read_decoding_settings(model_path, model.tokens) or DEFAULT_WHISPER_SETTINGS
            write = partial(write_ctranslate2_export, model, settings)
        with _stage_directory(output_directory.resolve()) as staging:
            errors = write(staging)
            if model_path and (tagger := Tagger.load(model_path)):
                tagger.save(staging)
    errors_by_path = {output_directory / name: error for name, error in errors.items()}
    return ExportResult(
        errors_by_path, bool(model.network.token_head and model.network.decoder), settings.method
    )


@contextmanager
def _stage_directory(target: Path) -> Iterator[Path]:
    """An existing `target` is filled, not replaced: it may be a mount point or the working directory."""
    parent = target if target.is_dir() else target.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=parent) as temporary:
        yield (staging := Path(temporary, "export"))
        if parent != target:
            staging.rename(target)  # fails if another process has written to `target`
        elif len(list(target.iterdir())) > 1:
            raise SonantError(f"{target} was modified during the export; nothing is overwritten")
        else:
            # These files mark an export as complete, so they are moved last.
            for path in sorted(
                staging.iterdir(), key=lambda path: path.name in (EXPORT_CONFIG_FILE, WEIGHTS_FILE)
            ):
                path.rename(target / path.name)


def _write_export(model: AsrModel, strategy: DecodingStrategy, output_directory: Path) -> dict[str, float]:
    encoder, tokens = model.network.encoder, model.tokens
    for name, tokenizer in model.get_tokenizers().items():
        tokenizer.save(output_directory / name)
    strategy.save(output_directory)
    config = ExportConfig(features=encoder.spec, stride=encoder.stride, blank=tokens.blank_id)
    (output_directory / EXPORT_CONFIG_FILE).write_text(config.model_dump_json(indent=2) + "\n")
    (output_directory / "README.md").write_bytes(GUIDE_PATH.read_bytes())

    graph = trace_network(model.network, output_directory)
    check, errors = ParityCheck(TorchBackend(model.network)), {}
    for precision, name in GRAPH_FILES.items():
        if precision == "int8":
            onnx.load_external_data_for_model(graph, str(output_directory))
            quantize_graph(graph, encoder)
        save_graph(graph, output_directory / name)
        errors[name] = check(OnnxBackend(output_directory / name), precision)
    return errors
