"""Linear probe: trains a phoneme CTC layer on a frozen encoder to evaluate its representations."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.adam import adam

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.batch import LabelBatch
from sonant.dataset.collation import pad_features
from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.sampler import batch_by_max_frames
from sonant.models.encoder import Encoder
from sonant.objectives.ctc import compute_ctc_loss
from sonant.scoring.error_rates import to_percent
from sonant.text.vocabulary import Vocabulary
from sonant.training.optimizer import ADAM_BETAS
from sonant.utils.device import has_fast_bfloat16
from sonant.utils.padding import instance_norm

MAX_AUDIO_S = 600

# Seconds of audio times millions of parameters, so a larger encoder is probed on less audio.
COMPUTE_BUDGET = 6000

STEPS = 150

BATCH_SIZE = 4

LEARNING_RATE = 0.03

ENCODER_BATCH_S = 30

ADAM_OPTIONS: dict[str, Any] = {
    "beta1": ADAM_BETAS[0],
    "beta2": ADAM_BETAS[1],
    "eps": 1e-8,
    "weight_decay": 0,
}
ADAM_OPTIONS |= {"fused": True, "amsgrad": False, "maximize": False}


def filter_with_phonemes(utterances: LabeledDataset) -> LabeledDataset:
    """Keeps utterances with phoneme labels and enough frames for one output frame of any encoder."""
    table = utterances.table
    return utterances.select_subset(np.flatnonzero((table["phones"].map(len) > 0) & (table["frames"] >= 8)))


def run_linear_probe(
    encoder: Encoder, train: LabeledDataset, dev: LabeledDataset, phones: Vocabulary
) -> dict[str, float]:
    """Trains the probe on a sample of `train`; returns the PER and loss on a sample of `dev`."""
    duration_s = min(MAX_AUDIO_S, COMPUTE_BUDGET * 1e6 / sum(p.numel() for p in encoder.parameters()))
    hidden, labels = _extract_representations(encoder.eval(), train, duration_s)
    head, blank_id = nn.Linear(hidden[0].shape[1], len(phones)), phones.blank_id
    nn.init.zeros_(head.weight)
    head.bias.data = 4 * F.one_hot(torch.tensor(blank_id), len(phones)).float()
    # The functional form: constructing an optimizer imports torch's compiler, which takes longer than this.
    parameters: list[Tensor] = list(head.parameters())
    means, squares = ([torch.zeros_like(parameter) for parameter in parameters] for _ in range(2))
    step_counts = [torch.zeros(()) for _ in parameters]
    for step, indices in enumerate(np.random.default_rng(0).integers(len(hidden), size=(STEPS, BATCH_SIZE))):
        loss = _compute_loss(head, [hidden[i] for i in indices], [labels[i] for i in indices], blank_id)
        gradients, lr = list(torch.autograd.grad(loss, parameters)), LEARNING_RATE * (1 - step / STEPS)
        with torch.no_grad():
            adam(parameters, gradients, means, squares, [], step_counts, lr=lr, **ADAM_OPTIONS)

    hidden, labels = _extract_representations(encoder, dev, duration_s / 2)
    with torch.no_grad():
        paths = (head(frames).argmax(1).unique_consecutive() for frames in hidden)
        errors = sum(
            Levenshtein.distance(path[path != blank_id].tolist(), label.tolist())
            for path, label in zip(paths, labels, strict=True)
        )
        return {
            "per": to_percent(errors, sum(map(len, labels))),
            "loss": float(_compute_loss(head, hidden, labels, blank_id)),
        }


@torch.no_grad()
def _extract_representations(
    encoder: Encoder, utterances: LabeledDataset, duration_s: float
) -> tuple[list[Tensor], list[np.ndarray]]:
    """Concatenates the middle and top layer outputs, since either may be the more phonetic."""
    sample = utterances.sample_duration(duration_s)
    blocks, device, outputs = encoder.blocks, next(encoder.parameters()).device, []
    half = len(blocks.layers) // 2
    frames = sample.table["frames"].to_numpy()
    order = np.argsort(frames, stable=True)
    for batch in batch_by_max_frames(order, frames, ENCODER_BATCH_S * FRAMES_PER_S):
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
            x, valid = encoder.pre_encode(*pad_features(sample.select_subset(batch).get_features(), device))
            middle, _ = blocks.forward_layers(blocks.add_positions(x, valid), valid, slice(half))
            top, _ = blocks.forward_layers(middle, valid, slice(half, None))
        combined = instance_norm(torch.cat([middle, top], 2).float(), valid)
        outputs += combined[valid].cpu().split(valid.sum(1).tolist())
    return outputs, list(sample.table["phones"].iloc[order])


def _compute_loss(head: nn.Linear, hidden: list[Tensor], labels: list[np.ndarray], blank_id: int) -> Tensor:
    log_probs = head(pad_sequence(hidden, batch_first=True)).log_softmax(2)
    loss = compute_ctc_loss(
        log_probs, torch.tensor(list(map(len, hidden))), LabelBatch.collate(labels), blank_id
    )
    return loss / sum(map(len, labels))
