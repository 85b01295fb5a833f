"""Restores the case and punctuation that a transcript lacks, by forced decoding with Whisper.

A model that is fine-tuned on bare transcripts would learn to write them.
"""

import numpy as np
import regex
import torch
from torch import Tensor

from sonant.dataset.collation import pad_features, stack_padded
from sonant.decoding.word_timing import UNSPACED_LETTER
from sonant.models.whisper.decoder import DecoderCache
from sonant.models.whisper.network import WhisperModel
from sonant.text.languages import split_words
from sonant.text.normalizer import Normalizer

_MARKS = ",.?!、。，？！،؟।"

_PUNCTUATION = regex.compile(rf"[{_MARKS};:](?![\d\p{{Latin}}])")


def is_written_form(text: str) -> bool:
    """Whether `text` is empty, or has punctuation and, in a script that has them, both cases."""
    return not text or (bool(_PUNCTUATION.search(text)) and not (text.isupper() or text.islower()))


class WrittenFormRestorer:
    """Never changes the words: it only selects each word's case, and the mark that follows it."""

    def __init__(self, model: WhisperModel) -> None:
        self.network, self.decoder, self.tokens = model.network, model.network.decoder, model.tokens
        encoded = {mark: self.tokens.encode_verbatim(mark) for mark in _MARKS}
        self.mark_ids = {mark: ids[0] for mark, ids in encoded.items() if len(ids) == 1}

    @torch.no_grad()
    def restore_text(self, text: str, features: np.ndarray, language: str, prefix: list[int]) -> str:
        """`prefix` is from `WhisperTokenizer.make_prefix`. Text that is too long is returned unchanged."""
        if is_written_form(text):
            return text
        normalizer, needs_marks = Normalizer(language), not _PUNCTUATION.search(text)
        cache = self.network.encode(*pad_features([features], self.network.device))
        hidden, cache, _ = self.decoder(torch.tensor([prefix], device=self.network.device), cache)
        log_probs, written = self._compute_log_probs(hidden[0, -1]), ""
        for word in split_words(text):
            # Mid-sentence, a mark must be more probable than all other continuations together.
            mark = self._select_mark(log_probs, 0.5) if written and needs_marks else ""
            is_unspaced = UNSPACED_LETTER.match(word) and (not written or UNSPACED_LETTER.match(written[-1]))
            separator = mark + ("" if is_unspaced else " ")
            forms = _list_case_forms(word, normalizer, text.isupper())
            candidates = [self.tokens.encode_verbatim(separator + form) for form in forms]
            if cache.length + max(map(len, candidates)) >= self.network.config.max_target_positions:
                return text
            best, log_probs, cache = self._select_candidate(candidates, log_probs, cache)
            written += separator + forms[best]
        end_probability = float(log_probs[self.tokens.end_id].exp())
        return written.strip() + (self._select_mark(log_probs, end_probability) if needs_marks else "")

    def _compute_log_probs(self, hidden: Tensor) -> Tensor:
        return self.decoder.compute_logits(hidden)[..., : self.tokens.end_id + 1].log_softmax(-1)

    def _select_mark(self, log_probs: Tensor, threshold: float) -> str:
        """Return the most probable mark if the probabilities of all marks sum to more than `threshold`."""
        probabilities = log_probs[list(self.mark_ids.values())].exp()
        return list(self.mark_ids)[int(probabilities.argmax())] if probabilities.sum() > threshold else ""

    def _select_candidate(
        self, candidates: list[list[int]], log_probs: Tensor, cache: DecoderCache
    ) -> tuple[int, Tensor, DecoderCache]:
        """Return the index of the most probable token sequence, and `log_probs` and `cache` after it."""
        inputs = stack_padded(list(map(np.array, candidates)), max(map(len, candidates)), np.int64)
        output = self.decoder(inputs.to(log_probs.device), cache)
        following = self._compute_log_probs(output.hidden)
        scores = [
            log_probs[ids[0]] + rows[range(len(ids) - 1), ids[1:]].sum()
            for ids, rows in zip(candidates, following, strict=True)
        ]
        best = int(torch.stack(scores).argmax())
        length = len(candidates[best])
        return (
            best,
            following[best, length - 1],
            output.cache.select_continuation(best, cache.length + length),
        )


def _list_case_forms(word: str, normalizer: Normalizer, is_upper_case_text: bool) -> list[str]:
    """Capitals in text that has both cases are deliberate, and are kept."""
    lower = normalizer.lower(word)
    if word != lower and not is_upper_case_text:
        return [word]
    forms = lower, word[0].upper() + normalizer.lower(word[1:]), word.upper()
    return [form for form in dict.fromkeys(forms) if normalizer.lower(form) == lower]
