"""The CTC forward-backward algorithm in Triton, with lengths read on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG_ZERO = -1e30
"""Finite, so that the difference of two impossible scores is not NaN."""


@triton.jit(do_not_specialize=["max_frames", "max_states"])
def _ctc_kernel(  # type: ignore[no-untyped-def]
    emissions,
    symbols,
    lengths,
    state_counts,
    scores,
    max_frames,
    max_states,
    log_zero: tl.constexpr,
    block_size: tl.constexpr,
):
    """One program per utterance and direction. Beta is alpha with frames and states both reversed."""
    utterance, is_reversed = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length, state_count = tl.load(lengths + utterance), tl.load(state_counts + utterance)
    sign = 1 - 2 * is_reversed
    lanes = tl.arange(0, block_size)
    states, is_state = is_reversed * (state_count - 1) + sign * lanes, lanes < state_count
    symbol_pointers, has_two_before = symbols + utterance * max_states + states, is_state & (lanes >= 2)
    can_skip = has_two_before & (
        tl.load(symbol_pointers, is_state, 0) != tl.load(symbol_pointers - 2 * sign, has_two_before, 0)
    )
    emissions += utterance * max_frames * max_states
    scores += (2 * utterance + is_reversed) * max_frames * max_states
    stay = tl.where(lanes == 0, 0.0, log_zero)
    position = 0
    while position < length:  # Triton's interpreter cannot run `range` over a loaded value
        offsets = (is_reversed * (length - 1) + sign * position) * max_states + states
        emission = tl.load(emissions + offsets, is_state, 0.0)
        advance = tl.where(lanes >= 1, tl.gather(stay, tl.maximum(lanes - 1, 0), 0), log_zero)
        skip = tl.where(can_skip, tl.gather(stay, tl.maximum(lanes - 2, 0), 0), log_zero)
        peak = tl.maximum(stay, tl.maximum(advance, skip))
        stay = emission + peak + tl.log(tl.exp(stay - peak) + tl.exp(advance - peak) + tl.exp(skip - peak))
        tl.store(scores + offsets, stay, is_state)
        position += 1


@torch.library.custom_op("sonant::compute_alpha_beta", mutates_args=())
def compute_alpha_beta(emissions: Tensor, symbols: Tensor, lengths: Tensor, state_counts: Tensor) -> Tensor:
    """Map float32 `emissions` [batch, frames, states] to log alpha and beta, [batch, 2, frames, states].

    Both include the emission of their own frame, and are `LOG_ZERO` on padding.
    """
    batch_size, max_frames, max_states = emissions.shape
    scores = emissions.new_full((batch_size, 2, max_frames, max_states), LOG_ZERO)
    block_size = max(128, triton.next_power_of_2(max_states))
    inputs = (x.contiguous() for x in (emissions, symbols, lengths.int(), state_counts.int()))
    _ctc_kernel[batch_size, 2](*inputs, scores, max_frames, max_states, LOG_ZERO, block_size)
    return scores


@compute_alpha_beta.register_fake
def _make_empty_scores(emissions: Tensor, *_: Tensor) -> Tensor:
    return emissions.new_empty(len(emissions), 2, *emissions.shape[1:])


def compute_fused_ctc_loss(
    log_probs: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor, blank_id: int
) -> Tensor:
    """`F.ctc_loss` with `reduction="sum"` and `zero_infinity`, for `log_probs` [batch, frames, symbols]."""
    symbols = targets.new_full((len(targets), 2 * targets.shape[1] + 1), blank_id)
    symbols[:, 1::2] = targets
    emissions = log_probs.float().gather(2, symbols[:, None].expand(-1, log_probs.shape[1], -1))
    constant = emissions.detach()
    alpha, beta = compute_alpha_beta(constant, symbols, lengths, 2 * target_lengths + 1).unbind(1)
    log_likelihoods = beta[:, 0, :2].logsumexp(1)
    log_likelihoods = log_likelihoods.masked_fill(log_likelihoods < LOG_ZERO / 2, 0)
    occupancies = (alpha + beta).sub_(constant).sub_(log_likelihoods[:, None, None]).exp_()
    # The second term is zero, and its gradient with respect to `emissions` is that of the loss.
    return -log_likelihoods.sum() - (occupancies * (emissions - constant)).sum()
