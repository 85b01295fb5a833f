"""Time and channel masks. Each depends only on its utterance's length, and excludes padding."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sonant.augment.spectrogram import sample_uniform_like
from sonant.objectives.pretrain_settings import PretrainSettings

# Extra fraction to sample, to compensate for overlap between blocks.
BLOCK_OVERLAP_ADJUSTMENT = 0.05


def sample_time_mask(valid: Tensor, settings: PretrainSettings) -> Tensor:
    """[batch, frames], true on masked frames."""
    if settings.mask == "inverse_block":
        return valid & ~sample_block_mask(valid, 1 - settings.mask_probability, settings.mask_frames)
    sample_mask = sample_span_mask if settings.mask == "span" else sample_block_mask
    return sample_mask(valid, settings.mask_probability, settings.mask_frames)


def get_max_visible_count(visible: Tensor, settings: PretrainSettings) -> int:
    """An upper bound on the unmasked frames per utterance. Block masks give one without a GPU read."""
    if visible.is_cpu or settings.mask == "span":
        return int(visible.sum(1).max())
    return math.floor(visible.shape[1] * (1 - settings.mask_probability)) + 2  # allows for rounding


def apply_channel_mask(x: Tensor, probability: float, span: int) -> Tensor:
    """Zero random channel spans, the same ones in every frame of an utterance."""
    if not probability:
        return x
    return x * ~sample_span_mask(torch.ones_like(x[:, 0], dtype=torch.bool), probability, span)[:, None]


def sample_span_mask(valid: Tensor, probability: float, span: int) -> Tensor:
    lengths = valid.sum(1, keepdim=True)
    positions = torch.arange(valid.shape[1], device=valid.device)
    # Short utterances get fewer and shorter spans, so that some frames stay unmasked.
    spans = (lengths // 2).clamp(1, span)
    counts = (probability * lengths / spans + sample_uniform_like(lengths)).long()
    counts = counts.minimum((lengths - 1) // spans).clamp(min=1)
    can_start = positions <= lengths - spans
    start_counts = F.pad(
        (_select_smallest(sample_uniform_like(valid) + ~can_start, counts) & can_start).cumsum(1), (1, 0)
    )
    return start_counts[:, 1:] > start_counts.gather(1, (positions + 1 - spans).clamp(min=0))


def sample_block_mask(valid: Tensor, fraction: float, span: int) -> Tensor:
    """Mask exactly `fraction` of each utterance, leaving at least one frame masked and one unmasked."""
    lengths = valid.sum(1, keepdim=True)
    block_counts = (lengths * (fraction + BLOCK_OVERLAP_ADJUSTMENT) / span).long()
    centres = (sample_uniform_like(valid) * lengths).long()  # only the first `block_counts` are used
    used = torch.arange(valid.shape[1], device=valid.device) < block_counts
    centre_counts = torch.zeros_like(centres).scatter_add(1, centres, used.long()).float()
    covered = F.max_pool1d(F.pad(centre_counts, (span // 2, (span - 1) // 2)), span, 1) > 0
    # Sorting by this key masks or unmasks random frames until the count is exact.
    sort_key = sample_uniform_like(valid) + ~covered + 2 * ~valid
    return _select_smallest(sort_key, (lengths * fraction).long().minimum(lengths - 1).clamp(min=1)) & valid


def _select_smallest(values: Tensor, counts: Tensor) -> Tensor:
    return values.argsort(1).argsort(1) < counts
