"""Regression targets from a frozen pretrained encoder, computed once per utterance and read from disk."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sonant.dataset.batch import AudioBatch, Batch
from sonant.dataset.random_crop import RandomCropDataset
from sonant.dataset.sampler import BatchDataset
from sonant.errors import SonantError
from sonant.features.settings import FeatureSpec
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.pretrained.loading import load_pretrained, match_feature_spec
from sonant.models.settings import CtcHeadSettings, EncoderSettings
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.training.distributed import DistributedContext
from sonant.training.freezing import FrozenLayerCache, hash_features, prune_caches
from sonant.utils.padding import instance_norm, make_non_pad_mask


@dataclass(frozen=True)
class TeacherBatch(Batch):
    audio: AudioBatch
    targets: AudioBatch
    """The teacher frames that overlap each crop."""
    offsets: Tensor
    """The start of each crop within its first teacher frame, in 10 ms frames."""
    stride: int
    """The teacher's subsampling factor."""

    def align_targets(self, frame_shifts: Tensor, valid: Tensor) -> Tensor:
        """Return an instance-normalised target per student frame: the teacher's mean over the same time.

        `frame_shifts` is the duration of each utterance's student frames, in 10 ms frames of `audio`.
        """
        targets, lengths = self.targets.features, self.targets.lengths
        widths, device = frame_shifts[:, None] / self.stride, valid.device
        starts = self.offsets[:, None] / self.stride + widths * torch.arange(valid.shape[1], device=device)
        # Encoders round their lengths differently, so the student can have frames after the teacher's last.
        starts = starts.minimum(lengths[:, None] - 0.5)[..., None]
        indices = torch.arange(targets.shape[1], device=device)
        overlaps = (starts + widths[..., None]).minimum(indices + 1) - starts.maximum(indices)
        weights = overlaps.clamp(min=0) * make_non_pad_mask(lengths, len(indices))[:, None]
        with torch.autocast(device.type, enabled=False):
            return instance_norm((weights / weights.sum(2, keepdim=True)) @ targets, valid)


class PretrainedTeacher:
    """The lower `teacher_depth` of the encoder `settings.teacher`, with a cache under `root`."""

    def __init__(
        self,
        settings: PretrainSettings,
        spec: FeatureSpec,
        root: Path,
        device: torch.device,
        language: str | None = None,
    ) -> None:
        """`spec` describes the stored features. `language` selects the adapter of an MMS checkpoint."""
        assert settings.teacher
        encoder_settings = EncoderSettings(
            head="pretrained" if CheckpointFiles(settings.teacher).is_sonant else "ctc",
            ctc_head=CtcHeadSettings(kept_layers=settings.teacher_depth),
            language=language,
            dropout=0,
        )
        encoder, _ = load_pretrained(settings.teacher, encoder_settings)
        backbone = match_feature_spec(encoder, spec, settings.teacher).get_backbone()
        layer_count = len(backbone.blocks.layers)
        if not encoder.head_layer_count:  # otherwise the layers above `kept_layers` are already dropped
            layer_count = max(1, math.floor(layer_count * settings.teacher_depth + 0.5))
        is_top = layer_count == len(backbone.blocks.layers)
        self.width = backbone.width if is_top else backbone.get_input_width(layer_count)
        self.stride, self.get_output_lengths = backbone.stride, backbone.get_output_lengths
        averaged_count = min(layer_count, settings.target_layers)
        self.cache = FrozenLayerCache(backbone, layer_count, root, averaged_count, device)

    def fill_cache(self, utterances: list[np.ndarray], context: DistributedContext) -> None:
        """Compute the missing targets, and delete those of other teachers. Every rank must call it."""
        entries = self.cache.entries
        if context.is_main_process:
            entries.directory.mkdir(parents=True, exist_ok=True)
            prune_caches(entries.directory.parent, self.cache)
        context.barrier()
        missing = self.cache.select_missing(utterances[context.rank :: context.world_size])
        frame_count = sum(map(len, missing)) * context.world_size // self.stride
        required_bytes = frame_count * self.width * torch.float32.itemsize
        free_bytes = shutil.disk_usage(entries.directory).free - entries.reserved_bytes
        if missing and required_bytes > free_bytes:
            raise SonantError(
                f"the targets of pretrain.teacher need {required_bytes / 1e9:.1f} GB in {entries.directory}, "
                f"but {max(0, free_bytes) / 1e9:.1f} GB is available. Use less audio or a narrower teacher."
            )
        if missing:
            context.log_message(f"computing the teacher's targets: {math.ceil(required_bytes / 1e6):,} MB")
        context.barrier()
        self.cache.fill(missing)
        if not entries.is_writable:
            raise SonantError(f"cannot store the targets of pretrain.teacher in {entries.directory}")
        context.barrier()


class TeacherTargetDataset(BatchDataset):
    """Random crops with their cached targets. It has no teacher weights, for use in loader processes."""

    def __init__(self, audio: RandomCropDataset, teacher: PretrainedTeacher) -> None:
        self.audio, self.frame_counts, self.corpus_names = audio, audio.frame_counts, audio.corpus_names
        self.entries, self.stride, self.width = teacher.cache.entries, teacher.stride, teacher.width
        self.keys = np.array(list(map(hash_features, audio.get_features())))

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray) -> TeacherBatch:
        crops = list(map(self.audio.get_crop_range, indices, seeds))
        targets = AudioBatch.collate(list(map(self._load_targets, indices, crops)))
        offsets = torch.tensor([crop.start % self.stride for crop in crops])
        return TeacherBatch(self.audio.load_batch(indices, seeds), targets, offsets, self.stride)

    def _load_targets(self, index: int, crop: slice) -> np.ndarray:
        if (targets := self.entries.load(self.keys[index])) is None:
            self.entries.delete(self.keys[index])
            raise SonantError(
                f"a target in {self.entries.directory} is damaged or was deleted; run pretrain again to "
                "recompute it and resume"
            )
        return targets[crop.start // self.stride : math.ceil(crop.stop / self.stride)]
