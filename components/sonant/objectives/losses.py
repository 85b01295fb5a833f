"""Fine-tuning losses, each summed over the batch."""

import torch.nn.functional as F
from torch import Tensor

from sonant.dataset.batch import IGNORE_INDEX, TeacherForcingBatch
from sonant.utils.padding import make_non_pad_mask

LABEL_SMOOTHING = 0.1


def compute_cross_entropy(
    logits: Tensor, batch: TeacherForcingBatch, smoothing: float = LABEL_SMOOTHING
) -> Tensor:
    return F.cross_entropy(
        logits.flatten(0, 1), batch.targets.flatten(), reduction="sum", label_smoothing=smoothing
    )


def compute_distillation_loss(
    log_probs: Tensor, teacher_log_probs: Tensor, batch: TeacherForcingBatch
) -> Tensor:
    token_losses = -(teacher_log_probs.detach().exp() * log_probs).sum(2)
    return compute_masked_sum(token_losses, batch.targets != IGNORE_INDEX)


def compute_masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """`values[mask].sum()`, without the host synchronisation of boolean indexing."""
    return values.where(mask, 0).sum()


def compute_kl_divergence(log_probs: Tensor, targets: Tensor) -> Tensor:
    """Per-frame KL(targets || log_probs). `targets` are log probabilities, and are detached."""
    return F.kl_div(log_probs, targets.detach(), reduction="none", log_target=True).sum(-1)


def compute_consistency_loss(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """CR-CTC loss: the symmetric KL divergence between the two halves of the batch."""
    frame_losses = compute_kl_divergence(log_probs, log_probs.roll(len(log_probs) // 2, 0))
    return compute_masked_sum(frame_losses, make_non_pad_mask(lengths, log_probs.shape[1])) / 2


def compute_cross_attention_loss(
    anchor: Tensor, anchor_valid: Tensor, other: Tensor, other_valid: Tensor
) -> Tensor:
    """L2 distance between the cross-attention and self-attention reconstructions of `anchor`."""
    anchor, other = F.normalize(anchor.float(), dim=2), F.normalize(other.float(), dim=2)

    def reconstruct(states: Tensor, valid: Tensor) -> Tensor:
        return (anchor @ states.mT).masked_fill(~valid[:, None], -1e4).softmax(2) @ states

    difference = reconstruct(other, other_valid) - reconstruct(anchor, anchor_valid).detach()
    return compute_masked_sum(difference.float().norm(dim=2), anchor_valid)
