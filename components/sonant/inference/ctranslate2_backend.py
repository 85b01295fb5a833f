"""CTranslate2 backend for the Whisper directories that `sonant export` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sonant.audio.constants import FRAMES_PER_S
from sonant.decoding.generation import Generation, GenerationRequest, find_loop_start, get_token_limit
from sonant.errors import SonantError
from sonant.inference.generation_engine import GenerationBackend
from sonant.inference.model_loading import Device, Precision
from sonant.models.whisper.config import ENCODER_STRIDE, WINDOW_FRAMES
from sonant.models.whisper.tokenizer import WhisperTokenizer
from sonant.utils.parallel import count_available_cores

WEIGHTS_FILE = "model.bin"

TIMESTAMP_TOKEN_COUNT = 1501


def is_ctranslate2_export(path: Path) -> bool:
    return (path / WEIGHTS_FILE).is_file()


class CTranslate2Backend(GenerationBackend):
    """Runs one chunk at a time, with intra-op parallelism."""

    max_batch_frames, max_positions = 0, 448

    def __init__(self, directory: Path, device: Device = "auto", precision: Precision = "auto") -> None:
        import ctranslate2

        self.tokens, self._wrap_array = WhisperTokenizer.load(directory), ctranslate2.StorageView.from_array
        try:
            self.model = ctranslate2.models.Whisper(
                str(directory), device, compute_type=precision, intra_threads=count_available_cores()
            )
        except (RuntimeError, ValueError, MemoryError) as error:
            raise SonantError(f"cannot load {directory} with CTranslate2: {error}") from error
        self.is_multilingual = self.model.is_multilingual
        # -1 stands for the tokens that the export's own configuration suppresses.
        first_id = self.tokens.no_timestamps_id
        self.suppressed_ids = [-1, *range(first_id, first_id + 1 + TIMESTAMP_TOKEN_COUNT)]

    def generate(self, batch: Sequence[np.ndarray], request: GenerationRequest) -> list[Generation]:
        return [self._generate_chunk(features, request) for features in batch]

    def _generate_chunk(self, features: np.ndarray, request: GenerationRequest) -> Generation:
        memory = self.encode(features)
        detected = self.model.detect_language(memory)[0] if self.is_multilingual else []
        languages = {tag.strip("<|>"): probability for tag, probability in detected}
        language = request.select_language(languages)
        prefix = self.tokens.make_prefix(language, request.prompt)
        limit = get_token_limit(len(features), self.max_positions - len(prefix))
        # CTranslate2 generates at most half of `max_length` tokens.
        max_length = min(self.max_positions, 2 * max(limit, len(prefix)))
        [result] = self.model.generate(
            memory,
            [prefix],
            beam_size=request.beam_size,
            max_length=max_length,
            suppress_tokens=self.suppressed_ids,
            return_no_speech_prob=True,
        )
        tokens = result.sequences_ids[0]
        is_unfinished = len(tokens) >= min(max_length // 2, max_length - len(prefix))
        tokens = tokens[: find_loop_start(tokens, is_unfinished)]
        aligned = self.align_tokens(memory, tokens, language, len(features))
        return Generation(tokens, *aligned, languages, result.no_speech_prob)

    def encode(self, features: np.ndarray) -> Any:
        """Return the encoder's output for the full 30 s window."""
        import torch

        from sonant.features.slaney_mel import compute_whisper_log_mel

        window = torch.from_numpy(np.pad(features, ((0, WINDOW_FRAMES - len(features)), (0, 0))))
        mel = compute_whisper_log_mel(window[None], torch.tensor([len(features)]), self.model.n_mels)
        return self.model.encode(self._wrap_array(mel.mT.contiguous().numpy()))

    def align_tokens(
        self, memory: Any, tokens: list[int], language: str | None, frame_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `Generation.probabilities` and `Generation.starts_s`."""
        if not tokens:
            return np.zeros(0), np.zeros(1)
        start_sequence = self.tokens.make_prefix(language)[:-1]  # `align` appends the no-timestamps token
        [result] = self.model.align(memory, start_sequence, [tokens], max(frame_count, ENCODER_STRIDE))
        token_indices, frames = np.array(result.alignments).T
        starts = frames[token_indices.searchsorted(np.arange(len(tokens) + 1)).clip(max=len(frames) - 1)]
        return np.array(result.text_token_probs), starts * ENCODER_STRIDE / FRAMES_PER_S
