"""The tagger's network in PyTorch, for training. `Tagger.compute_logits` is its NumPy equivalent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from sonant.text.formatting.annotation import Punctuation
from sonant.text.formatting.encoder import WINDOW_WORDS, EncoderConfig, WordEncoder
from sonant.text.formatting.tagger import ENCODER_PREFIX

_EMBEDDING_DIM, _LSTM_DIM, _HIDDEN_DIM, _DROPOUT = 80, 96, 80, 0.1


class PretrainedEncoder(NamedTuple):
    config: EncoderConfig
    model: nn.Module
    """A `BertModel` of transformers, with `config.layer_count` layers and no pooler."""
    piece_embeddings: torch.Tensor


class EncoderBranch(nn.Module):
    """Adds context from a pretrained encoder to the LSTM's inputs. Its piece embeddings are frozen."""

    def __init__(self, pretrained: PretrainedEncoder, vocabulary: Sequence[str]) -> None:
        super().__init__()
        self.bert, (table, scales) = pretrained.model, _quantize_rows(pretrained.piece_embeddings)
        self.piece_weights = {"pieces": table, "piece_scales": scales}
        encoder = WordEncoder(pretrained.config, self.piece_weights)
        self.word_embeddings = torch.from_numpy(encoder.embed_words(vocabulary))
        self.delimiters = torch.from_numpy(encoder.embed_delimiters())
        self.projection = nn.Linear(table.shape[1], _EMBEDDING_DIM)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        start, end = self.delimiters.expand(len(ids), -1, -1).split(1, dim=1)
        inputs = torch.cat([start, self.word_embeddings[ids], end], dim=1)
        return self.projection(self.bert(inputs_embeds=inputs).last_hidden_state[:, 1:-1])

    def export_weights(self) -> dict[str, np.ndarray]:
        weights = {name.removeprefix("bert."): x.half().numpy() for name, x in self.state_dict().items()}
        del weights["embeddings.word_embeddings.weight"]
        positions = "embeddings.position_embeddings.weight"
        return weights | {positions: weights[positions][: WINDOW_WORDS + 2]} | self.piece_weights


class TaggerNetwork(nn.Module):
    def __init__(
        self, embedding_ids: np.ndarray, vectors: np.ndarray, encoder: EncoderBranch | None = None
    ) -> None:
        """A vocabulary entry sums its word and suffix `embedding_ids` and its projected vector."""
        super().__init__()
        self.embedding_ids, self.vectors = torch.from_numpy(embedding_ids), torch.from_numpy(vectors)
        self.embedding = nn.Embedding(int(embedding_ids.max()) + 1, _EMBEDDING_DIM)
        # Random embeddings would dominate pretrained vectors, but without those, small ones learn slowly.
        nn.init.normal_(self.embedding.weight, std=0.05 if vectors.any() else 0.7)
        self.projection = nn.Linear(vectors.shape[1], _EMBEDDING_DIM)
        self.lstm = nn.LSTM(_EMBEDDING_DIM, _LSTM_DIM, batch_first=True, bidirectional=True)
        self.hidden = nn.Linear(4 * _LSTM_DIM, _HIDDEN_DIM)
        self.output = nn.Linear(_HIDDEN_DIM, len(Punctuation) + 1)
        self.encoder = encoder

    def embed_words(self, ids: torch.Tensor) -> torch.Tensor:
        return self.embedding(self.embedding_ids[ids]).sum(-2) + self.projection(self.vectors[ids])

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        inputs = functional.dropout1d(self.embed_words(ids).mT, _DROPOUT, self.training).mT
        states = self.lstm(inputs + self.encoder(ids) if self.encoder else inputs)[0]
        pairs = torch.cat([states, functional.pad(states[:, 1:], (0, 0, 0, 1))], dim=-1)
        return self.output(self.hidden(pairs).relu())

    @torch.no_grad()
    def export_weights(self) -> dict[str, np.ndarray]:
        """The embeddings of the whole vocabulary are precomputed."""
        table, scales = _quantize_rows(self.embed_words(torch.arange(len(self.vectors))))
        weights = {"embeddings": table, "embedding_scales": scales}
        weights |= {
            name: value.contiguous().numpy()
            for name, value in self.state_dict().items()
            if name.startswith(("lstm", "hidden", "output"))
        }
        if self.encoder:
            weights |= {ENCODER_PREFIX + name: x for name, x in self.encoder.export_weights().items()}
        return weights


def _quantize_rows(table: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values and a scale for each row."""
    scales = table.abs().amax(dim=1, keepdim=True).clamp(min=1e-8) / 127
    return (table / scales).round().to(torch.int8).numpy(), scales.numpy()
