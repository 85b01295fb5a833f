"""Converts Whisper to a CTranslate2 directory, which faster-whisper and `Recognizer.load` open."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from ctranslate2.converters import TransformersConverter
from transformers import GenerationConfig, WhisperForConditionalGeneration

from sonant.dataset.collation import pad_features
from sonant.decoding.settings import DecodingSettings
from sonant.decoding.strategy import write_decoding_settings
from sonant.errors import SonantError
from sonant.export.parity import synthesize_features
from sonant.inference.ctranslate2_backend import WEIGHTS_FILE, CTranslate2Backend
from sonant.models.whisper.network import WhisperModel, to_transformers_name

# The maximum RMS error of token log probabilities, relative to their RMS value.
TOLERANCE = 0.002

_PARITY_FRAMES, _PARITY_TEXT = 300, "The export, like its source, scores this text."


def write_ctranslate2_export(
    model: WhisperModel, settings: DecodingSettings, output_directory: Path
) -> dict[str, float]:
    """`output_directory` must not exist. Returns the relative error against PyTorch, by file name."""
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as checkpoint:
        _save_transformers_checkpoint(model, Path(checkpoint))
        TransformersConverter(checkpoint).convert(str(output_directory))
    model.tokens.save(output_directory)
    preprocessor = {"feature_size": model.network.config.num_mel_bins}
    (output_directory / "preprocessor_config.json").write_text(json.dumps(preprocessor) + "\n")
    write_decoding_settings(output_directory, settings)
    error = _compute_parity_error(model, CTranslate2Backend(output_directory, "cpu", "float32"))
    if not error <= TOLERANCE:
        raise SonantError(
            f"the CTranslate2 model differs from PyTorch by {error:.1%} (tolerance {TOLERANCE:.1%}); "
            "nothing was written"
        )
    return {WEIGHTS_FILE: error}


def _save_transformers_checkpoint(model: WhisperModel, directory: Path) -> None:
    config, tokens = model.network.config, model.tokens
    with torch.device("meta"):
        converted = WhisperForConditionalGeneration(config.to_transformers())
    weights = {to_transformers_name(name): x for name, x in model.network.state_dict().items()}
    weights["proj_out.weight"] = weights["model.decoder.embed_tokens.weight"]
    converted.load_state_dict(weights, assign=True)
    converted.tie_weights()
    control_ids = range(tokens.start_id, tokens.no_timestamps_id)
    converted.generation_config = GenerationConfig(
        suppress_tokens=sorted({*config.suppress_tokens, *control_ids}),
        begin_suppress_tokens=[*tokens.encode_verbatim(" "), tokens.end_id],
        alignment_heads=config.get_alignment_heads(),
        lang_to_id={tokens.pieces[index]: index for index in tokens.language_ids.values()},
    )
    converted.save_pretrained(directory)
    tokens.save(directory)


@torch.no_grad()
def _compute_parity_error(model: WhisperModel, exported: CTranslate2Backend) -> float:
    network, tokens = model.network, model.tokens
    network.encoder.disable_pooling()
    features, labels = synthesize_features(_PARITY_FRAMES, network.encoder.spec), tokens.encode(_PARITY_TEXT)
    if exported.is_multilingual != network.config.is_multilingual:
        raise SonantError(
            f"is_multilingual is {network.config.is_multilingual}, which the tokenizer contradicts"
        )
    language = next(iter(tokens.language_ids)) if exported.is_multilingual else None
    inputs = torch.tensor([tokens.make_prefix(language) + labels[:-1]])
    hidden = network.decoder(inputs, network.encode(*pad_features([features], network.device))).hidden
    log_probs = network.decoder.compute_logits(hidden[0, -len(labels) :])[:, : tokens.end_id].log_softmax(1)
    expected = log_probs[range(len(labels)), labels].numpy()
    actual = np.log(exported.align_tokens(exported.encode(features), labels, language, len(features))[0])
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
