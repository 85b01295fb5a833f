"""Upsamples phoneme sequences to simulated frame-level CTC output, with masking and substitutions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sonant.dataset.batch import WILDCARD
from sonant.dataset.collation import stack_padded
from sonant.objectives.finetune_settings import TextSettings
from sonant.text.vocabulary import Vocabulary
from sonant.utils.padding import get_bucket_length, make_non_pad_mask

MEAN_PHONEME_FRAMES = 9
"""In 10 ms frames."""

REPEAT_PROBABILITY = 0.3


def upsample_phonemes(
    labels: Sequence[np.ndarray],
    phones: Vocabulary,
    stride: int,
    settings: TextSettings,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """Returns ids and the non-padding mask, both [batch, frames]. The mask token's id is `len(phones)`."""
    ids = np.concatenate(labels)
    uniform = rng.random(len(ids))
    ids = np.where(uniform > 1 - settings.replaced_share, rng.permutation(ids), ids)
    ids = np.where((uniform < settings.masked_share) | (ids == WILDCARD), len(phones), ids)

    # A phoneme fills its first frame, and sometimes its second. The others are blank.
    durations = 1 + rng.poisson(max(0, MEAN_PHONEME_FRAMES / stride - 1), len(ids))
    ends = durations.cumsum()
    offsets = np.arange(ends[-1]) - (ends - durations).repeat(durations)
    is_repeated = rng.random(len(ids)) < REPEAT_PROBABILITY
    frames = np.where(offsets <= is_repeated.repeat(durations), ids.repeat(durations), phones.blank_id)

    sequences = np.split(frames, ends[np.cumsum([len(label) for label in labels])[:-1] - 1])
    lengths = [len(sequence) for sequence in sequences]
    padded = stack_padded(sequences, get_bucket_length(max(lengths)), np.int64, phones.blank_id)
    return padded, make_non_pad_mask(torch.tensor(lengths), padded.shape[1])
