"""Saving and loading of model and encoder directories, which are data-only and relocatable."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from sonant.errors import SonantError
from sonant.features.settings import FeatureSpec
from sonant.models.asr_model import TOKENIZER_NAMES, AsrModel, HeadWeights, assemble_ctc_model
from sonant.models.conv_attention.encoder import ConvAttentionEncoder
from sonant.models.encoder import Encoder
from sonant.models.registry import find_stored_family, list_families, load_stored_tokenizer
from sonant.models.settings import EncoderSettings, HeadSettings, StartRecord
from sonant.text.vocabulary import load_vocabulary

FORMAT_VERSION = 3

CONFIG_FILE = "config.json"

WEIGHTS_FILE = "model.safetensors"

HEADS_FILE = "heads.safetensors"

# The defaults that migrate `config.json` to each format version from the one before.
_ADDED_KEYS: dict[int, dict[str, Any]] = {2: {"heads": {}, "languages": []}, 3: {"start": None}}

# Encoder factories, by the key that `Encoder.get_config` writes to config.json.
ENCODERS: dict[str, Callable[[dict[str, Any], FeatureSpec], Encoder]] = {
    "encoder": lambda config, spec: ConvAttentionEncoder(EncoderSettings(**config), spec),
    **{family.config_key: family.build_encoder for family in list_families()},
}


def build_model(
    encoder: Encoder,
    directory: Path,
    heads: HeadSettings = HeadSettings(),
    languages: tuple[str, ...] = (),
) -> AsrModel:
    """Add untrained heads to `encoder`, for the tokenizers saved in `directory`."""
    config = encoder.get_config()
    tokenizers = _load_tokenizers(directory, config)
    family = find_stored_family(config)
    return (family.assemble_model if family else assemble_ctc_model)(encoder, tokenizers, heads, languages)


def save_encoder(encoder: Encoder, directory: Path, heads: HeadWeights | None = None) -> None:
    _save_module(encoder, encoder, {"kind": "encoder"}, directory)
    (directory / HEADS_FILE).unlink(missing_ok=True)
    if heads:
        _save_tensors(heads.weights, directory / HEADS_FILE)
        _save_tokenizers(heads.vocabularies, directory)


def save_model(model: AsrModel, directory: Path) -> None:
    network = model.network
    metadata = {
        "kind": "ctc" if network.token_head else "encoder_decoder",
        "heads": network.settings.model_dump(),
        "languages": getattr(network.decoder, "languages", ()),
    }
    _save_module(network, network.encoder, metadata, directory)
    _save_tokenizers(model.get_tokenizers(), directory)


def load_encoder(directory: Path) -> Encoder:
    """Load from an encoder directory or a model directory."""
    with _wrap_load_errors(directory):
        config, weights = _read_config(directory), load_file(directory / WEIGHTS_FILE)
        if config["kind"] != "encoder":
            weights = {
                name.removeprefix("encoder."): tensor
                for name, tensor in weights.items()
                if name.startswith("encoder.")
            }
        encoder = _build_encoder(config)
        _load_weights(encoder, weights)
    return encoder


def load_heads(directory: Path) -> HeadWeights | None:
    """Load a model's heads, or those that an encoder directory retains from its pretrained checkpoint."""
    with _wrap_load_errors(directory):
        config = _read_config(directory)
        path = directory / (HEADS_FILE if config["kind"] == "encoder" else WEIGHTS_FILE)
        if not path.exists():
            return None
        weights = {
            name: tensor for name, tensor in load_file(path).items() if not name.startswith("encoder.")
        }
    return HeadWeights(weights, _load_tokenizers(directory, config))


def load_model(directory: Path) -> AsrModel:
    with _wrap_load_errors(directory):
        config = _read_config(directory)
        if config["kind"] == "encoder":
            raise SonantError(f"{directory} contains only an encoder, which must be fine-tuned first")
        heads, languages = HeadSettings(**config["heads"]), tuple(config["languages"])
        model = build_model(_build_encoder(config), directory, heads, languages)
        _load_weights(model.network, load_file(directory / WEIGHTS_FILE))
    model.network.eval()
    return model


def _save_module(network: nn.Module, encoder: Encoder, metadata: dict[str, Any], directory: Path) -> None:
    config = {
        "format_version": FORMAT_VERSION,
        **metadata,
        "start": encoder.start and encoder.start.model_dump(),
        **encoder.get_config(),
        "features": encoder.spec.model_dump(),
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    _save_tensors(network.state_dict(), directory / WEIGHTS_FILE)


def _save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.unlink(missing_ok=True)  # `tensors` may be memory-mapped from the old file
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise SonantError(f"cannot write {path}: {error}") from error
    shutil.copymode(path.with_name(CONFIG_FILE), path)  # safetensors ignores the umask


def _load_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    """A module on the meta device takes the memory-mapped tensors, without a copy."""
    module.load_state_dict(weights, assign=any(parameter.is_meta for parameter in module.parameters()))


def _save_tokenizers(tokenizers: dict[str, Any], directory: Path) -> None:
    for name in TOKENIZER_NAMES:
        shutil.rmtree(directory / name, ignore_errors=True)  # a stale vocabulary would imply a head
        if name in tokenizers:
            tokenizers[name].save(directory / name)


def _load_tokenizers(directory: Path, config: dict[str, Any]) -> dict[str, Any]:
    optional = (name for name in ("phones", "targets") if (directory / name).is_dir())
    vocabularies = {name: load_vocabulary(directory / name) for name in optional}
    return {"tokens": load_stored_tokenizer(directory, config), **vocabularies}


def _read_config(directory: Path) -> dict[str, Any]:
    """Return `config.json`, migrated to the current format."""
    config = json.loads((directory / CONFIG_FILE).read_bytes())
    if config["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise SonantError(
            f"{directory} has format version {config['format_version']}; this release reads versions up to "
            f"{FORMAT_VERSION}. Upgrade Sonant."
        )
    for version in range(config["format_version"] + 1, FORMAT_VERSION + 1):
        config = _ADDED_KEYS[version] | config
    return config


def _build_encoder(config: dict[str, Any]) -> Encoder:
    key = next((key for key in ENCODERS if key in config), "encoder")
    encoder = ENCODERS[key](config[key], FeatureSpec(**config["features"]))
    encoder.start = config["start"] and StartRecord(**config["start"])
    return encoder


@contextmanager
def _wrap_load_errors(directory: Path) -> Iterator[None]:
    if not (directory / CONFIG_FILE).is_file():
        raise SonantError(f"{directory} is not a Sonant model directory: it has no {CONFIG_FILE}")
    try:
        yield
    except KeyError as error:
        raise SonantError(
            f"{directory} is not a Sonant model directory: {CONFIG_FILE} has no {error}"
        ) from error
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        raise SonantError(f"the model in {directory} is corrupt or incomplete: {error}") from error
