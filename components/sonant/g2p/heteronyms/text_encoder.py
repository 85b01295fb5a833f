"""Contextual word embeddings from a frozen Hugging Face text encoder."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from sonant.errors import SonantError
from sonant.g2p.heteronyms.features import Occurrence
from sonant.utils.console import create_progress_bar
from sonant.utils.device import has_fast_bfloat16, select_device

CONTEXT_WORDS = 12
CONTEXT_TOKENS = 48
MAX_BATCH_TOKENS = 1024

_LEADING_WORDS = re.compile(rf"\S*(?:\s+\S+){{0,{CONTEXT_WORDS}}}")


def load_text_model(name: str, **model_options: object) -> tuple[Any, Any]:
    """Loads a tokenizer and model by hub name or directory, from safetensors only and without remote code."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        options = {"trust_remote_code": False, "local_files_only": _is_available_locally(name)}
        return (
            transformers.AutoTokenizer.from_pretrained(name, **options),
            transformers.AutoModel.from_pretrained(name, use_safetensors=True, **options, **model_options),
        )
    except Exception as error:  # huggingface_hub, its HTTP client and safetensors have no common base
        raise SonantError(f"cannot load the encoder {name}: {error}") from error


class TextEncoder:
    def __init__(self, name: str) -> None:
        self.tokenizer, model = load_text_model(name)
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        device = select_device()
        self.model = model.to(device, torch.bfloat16 if has_fast_bfloat16(device) else torch.float32).eval()
        self.output_shape = (model.config.num_hidden_layers, model.config.hidden_size)

    def encode(self, occurrences: Sequence[Occurrence]) -> np.ndarray:
        """Returns [occurrences, layers, dim]: the hidden states of each heteronym's first token."""
        states = np.empty((len(occurrences), *self.output_shape), np.float16)
        for batch, batch_states in self._encode_batches(
            [_crop_context(occurrence) for occurrence in occurrences]
        ):
            states[batch] = batch_states
        return states

    def _encode_batches(self, windows: Sequence[Occurrence]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields (indices, hidden states) in batches sorted by decreasing length, to minimise padding."""
        inputs = [self._tokenize(window) for window in windows]
        order = sorted(range(len(inputs)), key=lambda index: len(inputs[index][0]))
        while order:
            batch_size = min(MAX_BATCH_TOKENS // len(inputs[order[-1]][0]), len(order))
            batch = [order.pop() for _ in range(batch_size)]
            yield batch, self._run_model([inputs[index] for index in batch])

    def _tokenize(self, window: Occurrence) -> tuple[list[int], int]:
        """Returns the token ids and the position of the heteronym among them."""
        # Byte-level tokenizers split a word differently when no space precedes it.
        encoded = self.tokenizer(" " + "".join(window))
        ids, position = encoded["input_ids"], encoded.char_to_token(len(window.before) + 1) or 1
        first = max(position - CONTEXT_TOKENS, 1)
        return [ids[0], *ids[1:-1][first - 1 : position + CONTEXT_TOKENS], ids[-1]], position - first + 1

    @torch.inference_mode()
    def _run_model(self, inputs: list[tuple[list[int], int]]) -> np.ndarray:
        ids, positions = zip(*inputs, strict=True)
        batch = self.tokenizer.pad({"input_ids": list(ids)}, padding_side="right", return_tensors="pt")
        layers = self.model(**batch.to(self.model.device), output_hidden_states=True).hidden_states[1:]
        return (
            torch.stack([layer[range(len(inputs)), positions] for layer in layers], dim=1)
            .half()
            .cpu()
            .numpy()
        )


class CachingTextEncoder(TextEncoder):
    """Shows progress and caches hidden states in SQLite, at `cache_path` or in a temporary database."""

    def __init__(self, name: str, cache_path: Path | None) -> None:
        super().__init__(name)
        self.cache_path = cache_path

    def encode(self, occurrences: Sequence[Occurrence]) -> np.ndarray:
        windows = [_crop_context(occurrence) for occurrence in occurrences]
        keys = [f"{self.name} {tuple(window)}" for window in windows]
        try:
            with closing(sqlite3.connect(self.cache_path or "", timeout=60)) as connection:
                self._cache_missing(connection, dict(zip(keys, windows, strict=True)))
                results = [
                    connection.execute("SELECT value FROM states WHERE key = ?", [key]).fetchone()
                    for key in keys
                ]
        except sqlite3.Error as error:
            raise SonantError(f"cannot use {self.cache_path} as a cache: {error}") from error
        return np.frombuffer(b"".join(value for (value,) in results), np.float16).reshape(
            -1, *self.output_shape
        )

    def _cache_missing(self, connection: sqlite3.Connection, windows: dict[str, Occurrence]) -> None:
        connection.execute("CREATE TABLE IF NOT EXISTS states (key TEXT PRIMARY KEY, value BLOB)")
        missing = sorted(windows.keys() - {key for (key,) in connection.execute("SELECT key FROM states")})
        with create_progress_bar() as bar:
            task = bar.add_task("Encoding", total=len(missing))
            for batch, states in self._encode_batches([windows[key] for key in missing]):
                items = [
                    (missing[index], state.tobytes()) for index, state in zip(batch, states, strict=True)
                ]
                connection.executemany("REPLACE INTO states VALUES (?, ?)", items)
                connection.commit()
                bar.advance(task, len(batch))


def _is_available_locally(name: str) -> bool:
    """If True, the hub's revision check is skipped; offline, it takes minutes to time out."""
    files = ("config.json", "tokenizer.json", "model.safetensors")
    return Path(name).is_dir() or all(isinstance(try_to_load_from_cache(name, file), str) for file in files)


def _crop_context(occurrence: Occurrence) -> Occurrence:
    """Uppercase text is lowercased, since cased tokenizers split it into many subwords."""
    before = _get_leading_words(occurrence.before[::-1])[::-1]
    after = _get_leading_words(occurrence.after)
    if (before + occurrence.text + after).isupper():
        return Occurrence(before.lower(), occurrence.word, after.lower())
    return Occurrence(before, occurrence.word if occurrence.text.isupper() else occurrence.text, after)


def _get_leading_words(text: str) -> str:
    return next(_LEADING_WORDS.finditer(text)).group()
