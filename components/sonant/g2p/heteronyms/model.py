"""The heteronym model (pronunciation table, context network, linear heads) and its serialization."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sonant.errors import SonantError
from sonant.g2p.heteronyms.features import ContextFeatures, ContextNetwork, Vocabulary
from sonant.g2p.heteronyms.linear_head import LinearHead
from sonant.g2p.heteronyms.pronunciations import PronunciationTable

BUNDLED_MODEL_DIRECTORY = Path(__file__).parent / "data"
FORMAT_VERSION = 1


class EncoderHead(NamedTuple):
    encoder: str
    head: LinearHead


@dataclass(frozen=True)
class HeteronymModel:
    pronunciations: PronunciationTable
    network: ContextNetwork
    head: LinearHead

    def compute_log_priors(self, candidates: np.ndarray, context: ContextFeatures) -> np.ndarray:
        """Returns [occurrences, candidates], from POS tags by Bayes' rule. Requires no labelled examples."""
        tags = self.pronunciations.tag_matrix[candidates]
        posterior = (tags @ context.tag_probs[:, :, None])[:, :, 0]
        marginal = tags @ self.network.weights["tag_shares"]
        return np.log((posterior + 1e-4) / marginal * self.pronunciations.priors[candidates])

    def compute_scores(self, candidates: np.ndarray, context: ContextFeatures) -> np.ndarray:
        log_priors = self.compute_log_priors(candidates, context)
        return log_priors + self.head.compute_scores(candidates, context.features, context.tokens)


def load_pronunciations(directory: Path) -> PronunciationTable:
    _load_metadata(directory)
    return PronunciationTable().merge_file(directory / "readings.tsv")


def load_model(directory: Path) -> HeteronymModel:
    pronunciations = load_pronunciations(directory)
    weights = _load_arrays(directory / "grammar.npz") | _load_arrays(directory / "meanings.npz")
    words = weights.pop("vocabulary").tobytes().decode().split("\n")
    network = ContextNetwork(Vocabulary(zip(words, range(len(words)), strict=True)), weights)
    return HeteronymModel(pronunciations, network, _load_head(directory / "builtin.npz", pronunciations))


def load_encoder_head(directory: Path, pronunciations: PronunciationTable) -> EncoderHead | None:
    encoder = _load_metadata(directory).get("encoder")
    return EncoderHead(encoder, _load_head(directory / "contextual.npz", pronunciations)) if encoder else None


def save_model(directory: Path, model: HeteronymModel, encoder_head: EncoderHead | None) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    model.pronunciations.save(directory / "readings.tsv")
    weights = model.network.weights | {
        "vocabulary": np.frombuffer("\n".join(model.network.vocabulary).encode(), np.uint8)
    }
    files = {
        "meanings": {"meanings": weights.pop("meanings")},
        "grammar": weights,
        "builtin": model.head._asdict(),
    }
    if encoder_head:
        files["contextual"] = encoder_head.head.resize(len(model.pronunciations))._asdict()
    for name, arrays in files.items():
        # NumPy 2.0 would store an `allow_pickle` argument as another array.
        np.savez_compressed(directory / f"{name}.npz", **_cast_floats(arrays, np.float16))  # type: ignore[arg-type]
    metadata = {"format_version": FORMAT_VERSION, "encoder": encoder_head and encoder_head.encoder}
    (directory / "heteronyms.json").write_text(json.dumps(metadata, indent=2) + "\n", encoding="utf-8")


def _load_metadata(directory: Path) -> dict:
    try:
        metadata = json.loads((directory / "heteronyms.json").read_bytes())
        version = metadata["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SonantError(
            f"{directory} is not a model directory from `sonant heteronyms train`: {error}"
        ) from error
    if version != FORMAT_VERSION:
        raise SonantError(f"{directory} has format version {version}, expected {FORMAT_VERSION}")
    return metadata


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return _cast_floats(arrays, np.float32)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise SonantError(f"cannot read the weights in {path}: {error}") from error


def _cast_floats(arrays: Mapping[str, np.ndarray], dtype: type) -> dict[str, np.ndarray]:
    return {name: array.astype(dtype) if array.dtype.kind == "f" else array for name, array in arrays.items()}


def _load_head(path: Path, pronunciations: PronunciationTable) -> LinearHead:
    arrays = _load_arrays(path)
    if arrays.keys() != set(LinearHead._fields) or len(arrays["bias"]) != len(pronunciations):
        raise SonantError(
            f"{path} does not match readings.tsv; add entries with `sonant heteronyms train --readings`"
        )
    return LinearHead(**arrays)
