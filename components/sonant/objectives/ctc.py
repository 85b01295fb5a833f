"""The CTC loss."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from sonant.dataset.batch import LabelBatch
from sonant.utils.console import log_message

CtcLossFunction = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]


def compute_ctc_loss(log_probs: Tensor, lengths: Tensor, labels: LabelBatch, blank_id: int) -> Tensor:
    """Summed over the batch. A label that is too long for its speed-perturbed audio contributes zero."""
    targets = labels.ids
    if labels.has_wildcards:
        log_probs = F.pad(log_probs, (0, 1))
        targets = targets % log_probs.shape[2]
    return _select_loss_function(log_probs.device)(log_probs, lengths, targets, labels.lengths, blank_id)


def _compute_native_loss(
    log_probs: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor, blank_id: int
) -> Tensor:
    return F.ctc_loss(
        log_probs.transpose(0, 1), targets, lengths, target_lengths, blank_id, "sum", zero_infinity=True
    )


def _require_native_result(function: CtcLossFunction, label_length: int, device: torch.device) -> None:
    """Compare `function` on `device` with torch's CPU implementation, on random input."""
    generator, frame_count = torch.Generator().manual_seed(0), 2 * label_length + 8
    inputs = (
        torch.randn(2, frame_count, 8, generator=generator).log_softmax(2),
        torch.tensor([frame_count, frame_count - 3]),
        torch.randint(1, 8, (2, label_length), generator=generator),
        torch.tensor([label_length, label_length - 1]),
    )
    log_probs, lengths, targets, target_lengths = (x.to(device) for x in inputs)
    actual = function(log_probs, lengths, targets, target_lengths, 0).cpu()
    torch.testing.assert_close(actual, _compute_native_loss(*inputs, 0), rtol=1e-3, atol=1e-2)


@cache
def _select_loss_function(device: torch.device) -> CtcLossFunction:
    """torch's CUDA kernel synchronises several times per call, to copy the lengths in both directions."""
    if device.type == "cpu":
        return _compute_native_loss
    try:
        from sonant.objectives.ctc_kernel import compute_fused_ctc_loss  # Triton is installed on Linux only

        if device.type == "cuda":  # tensors on the meta device have no values
            for label_length in 40, 100, 200, 400:  # one for each block size that the kernel is compiled for
                _require_native_result(compute_fused_ctc_loss, label_length, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's errors have no common base class
        log_message(f"the Triton CTC kernel is unavailable, so torch's is used: {error!r:.200}")
        return _compute_native_loss
    return compute_fused_ctc_loss
