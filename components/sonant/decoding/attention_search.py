"""Autoregressive beam search and n-best rescoring with the attention decoder."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchaudio.functional import forced_align

from sonant.audio.constants import FRAMES_PER_S
from sonant.decoding.greedy import get_token_spans, tokens_to_transcript
from sonant.decoding.results import Transcript
from sonant.models.transformer_decoder import TransformerDecoder
from sonant.text.languages import join_words
from sonant.text.vocabulary import Vocabulary

BEAM_SIZE = 4

MAX_TOKENS_PER_S = 30

EXTRA_TOKENS = 10


class AttentionSearch:
    def __init__(
        self, decoder: TransformerDecoder, vocabulary: Vocabulary, stride: int, language: str
    ) -> None:
        self._decoder, self._vocabulary, self._stride = decoder, vocabulary, stride
        self._prompt, self._device = decoder.get_prompt(language), decoder.embedding.weight.device

    @torch.no_grad()
    def score_hypotheses(self, texts: Sequence[Sequence[str]], hidden: np.ndarray) -> np.ndarray:
        """Return each text's log probability, minus a per-token baseline that removes the length bias."""
        sequences = [
            [*self._prompt, *self._vocabulary.encode(join_words(text)), self._decoder.eos_id]
            for text in texts
        ]
        token_ids = pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True).to(self._device)
        scores = (
            self._run_decoder(token_ids[:, :-1], hidden)
            .gather(2, token_ids[:, 1:, None])[..., 0]
            .cpu()
            .numpy()
        )
        unpadded = [
            row[len(self._prompt) - 1 : len(ids) - 1] for row, ids in zip(scores, sequences, strict=True)
        ]
        baseline = max(row.mean() for row in unpadded)
        return np.array([(row - baseline).sum() for row in unpadded])

    def transcribe(self, hidden: np.ndarray, log_probs: np.ndarray | None) -> Transcript:
        """Align words with the CTC `log_probs`, or space tokens uniformly if it is None (translation)."""
        ids, scores = self._generate_tokens(hidden)
        spans = self._align_tokens(ids, log_probs) if log_probs is not None else None
        if spans is None:
            edges = np.linspace(0, len(hidden), len(ids) + 1)
            spans = np.stack([edges[:-1], edges[1:]])
        return tokens_to_transcript(ids, scores, np.round(spans * self._stride), self._vocabulary)

    @torch.no_grad()
    def _generate_tokens(self, hidden: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Return the token ids and log probs of the hypothesis with the best mean log probability."""
        eos_id = self._decoder.eos_id
        max_length = len(hidden) * self._stride * MAX_TOKENS_PER_S // FRAMES_PER_S + EXTRA_TOKENS
        suppressed = [
            token for token in (self._vocabulary.blank_id, self._vocabulary.pad_id) if token is not None
        ]
        prefixes = torch.tensor([self._prompt], device=self._device)
        scores = torch.zeros(1, 0, device=self._device)
        finished: list[tuple[Tensor, Tensor]] = []
        for length in range(max_length + 1):
            # Language tag ids follow `eos_id`, so this slice excludes them.
            log_probs = self._run_decoder(prefixes, hidden)[:, -1, : eos_id + 1]
            log_probs[:, suppressed if length < max_length else slice(eos_id)] = -torch.inf
            totals, best = (scores.sum(1, keepdim=True) + log_probs).flatten().topk(min(BEAM_SIZE, eos_id))
            best = best[totals.isfinite()]
            parents, token_ids = best // (eos_id + 1), best % (eos_id + 1)
            prefixes = torch.column_stack([prefixes[parents], token_ids])
            scores = torch.column_stack([scores[parents], log_probs[parents, token_ids]])
            ended = token_ids == eos_id
            finished += zip(prefixes[ended], scores[ended], strict=True)
            prefixes, scores = prefixes[~ended], scores[~ended]
            if not len(prefixes) or any(final.sum() > scores[0].sum() for _, final in finished):
                break
        sequence, token_scores = max(finished, key=lambda pair: float(pair[1].mean()))
        return sequence[len(self._prompt) : -1].tolist(), token_scores[:-1].cpu().numpy()

    def _run_decoder(self, inputs: Tensor, hidden: np.ndarray) -> Tensor:
        memory = torch.as_tensor(hidden).to(self._decoder.embedding.weight)[None]
        return self._decoder(
            inputs, memory, torch.ones(memory.shape[:2], dtype=torch.bool, device=self._device)
        )

    def _align_tokens(self, ids: list[int], log_probs: np.ndarray) -> np.ndarray | None:
        """Return [2, tokens] start and end frames, or None if there are too few frames to align."""
        if not 0 < len(ids) + sum(a == b for a, b in pairwise(ids)) <= len(log_probs):
            return None
        blank = self._vocabulary.blank_id
        clamped = torch.as_tensor(log_probs).clamp(min=-1e4)
        path = forced_align(clamped[None], torch.tensor([ids]), blank=blank)[0][0].numpy()
        return get_token_spans(path, blank)
