"""The batches of fine-tuning, and the sampler that follows the task schedule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sonant.augment.recordings import collate_with_recordings
from sonant.dataset.batch import AudioBatch, Batch, LabelBatch, TeacherForcingBatch
from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.sampler import BatchDataset, StepIndices, StepSampler
from sonant.models.asr_model import AsrModel
from sonant.models.transformer_decoder import TransformerDecoder
from sonant.objectives.finetune_datasets import FinetuneDatasets
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.phases import TASK_DATA_KINDS, TEXT_LAYER_TASKS, get_active_tasks
from sonant.objectives.phoneme_upsampling import MEAN_PHONEME_FRAMES, upsample_phonemes


@dataclass(frozen=True)
class TargetBatch(Batch):
    """The text that a branch must predict."""

    tokens: LabelBatch
    decoder: TeacherForcingBatch | None
    token_count: int
    """In the decoder's vocabulary, which differs from the CTC head's for translations."""


@dataclass(frozen=True)
class TextBatch(Batch):
    phoneme_ids: Tensor
    """[batch, frames], upsampled to the encoder's frame rate."""
    valid: Tensor
    targets: TargetBatch


@dataclass(frozen=True)
class PairedBatch(Batch):
    audio: AudioBatch
    targets: TargetBatch
    transcribed: Tensor
    """False for utterances that have only a translation."""
    phones: LabelBatch
    text: TextBatch | None
    """The utterances that have phonemes, if a task needs the phoneme branch."""
    text_positions: Tensor
    """The position in this batch of each utterance of `text`."""


def collate_decoder_labels(
    decoder: TransformerDecoder, labels: Sequence[np.ndarray], languages: Sequence[str]
) -> TeacherForcingBatch:
    prompts = [decoder.get_prompt(language) for language in languages]
    return TeacherForcingBatch.collate(labels, prompts, decoder.eos_id)


class TextDataset(BatchDataset):
    is_audio = False

    def __init__(self, table: pd.DataFrame, model: AsrModel, settings: FinetuneSettings) -> None:
        self.model, self.settings = model, settings.text
        self.tokens, self.phones, self.target_tokens, self.target_languages, self.corpus_names = (
            table[name].to_numpy() for name in ("tokens", "phones", "target_tokens", "target_lang", "source")
        )
        self.frame_counts = table["phones"].map(len).to_numpy() * MEAN_PHONEME_FRAMES

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray) -> TextBatch:
        stride, rng = self.model.network.encoder.output_frame_shift, np.random.default_rng(seeds)
        assert self.model.phones
        ids, valid = upsample_phonemes(
            list(self.phones[indices]), self.model.phones, stride, self.settings, rng
        )
        return TextBatch(ids, valid, self.load_targets(indices))

    def load_targets(self, indices: np.ndarray) -> TargetBatch:
        decoder, labels = self.model.network.decoder, list(self.target_tokens[indices])
        return TargetBatch(
            LabelBatch.collate(list(self.tokens[indices])),
            collate_decoder_labels(decoder, labels, list(self.target_languages[indices]))
            if decoder
            else None,
            sum(map(len, labels)),
        )


class PairedDataset(BatchDataset):
    def __init__(self, utterances: LabeledDataset, model: AsrModel, settings: FinetuneSettings) -> None:
        self.store, self.text = utterances.store, TextDataset(utterances.table, model, settings)
        self.store_indices, self.frame_counts, self.corpus_names = (
            utterances.table[name].to_numpy() for name in ("row", "frames", "source")
        )
        self.transcribed, self.augment = utterances.table["transcribed"].to_numpy(bool), settings.augment
        self.needs_text = any(TASK_DATA_KINDS[name] == "paired" for name in settings.tasks & TEXT_LAYER_TASKS)

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray) -> PairedBatch:
        positions = np.flatnonzero(self.needs_text * self.text.frame_counts[indices])
        return PairedBatch(
            collate_with_recordings(
                [self.store[i] for i in self.store_indices[indices]], seeds, self.augment
            ),
            self.text.load_targets(indices),
            torch.from_numpy(self.transcribed[indices]),
            LabelBatch.collate(list(self.text.phones[indices])),
            self.text.load_batch(indices[positions], seeds[positions]) if len(positions) else None,
            torch.from_numpy(positions),
        )


class MultiTaskSampler(StepSampler):
    """Each step has one batch of each kind of data that its active tasks use."""

    def __init__(self, model: AsrModel, datasets: FinetuneDatasets, settings: FinetuneSettings) -> None:
        paired = PairedDataset(datasets.paired, model, settings)
        super().__init__(paired, settings.batch_s, settings.sampling_alpha, "paired")
        self.phases = settings.effective_phases
        if datasets.text is not None:
            text = TextDataset(datasets.text, model, settings)
            self.add_dataset("text", text, settings.text.batch_s or settings.batch_s)
        if datasets.audio:
            self.add_dataset("audio", datasets.audio, settings.batch_s)

    def iter_steps(self, steps: int, seed: int) -> Iterator[StepIndices]:
        streams = {name: self.iter_batches(name, seed) for name in self.datasets}
        for step in range(1, steps + 1):
            kinds = {TASK_DATA_KINDS[task] for task in get_active_tasks(self.phases, step, steps)}
            yield {name: next(stream) for name, stream in streams.items() if name in kinds}
