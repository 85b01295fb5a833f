"""Fine-tuning tasks on unlabelled audio."""

import torch
import torch.nn.functional as F
from torch import nn

from sonant.dataset.batch import IGNORE_INDEX, AudioBatch, TeacherForcingBatch
from sonant.models.asr_model import CtcNetwork, compute_log_probs
from sonant.models.transformer_decoder import TransformerDecoder
from sonant.objectives.kmeans import MfccKMeansQuantizer
from sonant.objectives.losses import compute_cross_entropy, compute_kl_divergence, compute_masked_sum
from sonant.objectives.masking import sample_span_mask
from sonant.training.objective import Loss
from sonant.utils.padding import compute_masked_mean, make_non_pad_mask

MASK_PROBABILITY = 0.5

MASK_FRAMES = 16

NUM_CODES = 64

CODE_STRIDE = 8
"""In 10 ms frames, as is `MASK_FRAMES`."""


def compute_masked_speech_loss(network: CtcNetwork, audio: AudioBatch, weight: float) -> Loss:
    """KL divergence, on masked frames, from the network's phoneme posteriors for the unmasked input."""
    assert network.phone_head
    x, valid = network.encoder.pre_encode(audio.features, audio.lengths)
    masked = sample_span_mask(valid, MASK_PROBABILITY, max(1, MASK_FRAMES // network.encoder.stride))
    try:
        with torch.no_grad():
            targets = compute_log_probs(network.phone_head(network.eval().encode_speech(x, valid)))
    finally:  # a step that runs out of memory is retried
        network.train()
    # The mean, not zero: a pretrained layer's output has large constant offsets in some channels.
    positions = network.encoder.get_position_embeddings(valid)
    fill = (compute_masked_mean(x - positions, valid) + positions).to(x.dtype)
    hidden = network.encode_speech(torch.where(masked[..., None], fill, x), valid)
    # Detach the head, which could otherwise minimise this loss by collapsing to one phoneme.
    logits = hidden @ network.phone_head.weight.detach().T + network.phone_head.bias.detach()
    loss = Loss(masked.sum())
    divergence = compute_masked_sum(compute_kl_divergence(compute_log_probs(logits), targets), masked)
    loss.add_term("masked_speech_loss", divergence, loss.normalizer, weight)
    return loss


class SpeechToCodesTask(nn.Module):
    """Trains the decoder to predict pseudo-codes: deduplicated k-means cluster ids of the MFCCs."""

    def __init__(self, decoder: TransformerDecoder, quantizer: MfccKMeansQuantizer) -> None:
        super().__init__()
        self.classes = quantizer
        self.embedding = nn.Embedding(NUM_CODES + 1, decoder.settings.width)  # last id: BOS and EOS
        self.head = nn.Linear(decoder.settings.width, NUM_CODES + 1)

    def forward(self, network: CtcNetwork, audio: AudioBatch, weight: float) -> Loss:
        assert network.decoder
        batch = self._make_code_batch(audio)
        x, valid = network.encoder.pre_encode(audio.features, audio.lengths)
        hidden = network.decoder.forward_layers(
            self.embedding(batch.inputs), network.forward_from_embeddings(x, valid).hidden, valid
        )
        loss = Loss(batch.target_count)
        logits = self.head(hidden).float()
        loss.add_term("code_loss", compute_cross_entropy(logits, batch), batch.target_count, weight)
        return loss

    def _make_code_batch(self, audio: AudioBatch) -> TeacherForcingBatch:
        valid = make_non_pad_mask(audio.lengths // CODE_STRIDE, audio.features.shape[1] // CODE_STRIDE)
        ids = self.classes(audio.features, audio.lengths, valid)
        is_new = valid & (ids != F.pad(ids[:, :-1], (1, 0), value=-1))
        counts = is_new.sum(1)
        # On a GPU, reading the longest count would synchronise.
        length = int(counts.max()) if counts.is_cpu else ids.shape[1]
        order = is_new.argsort(dim=1, descending=True, stable=True)[:, :length]
        codes = ids.masked_fill(~is_new, NUM_CODES).gather(1, order)
        targets = F.pad(codes, (0, 1), value=NUM_CODES).where(
            make_non_pad_mask(counts + 1, length + 1), IGNORE_INDEX
        )
        return TeacherForcingBatch(F.pad(codes, (1, 0), value=NUM_CODES), targets, (counts + 1).sum())
