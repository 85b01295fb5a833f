"""CTC beam search with LM shallow fusion, phoneme scores and context biasing."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, pairwise

import numpy as np

from sonant.decoding import beam_search_kernels as kernels
from sonant.decoding.context_biasing import build_phrase_trie
from sonant.decoding.nbest import NBestList
from sonant.decoding.settings import DecodingSettings
from sonant.lm.language_model import LanguageModel, separate_han_characters
from sonant.lm.ngrams import estimate_kneser_ney
from sonant.lm.trie import EOS
from sonant.text.vocabulary import WORD_START, Vocabulary

PATH_COUNT = 100
"""Paths sampled from the lattice for consensus decoding."""

TOP_K_TOKENS = 32
"""Non-blank tokens expanded per frame."""

SAMPLING_SCALE = 0.5
"""Inverse temperature for path sampling; the summed scores of several models are overconfident."""

CONFIDENT_PROBABILITY = 0.9
"""The posterior above which omitting a token counts as a deletion."""

DELETION_COST = 6.0
"""LM nats per deleted character: about the cost of a character of a word that is unlike any known one."""

_BLANK_SKIP_THRESHOLD = np.log(0.9995)

_MIN_LOG_PROB = -1e4

_MAX_ODDS = 1e5


class CtcBeamSearch:
    def __init__(self, vocabulary: Vocabulary, lm: LanguageModel | None, phrases: Sequence[str] = ()) -> None:
        self._vocabulary, self._has_lm, self._has_phrases = vocabulary, lm is not None, bool(phrases)
        self._lm = lm or LanguageModel(estimate_kneser_ney([], 1))
        self._phrases = build_phrase_trie(phrases, vocabulary)
        is_word_level = vocabulary.spec.kind in ("word", "phone")
        self._starts_word = np.array(
            [is_word_level or piece.startswith(WORD_START) for piece in vocabulary.pieces]
        )
        texts = [
            " " * starts_word + separate_han_characters(vocabulary.decode([token])) + " " * is_word_level
            for token, starts_word in enumerate(self._starts_word.tolist())
        ]
        self._token_chars = np.char.replace(texts, " ", chr(EOS)).view(np.int32).reshape(len(texts), -1)
        self._token_lengths = np.array([len(text.replace(" ", "")) for text in texts], np.float32)
        self._token_lengths[vocabulary.blank_id] = 0

    def __call__(
        self, log_probs: np.ndarray, phones: np.ndarray | None, settings: DecodingSettings
    ) -> NBestList:
        is_blank = log_probs[:, self._vocabulary.blank_id] > _BLANK_SKIP_THRESHOLD
        # Blank skipping: the first frame of a blank run suffices to separate two tokens.
        indices = np.flatnonzero(~(is_blank & np.append(False, is_blank[:-1])))
        odds = (
            self._compute_phone_odds(phones, settings)
            if phones is not None
            else np.zeros((len(log_probs), 0))
        )
        baseline = settings.phone_par * np.append(0, np.log1p(odds.sum(1)).cumsum())
        tokens, scores = self._select_top_tokens(log_probs[indices], settings)
        confident_lengths = self._compute_confident_lengths(log_probs)[indices]
        frames = kernels.FrameScores(indices, tokens, scores, confident_lengths, odds, baseline)
        paths = np.full((PATH_COUNT, len(log_probs)), self._vocabulary.blank_id, np.int32)
        paths[:, indices] = self._sample_paths(frames, settings)
        texts = self._decode_paths(paths)
        words, counts = zip(*Counter(texts).most_common(), strict=True)
        return NBestList(list(words), paths[[texts.index(text) for text in words]], np.array(counts, float))

    def _sample_paths(self, frames: kernels.FrameScores, settings: DecodingSettings) -> np.ndarray:
        """Return [PATH_COUNT, frames] tokens: the best path, then paths sampled from the lattice."""
        scorer = kernels.Scorer(
            self._lm.tables,
            self._phrases,
            self._token_chars,
            self._token_lengths,
            deletion_penalty=DELETION_COST * settings.lm_weight * self._has_lm,
            lm_weight=settings.lm_weight * self._has_lm,
            word_bonus=settings.word_bonus * self._has_lm,
            unknown_penalty=settings.unknown_penalty,
            phrase_bonus=settings.phrase_bonus * self._has_phrases,
            phone_weight=settings.phone_weight * bool(frames.phone_odds.size),
        )
        lattice = np.zeros((len(frames.indices), settings.beam), kernels.LATTICE_NODE_DTYPE)
        workspace = kernels.Workspace.allocate(settings.beam)
        size = kernels.build_lattice(lattice, workspace, scorer, frames)
        if self._has_lm:
            lattice["scores"] *= SAMPLING_SCALE
            workspace.beam["score"] *= SAMPLING_SCALE

        rng = np.random.default_rng(0)
        # Gumbel-max trick: the argmax of scores plus Gumbel noise is a sample from their softmax.
        noise, uniforms = rng.gumbel(size=(PATH_COUNT, size)), rng.random((PATH_COUNT, len(lattice)))
        noise[0], uniforms[0] = 0, -1
        paths = np.empty(uniforms.shape, np.int32)
        kernels.backtrace_paths(lattice, (workspace.beam["score"][:size] + noise).argmax(1), uniforms, paths)
        return paths

    def _select_top_tokens(
        self, log_probs: np.ndarray, settings: DecodingSettings
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each frame's token ids and scores: blank, then the top tokens in descending order."""
        blank, k = self._vocabulary.blank_id, min(TOP_K_TOKENS, len(self._vocabulary) - 1)
        scores = np.fmax(log_probs, _MIN_LOG_PROB, dtype=np.float32)
        if self._has_lm:
            scores -= settings.prior_weight * np.array(settings.priors or 0, np.float32)
            scores[:, blank] -= settings.blank_penalty
        costs = -scores
        costs[:, blank] = -np.inf
        tokens = np.argpartition(costs, k, axis=1)[:, : k + 1]
        tokens = np.take_along_axis(tokens, np.take_along_axis(costs, tokens, 1).argsort(1), 1)
        return tokens.astype(np.int32), np.take_along_axis(scores, tokens, 1)

    def _compute_confident_lengths(self, log_probs: np.ndarray) -> np.ndarray:
        """Return, at the first frame of each argmax token with a confident peak, its character count."""
        path = log_probs.argmax(1)
        starts, lengths = np.flatnonzero(np.diff(path, prepend=-1)), np.zeros(len(path), np.float32)
        is_confident = np.maximum.reduceat(log_probs.max(1), starts) > np.log(CONFIDENT_PROBABILITY)
        lengths[starts] = self._token_lengths[path[starts]] * is_confident
        return lengths

    def _compute_phone_odds(self, phones: np.ndarray, settings: DecodingSettings) -> np.ndarray:
        """Return [frames, phones] odds against all symbols that are in no pronunciation, such as blank."""
        phone_ids = self._lm.phone_ids
        if not (
            settings.phone_weight
            and len(phone_ids)
            and phone_ids[-1] < len(settings.phone_priors) == phones.shape[1]
        ):
            return np.zeros((len(phones), 0))
        scores = np.exp(
            np.fmax(phones, _MIN_LOG_PROB) - settings.prior_weight * np.array(settings.phone_priors)
        )
        odds = np.zeros_like(scores)
        odds[:, phone_ids] = scores[:, phone_ids]
        return (odds / ((scores - odds).sum(1, keepdims=True) + 1e-30)).clip(max=_MAX_ODDS)

    def _decode_paths(self, paths: np.ndarray) -> list[tuple[str, ...]]:
        """Paths have most words in common, so each word's token sequence is decoded once and cached."""
        is_emitted = (np.diff(paths, prepend=-1) != 0) & (paths != self._vocabulary.blank_id)
        tokens, offsets = paths[is_emitted], np.append(0, is_emitted.sum(1).cumsum())
        bounds = np.union1d(np.flatnonzero(self._starts_word[tokens]), offsets)
        ids = tuple(tokens.tolist())
        runs = [_decode_words(self._vocabulary, ids[start:end]) for start, end in pairwise(bounds.tolist())]
        return [
            tuple(chain(*runs[start:end])) for start, end in pairwise(bounds.searchsorted(offsets).tolist())
        ]


@lru_cache(1 << 16)
def _decode_words(vocabulary: Vocabulary, ids: tuple[int, ...]) -> list[str]:
    return [word for word, _, _ in vocabulary.decode_word_spans(ids)]
