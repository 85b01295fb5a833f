"""Conversion of a Hugging Face checkpoint to an encoder and an optional CTC head."""

import torch
from torch import Tensor

from sonant.audio.constants import HOP_LENGTH
from sonant.errors import SonantError
from sonant.models.asr_model import HeadWeights
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.checkpoints.weights import (
    assign_weights,
    read_checkpoint_tensors,
    read_tensors,
    rename_keys,
    report_weight_mismatch,
)
from sonant.models.encoder import Encoder
from sonant.models.settings import EncoderSettings
from sonant.models.wav2vec2.config import Wav2Vec2EncoderConfig
from sonant.models.wav2vec2.encoder import Wav2Vec2Encoder
from sonant.models.wav2vec2.vocabulary import read_vocabulary, select_language

_PROBE_FRAMES = 32

# The blank's logit exceeds that of a token that never occurs in training by far more than this.
_MIN_BLANK_MARGIN = 5

# Applied in order. The first removes the prefix of checkpoints that were saved with a head.
_KEY_RENAMES = {
    r"^(wav2vec2|hubert|wavlm|data2vec_audio)\.": "",
    r"^feature_extractor\.conv_layers\.0\.(conv\.)?": "convolutions.first.",
    r"^feature_extractor\.conv_layers\.(\d+)\.conv": r"convolutions.rest.\1.linear",
    r"^feature_extractor\.conv_layers": "convolutions.rest",
    r"^feature_projection\.": "",
    r"^encoder\.": "blocks.",
    r"pos_conv_embed\.conv": "positions.0",
    r"pos_conv_embed\.layers\.(\d+)\.conv": r"positions.\1",
    r"parametrizations\.weight\.original0": "weight_g",
    r"parametrizations\.weight\.original1": "weight_v",
    r"layers\.0\.attention\.rel_attn_embed": "relative",
    r"attention\.gru_rel_pos_linear": "gate.linear",
    r"attention\.gru_rel_pos_const": "gate.scale",
    r"attention\.(q|k|v|out)_proj": r"\1",
    r"feed_forward\.intermediate_dense": "expand",
    r"feed_forward\.output_dense": "contract",
    r"adapter_layer\.norm": "adapter.0",
    r"adapter_layer\.linear_1": "adapter.1",
    r"adapter_layer\.linear_2": "adapter.3",
    r"final_layer_norm": "feed_forward_norm",
    r"(layers\.\d+)\.layer_norm": r"\1.attention_norm",
    r"layer_norm": "norm",
}


def convert_state_dict(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert Hugging Face keys and tensor layouts to `Wav2Vec2Encoder`'s. The result has unused keys too."""
    weights = {name: tensor.float() for name, tensor in rename_keys(checkpoint, _KEY_RENAMES).items()}
    for name, tensor in list(weights.items()):
        if name.endswith(".weight_v"):
            stem = name.removesuffix("_v")
            scales = weights[f"{stem}_g"] / tensor.norm(dim=(0, 1), keepdim=True)  # weight normalisation
            weights[stem] = (tensor * scales)[:, :, None]
        elif ".q." in name:
            parts = [weights[name.replace(".q.", f".{part}.")] for part in "qkv"]
            weights[name.replace(".q.", ".qkv.")] = torch.cat(parts)
        elif name.endswith(".weight") and tensor.ndim == 3:
            weights[name] = tensor[:, :, None] if ".positions." in name else tensor.transpose(1, 2).flatten(1)
    return weights


def load_checkpoint(files: CheckpointFiles, settings: EncoderSettings) -> tuple[Encoder, HeadWeights | None]:
    values = files.read_json("config.json")
    defaults = {"num_conv_pos_embeddings": 5} if values.get("model_type") == "data2vec-audio" else {}
    language = select_language(files, settings.language)
    overrides = {"dropout": settings.dropout, "language": language and (settings.language or language)}
    config = files.parse_config(
        Wav2Vec2EncoderConfig, defaults | files.read_preprocessor_config() | values | overrides
    )
    tensors = read_checkpoint_tensors(files) | (_read_adapter(files, language) if language else {})
    with report_weight_mismatch(files):
        assign_weights(encoder := Wav2Vec2Encoder(config), convert_state_dict(tensors))
    return encoder, read_ctc_head(files, tensors, encoder, language)


def read_ctc_head(
    files: CheckpointFiles, tensors: dict[str, Tensor], encoder: Encoder, language: str | None
) -> HeadWeights | None:
    if "lm_head.weight" not in tensors or not (vocabulary := read_vocabulary(files, language)):
        return None
    tokens, rows, bos_row = vocabulary
    with report_weight_mismatch(files):
        weight, bias = tensors["lm_head.weight"].float(), tensors["lm_head.bias"].float()
        if max(rows) >= len(bias):
            raise SonantError(f"vocab.json of {files.source} has more tokens than its CTC head")
        # fairseq trains BOS as the blank, and a converted checkpoint's files do not record that.
        if bos_row is not None and bos_row < len(bias):
            logits = weight @ _encode_noise(encoder) + bias
            rows[0] = bos_row if logits[bos_row] > logits[rows[0]] + _MIN_BLANK_MARGIN else rows[0]
    # Row -1 is for an unknown token missing from the head; its low bias keeps it from being predicted.
    weight, bias = (torch.cat([weight, weight[rows[:1]]]), torch.cat([bias, bias[rows[:1]] - 30]))
    return HeadWeights({"token_head.weight": weight[rows], "token_head.bias": bias[rows]}, {"tokens": tokens})


@torch.no_grad()
def _encode_noise(encoder: Encoder) -> Tensor:
    """Return the mean encoder output for faint white noise, on which a CTC model predicts its blank."""
    noise = 1e-3 * torch.randn(1, _PROBE_FRAMES, HOP_LENGTH, generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([_PROBE_FRAMES])
    hidden = encoder.eval()(noise, lengths)[0, : encoder.get_output_lengths(lengths)]
    encoder.train()
    return hidden.mean(0)


def _read_adapter(files: CheckpointFiles, language: str) -> dict[str, Tensor]:
    """Return the adapter layers and CTC head that replace those in an MMS checkpoint's main weights."""
    for suffix in "safetensors", "bin":
        if path := files.find_file(f"adapter.{language}.{suffix}"):
            return read_tensors(path)
    if language != select_language(files, None):  # the main weights are those of the default language
        raise SonantError(
            f"{files.source} has neither adapter.{language}.safetensors nor adapter.{language}.bin"
        )
    return {}
