"""Fine-tuning tasks on transcribed speech and on unpaired text."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from sonant.augment.pipeline import perturb_features
from sonant.augment.spectrogram import augment_normalized
from sonant.dataset.batch import AudioBatch, LabelBatch
from sonant.models.asr_model import AsrModel, Emissions
from sonant.objectives.ctc import compute_ctc_loss
from sonant.objectives.finetune_batches import PairedBatch, TargetBatch, TextBatch
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.losses import (
    compute_consistency_loss,
    compute_cross_attention_loss,
    compute_cross_entropy,
    compute_distillation_loss,
)
from sonant.objectives.phases import TASK_DATA_KINDS, TEXT_LAYER_TASKS, TaskWeights
from sonant.training.objective import Loss
from sonant.utils.padding import make_non_pad_mask


class BranchOutput(NamedTuple):
    """Encoder and decoder outputs of the speech branch or the phoneme branch."""

    hidden: Tensor
    valid: Tensor
    decoder_log_probs: Tensor | None

    def select_indices(self, indices: Tensor) -> "BranchOutput":
        return BranchOutput._make(None if part is None else part.index_select(0, indices) for part in self)


def compute_paired_loss(
    model: AsrModel, batch: PairedBatch, weights: TaskWeights, settings: FinetuneSettings
) -> Loss:
    targets, batch_size = batch.targets, len(batch.transcribed)
    loss = Loss(targets.token_count)
    emissions = _forward_speech(model, batch.audio, settings)
    _add_ctc_losses(loss, model, emissions, batch, weights, settings)
    valid = make_non_pad_mask(emissions.lengths, emissions.hidden.shape[1])
    speech = _forward_decoder(model, emissions.hidden[:batch_size], valid[:batch_size], targets)
    if targets.decoder and speech.decoder_log_probs is not None and (weight := weights.get("speech_to_text")):
        # Interpolate between cross-entropy and distillation by the distillation weight.
        weight *= settings.decoder_weight * max(0, 1 - weights.get("distillation", 0))
        summed = compute_cross_entropy(speech.decoder_log_probs, targets.decoder)
        loss.add_term("decoder_loss", summed, targets.decoder.target_count, weight)

    if batch.text and any(TASK_DATA_KINDS[name] == "paired" for name in weights.keys() & TEXT_LAYER_TASKS):
        speech = speech.select_indices(batch.text_positions)
        _add_text_branch_losses(loss, model, speech, batch.text, weights, settings)
    return loss


def compute_text_loss(
    model: AsrModel, batch: TextBatch, weights: TaskWeights, settings: FinetuneSettings
) -> Loss:
    loss = Loss(batch.targets.token_count)
    summed = _compute_phoneme_to_text_loss(model, _forward_phonemes(model, batch), batch.targets, settings)
    loss.add_term("text_loss", summed, loss.normalizer, weights.get("text_from_phonemes", 0))
    return loss


def _forward_speech(model: AsrModel, audio: AudioBatch, settings: FinetuneSettings) -> Emissions:
    """With CR-CTC, the batch is duplicated into two views with different SpecAugment masks."""
    network, views = model.network, 2 if settings.consistency_weight else 1
    features, lengths = perturb_features(audio, settings.augment, network.encoder.spec)
    transform = partial(augment_normalized, settings=settings.augment)
    return network(features.repeat(views, 1, 1), lengths.repeat(views), transform)


def _add_ctc_losses(
    loss: Loss,
    model: AsrModel,
    emissions: Emissions,
    batch: PairedBatch,
    weights: TaskWeights,
    settings: FinetuneSettings,
) -> None:
    views = len(emissions.lengths) // len(batch.transcribed)

    def add_ctc_term(
        name: str, weight: float, log_probs: Tensor, labels: LabelBatch, is_labeled: Tensor, blank_id: int
    ) -> None:
        """Unlabelled utterances (no transcript, or no G2P) get length 0, so they do not train all-blank."""
        frames = emissions.lengths * is_labeled.repeat(views)
        summed = compute_ctc_loss(log_probs, frames, labels.repeat(views), blank_id) / views
        loss.add_term(name, summed, labels.token_count, weight)

    if weight := weights.get("speech_to_text"):
        tokens, blank_id = batch.targets.tokens, model.tokens.blank_id
        add_ctc_term("token_loss", weight, emissions.tokens, tokens, batch.transcribed, blank_id)
    if weight := weights.get("speech_to_phonemes"):
        assert model.phones
        phones, blank_id = batch.phones, model.phones.blank_id
        add_ctc_term("phone_loss", weight, emissions.phones, phones, phones.lengths > 0, blank_id)
    if views == 2:
        summed = compute_consistency_loss(emissions.tokens, emissions.lengths)
        loss.add_term("consistency_loss", summed, loss.normalizer, settings.consistency_weight)


def _add_text_branch_losses(
    loss: Loss,
    model: AsrModel,
    speech: BranchOutput,
    batch: TextBatch,
    weights: TaskWeights,
    settings: FinetuneSettings,
) -> None:
    text, targets = _forward_phonemes(model, batch), batch.targets
    if weight := weights.get("transcript_from_phonemes"):
        summed = _compute_phoneme_to_text_loss(model, text, targets, settings)
        loss.add_term("transcript_loss", summed, targets.token_count, weight)
    if weight := weights.get("cross_attention"):
        anchor, other = (speech, text) if settings.text.anchor == "speech" else (text, speech)
        distance = compute_cross_attention_loss(anchor.hidden, anchor.valid, other.hidden, other.valid)
        loss.add_term("cross_attention_loss", distance, anchor.valid.sum(), weight)
    student, teacher = speech.decoder_log_probs, text.decoder_log_probs
    if (
        (weight := weights.get("distillation"))
        and targets.decoder
        and student is not None
        and teacher is not None
    ):
        summed = compute_distillation_loss(student[:, : teacher.shape[1]], teacher, targets.decoder)
        loss.add_term("distillation_loss", summed, targets.decoder.target_count, weight)


def _forward_phonemes(model: AsrModel, batch: TextBatch) -> BranchOutput:
    hidden = model.network.encode_phonemes(batch.phoneme_ids, batch.valid)
    return _forward_decoder(model, hidden, batch.valid, batch.targets)


def _forward_decoder(model: AsrModel, hidden: Tensor, valid: Tensor, targets: TargetBatch) -> BranchOutput:
    decoder = model.network.decoder
    log_probs = decoder(targets.decoder.inputs, hidden, valid) if decoder and targets.decoder else None
    return BranchOutput(hidden, valid, log_probs)


def _compute_phoneme_to_text_loss(
    model: AsrModel, text: BranchOutput, targets: TargetBatch, settings: FinetuneSettings
) -> Tensor:
    """CTC loss plus weighted decoder cross-entropy on the phoneme branch."""
    log_probs = model.network.compute_token_log_probs(text.hidden)
    loss = compute_ctc_loss(log_probs, text.valid.sum(1), targets.tokens, model.tokens.blank_id)
    if text.decoder_log_probs is None or not targets.decoder:
        return loss
    return loss + settings.decoder_weight * compute_cross_entropy(text.decoder_log_probs, targets.decoder)
