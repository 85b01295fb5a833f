"""Collation of variable-length features into padded batches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sonant.utils.padding import get_padded_length


def pad_features(utterances: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """Stack [frames, bins] arrays into float32 [batch, frames, bins], and return it with the lengths."""
    lengths = [len(features) for features in utterances]
    batch = stack_padded(utterances, get_padded_length(max(lengths)))
    return batch.to(device).float(), torch.tensor(lengths, device=device)


def stack_padded(
    sequences: Sequence[np.ndarray], length: int, dtype: type | None = None, padding_value: int = 0
) -> Tensor:
    """Pad the first dimension of each array to `length`, and stack them."""
    batch = np.empty((len(sequences), length, *sequences[0].shape[1:]), dtype or sequences[0].dtype)
    for padded, sequence in zip(batch, sequences, strict=True):
        padded[: len(sequence)], padded[len(sequence) :] = sequence, padding_value
    return torch.from_numpy(batch)
