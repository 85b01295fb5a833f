"""The request and result of text generation, and the rules that all backends share. Does not import torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sonant.audio.constants import FRAMES_PER_S

# Detection overrides a preferred language only if another language is this many times as probable.
LANGUAGE_SWITCH_ODDS = 20

# Scripts that Whisper spells in bytes need up to about 40 tokens per second.
MAX_TOKENS_PER_S, MIN_TOKEN_LIMIT = 45, 24

# Periodic output is a loop after this many repeats, or after fewer if it runs into the token limit.
MIN_LOOP_REPEATS, MIN_UNFINISHED_LOOP_REPEATS, MIN_LOOP_TOKENS = 10, 3, 24


class GenerationRequest(NamedTuple):
    language: str | None = None
    """Whisper's tag. None detects the language."""
    preferred_language: str | None = None
    """The result of detection, unless the evidence for another language is strong."""
    prompt: tuple[int, ...] = ()
    beam_size: int = 1

    def select_language(self, probabilities: Mapping[str, float]) -> str | None:
        """An English-only model has no `probabilities`, and takes no tag."""
        if self.language or not probabilities:
            return self.language if probabilities else None
        return max(
            probabilities,
            key=lambda tag: (
                probabilities[tag] * (LANGUAGE_SWITCH_ODDS if tag == self.preferred_language else 1)
            ),
        )


class Generation(NamedTuple):
    tokens: list[int]
    """Text tokens, without the prefix and the end token."""
    probabilities: np.ndarray
    starts_s: np.ndarray
    """The start time of each token, and then the end time of the last."""
    language_probabilities: dict[str, float]
    no_speech_probability: float


def get_token_limit(frame_count: int, free_positions: int) -> int:
    """Return the maximum number of text tokens for `frame_count` 10 ms frames."""
    return min(free_positions - 1, MIN_TOKEN_LIMIT + MAX_TOKENS_PER_S * frame_count // FRAMES_PER_S)


def find_loop_start(tokens: Sequence[int], is_unfinished: bool = False) -> int | None:
    """Return the index at which the second period of a repetition loop starts, or None if there is no loop.

    `is_unfinished` means that generation stopped at the token limit.
    """
    ids, repeats = np.asarray(tokens), MIN_UNFINISHED_LOOP_REPEATS if is_unfinished else MIN_LOOP_REPEATS
    for period in range(1, len(ids) // repeats + 1):
        min_matches = max(repeats * period, MIN_LOOP_TOKENS) - period
        matches = (ids[period:] == ids[:-period]).tobytes()
        if (first := matches.find(b"\1" * min_matches)) >= 0:
            return first + period
    return None
