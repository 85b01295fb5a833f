"""Aligns one recording with its transcript."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from sonant.alignment.confidence import WordAlignment, score_path
from sonant.alignment.emissions import SparseEmissions, compress_emissions
from sonant.alignment.sentences import split_sentences
from sonant.alignment.targets import TargetEncoder, Targets
from sonant.alignment.viterbi import find_best_path
from sonant.audio.constants import FRAMES_PER_S
from sonant.errors import SonantError
from sonant.inference.ctc_engine import CtcEngine
from sonant.inference.model_loading import Device, Precision, resolve_model_source
from sonant.inference.recognizer import Recognizer
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.text.languages import HAN_CHARACTER
from sonant.text.vocabulary import WORD_START, Vocabulary
from sonant.utils.console import create_progress_bar

_UNLISTED_LANGUAGE = "qaa"


class Aligner:
    def __init__(self, engine: CtcEngine, lang: str | None = None) -> None:
        """`lang` selects the text normaliser, and defaults to the model's language."""
        self.engine, tokens = engine, engine.strategy.tokens
        self.encoder = TargetEncoder(tokens, lang or engine.settings.language or _guess_language(tokens))

    @classmethod
    def load(
        cls,
        model: str | Path,
        lang: str | None = None,
        device: Device = "auto",
        precision: Precision = "auto",
    ) -> Self:
        """`model` is anything that `Recognizer.load` accepts. `lang` also selects an MMS model's adapter."""
        with resolve_model_source(model) as source:
            is_checkpoint = isinstance(source, str) or (source / "vocab.json").is_file()
            config = CheckpointFiles(source).read_json("config.json") if is_checkpoint else {}
            adapter = lang if config.get("adapter_attn_dim") else None
            engine = Recognizer.load(source, device, precision=precision, language=adapter).engine
        if not isinstance(engine, CtcEngine) or engine.strategy.is_translation:
            raise SonantError(
                f"{model} cannot align: it is an encoder-decoder or translation model. Use a CTC model, "
                "such as wav2vec 2.0, Parakeet, or one that Sonant trained with a CTC head"
            )
        return cls(engine, lang)

    def align_recording(self, blocks: Iterable[np.ndarray], transcript: str) -> tuple[WordAlignment, float]:
        """Return the alignment, and the duration in seconds of `blocks`, the features of `engine.spec`."""
        targets = self.encoder.encode(split_sentences(transcript))
        frame_count = 0

        def count_frames() -> Iterator[np.ndarray]:
            nonlocal frame_count
            for block in blocks:
                frame_count += len(block)
                yield block

        frame_shift_s = self.engine.backend.stride / FRAMES_PER_S
        chunks = self.iter_emissions(count_frames())
        emissions = compress_emissions(chunks, self.encoder.token_labels, frame_shift_s)
        return align_emissions(emissions, targets), frame_count / FRAMES_PER_S

    def iter_emissions(self, blocks: Iterable[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each chunk's first frame index and its token log probabilities."""
        with create_progress_bar() as bar:
            task = bar.add_task("Aligning (seconds of audio)", total=None)
            for chunks in self.engine.stream_emissions([blocks]):
                for chunk in chunks:
                    bar.update(task, completed=chunk.start * self.engine.backend.stride // FRAMES_PER_S)
                    yield chunk.start, chunk.emissions.tokens


def align_emissions(emissions: SparseEmissions, targets: Targets) -> WordAlignment:
    return score_path(find_best_path(emissions, targets), emissions, targets)


def _guess_language(vocabulary: Vocabulary) -> str:
    """Only English and Mandarin have rules for numbers, so other languages need not be told apart."""
    letters = "".join(vocabulary.pieces).replace(WORD_START, "")
    if HAN_CHARACTER.search(letters) and "の" not in letters:
        return "zh"
    return "en" if letters.isascii() else _UNLISTED_LANGUAGE
