"""Masked prediction of a teacher's representations (data2vec), k-means targets, or both."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sonant.augment.pipeline import perturb_acoustics, perturb_timing
from sonant.augment.spectrogram import augment_normalized
from sonant.dataset.batch import AudioBatch
from sonant.models.encoder import Encoder
from sonant.objectives.kmeans import MfccKMeansQuantizer
from sonant.objectives.losses import compute_masked_sum
from sonant.objectives.masking import apply_channel_mask, sample_time_mask
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.objectives.pretrained_teacher import TeacherBatch
from sonant.objectives.teacher_student import EmaTeacher, MaskTokenStudent, VisibleFramesStudent
from sonant.training.collapse import compute_mean_std
from sonant.training.distributed import DistributedContext
from sonant.training.objective import Loss, Objective


class Data2VecObjective(Objective):
    auto_steps_scale = 500
    metric_names = ("target_std", "prediction_std", "regression_loss", "cluster_loss", "cluster_accuracy")

    def __init__(
        self,
        encoder: Encoder,
        settings: PretrainSettings,
        context: DistributedContext,
        target_width: int | None = None,
    ) -> None:
        """`encoder` is a backbone. With `target_width`, batches bring their targets, as `TeacherBatch`."""
        super().__init__()
        if target_width and settings.augment:  # cached targets can follow only a uniform change of speed
            augment = settings.augment.model_copy(update={"time_warp_s": 0})
            settings = settings.model_copy(update={"augment": augment})
        self.settings, self.context = settings, context
        self.encoder = encoder
        has_ema_teacher = settings.regression_weight and not target_width
        self.teacher = EmaTeacher(encoder.blocks, settings) if has_ema_teacher else None
        self.student = (
            VisibleFramesStudent(encoder.width, settings)
            if settings.skip_masked
            else MaskTokenStudent(encoder)
        )
        if settings.regression_weight:
            self.head = nn.Linear(self.student.width, target_width or encoder.get_input_width(0))
        self.classes = None
        if settings.clusters.weight:
            self.classes = MfccKMeansQuantizer(settings.clusters.classes, encoder.spec, encoder.stride)
            self.class_head = nn.Linear(self.student.width, settings.clusters.classes)

    def on_step_begin(self, step: int, steps: int) -> None:
        if self.classes:
            self.classes.reset_statistics()

    def forward(self, batch: AudioBatch | TeacherBatch) -> Loss:
        settings, encoder = self.settings, self.encoder
        audio = batch.audio if isinstance(batch, TeacherBatch) else batch
        features, lengths = audio.features, audio.lengths
        if settings.augment:
            features, lengths = perturb_timing(
                features, lengths, settings.augment, encoder.spec, audio.max_length
            )
            augmented = perturb_acoustics(features, lengths, settings.augment, encoder.spec, audio.recordings)
            transform = partial(augment_normalized, settings=settings.augment)
            x, valid = encoder.pre_encode(augmented, lengths, transform)
        else:
            x, valid = encoder.pre_encode(features, lengths)

        student_valid = valid.repeat(settings.masks, 1)
        masked = sample_time_mask(student_valid, settings)
        inputs = x.repeat(settings.masks, 1, 1)
        inputs = apply_channel_mask(inputs, settings.channel_mask_probability, settings.channel_mask_width)
        hidden = self.student(encoder, inputs, student_valid, masked)

        loss = Loss(masked.sum())
        if isinstance(batch, TeacherBatch):
            targets = batch.align_targets(encoder.stride * audio.lengths / lengths, valid)
            self._add_regression_loss(loss, hidden, targets, masked, valid)
        elif self.teacher:
            with torch.no_grad():
                clean = encoder.pre_encode(features, lengths)[0] if settings.augment else x
                targets = self.teacher(clean, valid)
            self._add_regression_loss(loss, hidden, targets, masked, valid)
        if self.classes:
            cluster_ids = self.classes(features, lengths, valid).repeat(settings.masks, 1)
            self._add_cluster_loss(loss, hidden, cluster_ids, masked, student_valid)
        return loss

    def on_optimizer_step(self, progress: float) -> None:
        if self.teacher:
            self.teacher.update_ema(self.encoder.blocks, progress)
        if self.classes:
            self.classes.update_centroids(self.context)

    def compute_representations(self, batch: AudioBatch) -> tuple[list[Tensor], Tensor]:
        """The unmasked outputs of the encoder and of any EMA teacher, and their non-padding mask."""
        x, valid = self.encoder.eval().pre_encode(batch.features, batch.lengths)
        outputs = [self.encoder.blocks(x, valid)[0]] + ([self.teacher(x, valid)] if self.teacher else [])
        self.encoder.train()
        return outputs, valid

    def _add_regression_loss(
        self, loss: Loss, hidden: Tensor, targets: Tensor, masked: Tensor, valid: Tensor
    ) -> None:
        """`targets` and `valid` have one entry per utterance; `hidden` and `masked` have one per mask."""
        masked, count = masked.unflatten(0, (-1, len(targets))), loss.normalizer
        predictions = self.head(hidden).float().view(-1, *targets.shape)
        beta = self.settings.smooth_l1_beta
        loss_fn = partial(F.smooth_l1_loss, beta=beta) if beta else F.mse_loss
        frame_losses = loss_fn(predictions, targets.expand_as(predictions), reduction="none").sum(3)
        frame_losses, weight = frame_losses / math.sqrt(targets.shape[2]), self.settings.regression_weight
        loss.add_term("regression_loss", compute_masked_sum(frame_losses, masked), count, weight)
        if unmasked_weight := self.settings.unmasked_weight:
            loss.total += weight * unmasked_weight * compute_masked_sum(frame_losses, valid & ~masked)
        loss.add_term("target_std", compute_mean_std(targets, masked.sum(0)) * count, count)
        loss.add_term("prediction_std", compute_mean_std(predictions, masked) * count, count)

    def _add_cluster_loss(
        self, loss: Loss, hidden: Tensor, cluster_ids: Tensor, masked: Tensor, valid: Tensor
    ) -> None:
        logits, settings, count = self.class_head(hidden).float(), self.settings.clusters, loss.normalizer
        frame_losses = F.cross_entropy(logits.flatten(0, 1), cluster_ids.flatten(), reduction="none").view_as(
            valid
        )
        loss.add_term("cluster_loss", compute_masked_sum(frame_losses, masked), count, settings.weight)
        loss.add_term("cluster_accuracy", ((logits.argmax(2) == cluster_ids) & masked).sum(), count)
        loss.total += (
            settings.weight * settings.unmasked_weight * compute_masked_sum(frame_losses, valid & ~masked)
        )
