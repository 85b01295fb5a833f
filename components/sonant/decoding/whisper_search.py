"""Batched beam search of Whisper with a key-value cache. Finished utterances leave the batch."""

import numpy as np
import torch
from torch import Tensor

from sonant.audio.constants import FRAMES_PER_S
from sonant.decoding.generation import Generation, GenerationRequest, get_token_limit
from sonant.decoding.token_beam import Candidate, Hypothesis, TokenBeam
from sonant.decoding.word_timing import align_tokens
from sonant.models.whisper.config import ENCODER_STRIDE
from sonant.models.whisper.decoder import DecoderCache
from sonant.models.whisper.network import WhisperModel


class WhisperSearch:
    def __init__(self, model: WhisperModel) -> None:
        self.network, self.decoder, self.tokens = model.network, model.network.decoder, model.tokens
        self.config, end_id = model.network.config, model.tokens.end_id
        self.logit_bias = torch.zeros(end_id + 1, device=self.network.device)
        self.logit_bias[[i for i in self.config.suppress_tokens if i < end_id]] = -torch.inf
        self.first_logit_bias = self.logit_bias.clone()
        self.first_logit_bias[[*self.tokens.encode_verbatim(" "), end_id]] = -torch.inf

    @torch.no_grad()
    def generate(self, features: Tensor, lengths: Tensor, request: GenerationRequest) -> list[Generation]:
        cache, frame_counts = self.network.encode(features, lengths), lengths.tolist()
        languages, no_speech = self._classify_audio(cache)
        prefixes = [self.tokens.make_prefix(request.select_language(x), request.prompt) for x in languages]
        free_positions = self.config.max_target_positions - len(prefixes[0])
        beams = [
            TokenBeam(request.beam_size, get_token_limit(count, free_positions), self.tokens.end_id)
            for count in frame_counts
        ]
        queries = self._run_beams(torch.tensor(prefixes, device=features.device), cache, beams)
        keys = self.decoder.select_alignment_heads([layer_keys for layer_keys, _ in cache.memory])
        return [
            Generation(
                list(hypothesis.tokens),
                np.exp(hypothesis.log_probs[: len(hypothesis.tokens)]),
                _compute_token_starts(hypothesis, queries, keys[row], frame_counts[row]),
                languages[row],
                no_speech[row],
            )
            for row, hypothesis in enumerate(beam.get_best() for beam in beams)
        ]

    def _classify_audio(self, cache: DecoderCache) -> tuple[list[dict[str, float]], list[float]]:
        """Return each row's language and no-speech probabilities, which follow the start token."""
        starts = torch.full((len(cache.memory_bias), 1), self.tokens.start_id, device=self.network.device)
        logits = self.decoder.compute_logits(self.decoder(starts, cache).hidden[:, 0])
        tags = self.tokens.language_ids if self.config.is_multilingual else {}
        rows = logits[:, list(tags.values())].softmax(1).tolist()
        no_speech = logits.softmax(1)[:, self.tokens.no_speech_id].tolist()
        return [dict(zip(tags, row, strict=True)) for row in rows], no_speech

    def _run_beams(self, inputs: Tensor, cache: DecoderCache, beams: list[TokenBeam]) -> list[Tensor]:
        """Return each step's alignment queries, [rows, heads, head width].

        All beams have the same number of consecutive rows, so that those can share the encoder's output.
        """
        bias, queries = self.first_logit_bias, []
        while True:
            output = self.decoder(inputs, cache)
            queries.append(output.alignment_queries[:, :, -1])
            logits = self.decoder.compute_logits(output.hidden[:, -1])[:, : len(bias)] + bias
            log_probs, tokens = (x.tolist() for x in logits.log_softmax(1).topk(beams[0].size))
            for index, beam in enumerate(beams):
                beam.advance(
                    [
                        Candidate(parent, row, token, log_prob)
                        for row, parent in enumerate(beam.active, index * len(inputs) // len(beams))
                        for token, log_prob in zip(tokens[row], log_probs[row], strict=True)
                    ]
                )
            if not (kept := [index for index, beam in enumerate(beams) if beam.active]):
                return queries
            cache = output.cache.select_utterances(kept) if len(kept) < len(beams) else output.cache
            beams = [beams[index] for index in kept]
            width = max(len(beam.active) for beam in beams)
            padded = [hypothesis for beam in beams for hypothesis in (beam.active * width)[:width]]
            cache = cache.select_history([hypothesis.rows[-1] for hypothesis in padded])
            inputs, bias = inputs.new_tensor([x.tokens[-1:] for x in padded]), self.logit_bias


def _compute_token_starts(
    hypothesis: Hypothesis, step_queries: list[Tensor], keys: Tensor, frame_count: int
) -> np.ndarray:
    """`keys` is [alignment heads, encoder frames, head width]."""
    rows = hypothesis.rows[: len(hypothesis.tokens) + 1]
    queries = torch.stack([step_queries[step][row] for step, row in enumerate(rows)], 1)
    logits = queries @ keys[:, : max(1, frame_count // ENCODER_STRIDE)].mT * keys.shape[-1] ** -0.5
    return align_tokens(logits.float().softmax(2).cpu().numpy()) * ENCODER_STRIDE / FRAMES_PER_S
