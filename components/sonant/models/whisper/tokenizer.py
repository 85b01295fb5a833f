"""Whisper's byte-level BPE, and its control tokens. Does not import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from sonant.errors import SonantError
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.text.languages import get_base_language

TOKENIZER_FILE = "tokenizer.json"

# Whisper's tags that differ from the result of `get_base_language`.
TAG_BY_LANGUAGE = {"jv": "jw", "nb": "no", "fil": "tl"}


class WhisperTokenizer:
    """Encodes written text, with its case and punctuation. The ids below `end_id` are text."""

    def __init__(self, backend: Any) -> None:
        """`backend` is a `tokenizers.Tokenizer`. Models of other families run without that package."""
        self._backend, ids = backend, backend.get_vocab()
        self.pieces = tuple(sorted(ids, key=ids.__getitem__))
        self.end_id, self.start_id = ids["<|endoftext|>"], ids["<|startoftranscript|>"]
        self.no_timestamps_id = ids["<|notimestamps|>"]
        self.no_speech_id = self.no_timestamps_id - 1  # its name differs between releases
        self._transcribe_id, self._prompt_id = ids["<|transcribe|>"], ids["<|startofprev|>"]
        tag_ids = range(self.start_id + 1, ids["<|translate|>"])
        self.language_ids = {self.pieces[i].strip("<|>"): i for i in tag_ids}

    @classmethod
    def load(cls, directory: Path) -> Self:
        import tokenizers

        try:
            return cls(tokenizers.Tokenizer.from_file(str(directory / TOKENIZER_FILE)))
        except Exception as error:  # tokenizers raises plain `Exception`
            raise SonantError(f"cannot read {directory / TOKENIZER_FILE} as Whisper's: {error}") from error

    @classmethod
    def from_checkpoint(cls, files: CheckpointFiles) -> Self:
        """Many fine-tuned checkpoints have only `vocab.json`, `merges.txt` and `added_tokens.json`."""
        import tokenizers

        if path := files.find_file(TOKENIZER_FILE):
            return cls.load(path.parent)
        vocabulary, merges = files.find_file("vocab.json"), files.find_file("merges.txt")
        if not (vocabulary and merges):
            raise SonantError(f"{files.source} has neither {TOKENIZER_FILE} nor vocab.json and merges.txt")
        added = files.read_json("added_tokens.json")
        try:
            backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
            backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = tokenizers.decoders.ByteLevel()
            backend.add_special_tokens(sorted(added, key=added.__getitem__))
            return cls(backend)
        except Exception as error:  # tokenizers raises plain `Exception`
            raise SonantError(f"cannot read the tokenizer of {files.source}: {error}") from error

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, text: str) -> list[int]:
        """Encode `text` with a leading space, as Whisper writes it."""
        return self.encode_verbatim(" " + text) if text else []

    def encode_verbatim(self, text: str) -> list[int]:
        """Text that spells a control token stays text."""
        words = self._backend.pre_tokenizer.pre_tokenize_str(text)
        return [token.id for word, _ in words for token in self._backend.model.tokenize(word)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.decode_verbatim(ids).strip()

    def decode_verbatim(self, ids: Sequence[int]) -> str:
        """An incomplete UTF-8 sequence becomes U+FFFD."""
        return self._backend.decoder.decode([self.pieces[i] for i in ids])

    def save(self, directory: Path | str) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        Path(directory, TOKENIZER_FILE).write_text(self._backend.to_str(), "utf-8")

    def find_language_tag(self, language: str, is_multilingual: bool) -> str | None:
        """Return Whisper's tag for a language code, or None if the model does not write that language."""
        base = get_base_language(language)
        tag = TAG_BY_LANGUAGE.get(base, base)
        return tag if tag in (self.language_ids if is_multilingual else ("en",)) else None

    def make_prefix(self, language_tag: str | None, prompt: Sequence[int] = ()) -> list[int]:
        """Return the tokens that precede a transcript. An English-only model takes no `language_tag`."""
        context = [self._prompt_id, *prompt] if prompt else []
        task = [self.language_ids[language_tag], self._transcribe_id] if language_tag else []
        return [*context, self.start_id, *task, self.no_timestamps_id]
