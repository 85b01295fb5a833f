"""The `contextual` resolver: a linear head on a frozen text encoder, ensembled with the builtin model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sonant.errors import SonantError
from sonant.g2p.heteronyms.base import BuiltinResolver
from sonant.g2p.heteronyms.features import Occurrence
from sonant.g2p.heteronyms.linear_head import LinearHead
from sonant.g2p.heteronyms.model import HeteronymModel, load_encoder_head, load_model
from sonant.g2p.heteronyms.text_encoder import TextEncoder

# The builtin model contributes pronunciation priors, and topic context beyond the encoder's window.
BUILTIN_WEIGHT = 0.5


def pool_layers(states: np.ndarray) -> np.ndarray:
    """Averages the upper half of the layers. Returns [occurrences, dim]."""
    return states[:, states.shape[1] // 2 :].mean(axis=1, dtype=np.float32)


class ContextualResolver(BuiltinResolver):
    def __init__(self, model: HeteronymModel, encoder: TextEncoder, head: LinearHead) -> None:
        super().__init__(model)
        self.encoder, self.head = encoder, head

    def compute_scores(self, candidates: np.ndarray, occurrences: Sequence[Occurrence]) -> np.ndarray:
        head_scores = self.head.compute_scores(candidates, pool_layers(self.encoder.encode(occurrences)))
        return head_scores + BUILTIN_WEIGHT * super().compute_scores(candidates, occurrences)


def load_contextual_resolver(directory: Path) -> ContextualResolver:
    model = load_model(directory)
    encoder_head = load_encoder_head(directory, model.pronunciations)
    if encoder_head is None:
        raise SonantError(f"{directory} has no contextual head; train it with `--heteronyms contextual`")
    return ContextualResolver(model, TextEncoder(encoder_head.encoder), encoder_head.head)
