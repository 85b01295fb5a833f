"""The fine-tuning objective of Whisper's encoder-decoder: teacher-forced cross-entropy on written text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sonant.augment.pipeline import perturb_features
from sonant.augment.recordings import collate_with_recordings
from sonant.augment.settings import AugmentSettings
from sonant.augment.spectrogram import augment_normalized
from sonant.dataset.batch import AudioBatch, Batch, TeacherForcingBatch
from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.sampler import BatchDataset
from sonant.models.encoder import Encoder
from sonant.models.whisper.config import WINDOW_FRAMES
from sonant.models.whisper.network import WhisperModel
from sonant.objectives.losses import compute_cross_entropy
from sonant.training.objective import Loss, Objective


@dataclass(frozen=True)
class Seq2SeqBatch(Batch):
    audio: AudioBatch
    text: TeacherForcingBatch


class Seq2SeqDataset(BatchDataset):
    def __init__(
        self,
        utterances: LabeledDataset,
        prefixes: Sequence[list[int]],
        labels: Sequence[list[int]],
        end_id: int,
        augment: AugmentSettings | None = None,
    ) -> None:
        self.augment = augment
        self.store, self.prefixes, self.labels, self.end_id = utterances.store, prefixes, labels, end_id
        self.store_indices, self.frame_counts, self.corpus_names = (
            utterances.table[name].to_numpy() for name in ("row", "frames", "source")
        )

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray) -> Seq2SeqBatch:
        labels = [np.array(self.labels[index], int) for index in indices]
        return Seq2SeqBatch(
            collate_with_recordings(
                [self.store[i] for i in self.store_indices[indices]], seeds, self.augment
            ),
            TeacherForcingBatch.collate(labels, [self.prefixes[index] for index in indices], self.end_id),
        )


class Seq2SeqObjective(Objective):
    """The language tag is given, and the softmax covers only the text and end tokens.

    So no gradient reaches the logits of language detection, no-speech detection or timestamps.
    """

    metric_names = ("token_loss",)
    auto_steps_scale = 500

    def __init__(self, model: WhisperModel, augment: AugmentSettings) -> None:
        super().__init__()
        self.network, self.end_id, self.augment = model.network, model.tokens.end_id, augment

    @property
    def encoder(self) -> Encoder:  # type: ignore[override]
        return self.network.encoder

    def forward(self, batch: Seq2SeqBatch) -> Loss:
        audio, decoder, augment = batch.audio, self.network.decoder, self.augment
        if audio.max_length > WINDOW_FRAMES * (1 - augment.speed):  # slower speech would overflow the window
            augment = augment.model_copy(update={"speed": 0})
        features, lengths = perturb_features(audio, augment, self.encoder.spec)
        cache = self.network.encode(features, lengths, partial(augment_normalized, settings=augment))
        logits = decoder.compute_logits(decoder(batch.text.inputs, cache).hidden)[..., : self.end_id + 1]
        loss, count = Loss(batch.text.target_count), batch.text.target_count
        loss.add_term("token_loss", compute_cross_entropy(logits, batch.text, smoothing=0), count, weight=1)
        return loss
