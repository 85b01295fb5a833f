"""Loads the fine-tuning datasets, and validates them against the enabled tasks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.random_crop import RandomCropDataset
from sonant.errors import SonantError
from sonant.models.asr_model import AsrModel
from sonant.models.encoder import Encoder
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.phases import TASK_DATA_KINDS, TEXT_LAYER_TASKS
from sonant.training.distributed import DistributedContext

CROP_S = 10

# About 45 s of speech. Attention memory is quadratic in the sequence length.
MAX_PHONEMES = 500


class FinetuneDatasets(NamedTuple):
    """`text` and `audio` are None unless an enabled task uses them."""

    paired: LabeledDataset
    text: pd.DataFrame | None = None
    audio: RandomCropDataset | None = None


def load_datasets(
    model: AsrModel,
    paired: LabeledDataset,
    labels: Path,
    settings: FinetuneSettings,
    context: DistributedContext,
) -> FinetuneDatasets:
    encoder, kinds = model.network.encoder, {TASK_DATA_KINDS[name] for name in settings.tasks}
    phone_tasks = settings.tasks & (TEXT_LAYER_TASKS | {"masked_speech"})
    if not settings.heads.bypass:
        phone_tasks.add("speech_to_phonemes")
    if phone_tasks and not paired.table["phones"].map(len).any():
        raise SonantError(
            f"{min(phone_tasks)} needs phonemes, but no training transcript has any; see the label log"
        )
    has_text_branch = any(TASK_DATA_KINDS[name] == "paired" for name in settings.tasks & TEXT_LAYER_TASKS)
    if context.is_sharded and has_text_branch and not paired.table["phones"].map(len).all():
        raise SonantError(  # a rank whose micro-batch has none would skip that branch's collectives
            "with compute.fsdp, tasks on a transcript's phonemes need phonemes for every training utterance; "
            "see the label log"
        )
    text = _load_unpaired_text(labels, context) if "text" in kinds else None
    if model.targets:
        _check_translation(model, pd.concat([paired.table, text]))
    audio = RandomCropDataset(paired.store, encoder.get_output_lengths, CROP_S) if "audio" in kinds else None
    return FinetuneDatasets(filter_ctc_feasible(paired, encoder, context), text, audio)


def read_target_languages(labels: Path) -> tuple[str, ...]:
    """The languages of train and dev, since the model must not depend on test data."""
    table = pd.read_parquet(
        labels / "labels.parquet", columns=["target_lang"], filters=[("split", "!=", "test")]
    )
    return tuple(sorted(table["target_lang"].unique()))


def _check_translation(model: AsrModel, table: pd.DataFrame) -> None:
    if not model.network.decoder:
        raise SonantError(
            "the corpus has translations, which need a decoder. Set finetune.heads.decoder.layers."
        )
    if not model.network.decoder.languages and (table.groupby("lang")["target_lang"].nunique() > 1).any():
        raise SonantError(
            "the corpus has several target languages for one source language, so the decoder needs "
            "language tags. Set finetune.heads.decoder.tags to prefix or start."
        )


def _load_unpaired_text(labels: Path, context: DistributedContext) -> pd.DataFrame:
    columns = ["source", "lang", "tokens", "phones", "target_tokens", "target_lang"]
    table = pd.read_parquet(labels / "labels.parquet", columns=columns, filters=[("paired", "==", False)])
    usable = table["phones"].map(len).between(1, MAX_PHONEMES)
    if not usable.any():
        raise SonantError(
            f"text_from_phonemes needs a plain text source, with lines of 1 to {MAX_PHONEMES} phonemes"
        )
    if not usable.all():
        context.log_message(f"skipped {(~usable).sum()} text lines with 0 or over {MAX_PHONEMES} phonemes")
    return table[usable]


def count_min_ctc_frames(label: np.ndarray) -> int:
    """CTC needs one frame per token, plus a blank between repeated tokens."""
    return len(label) + int((label[1:] == label[:-1]).sum())


def filter_ctc_feasible(
    dataset: LabeledDataset, encoder: Encoder, context: DistributedContext
) -> LabeledDataset:
    table = dataset.table
    frames = encoder.get_output_lengths(torch.tensor(table["frames"].to_numpy())).numpy()
    feasible = frames >= np.array([max(1, count_min_ctc_frames(label)) for label in table["tokens"]])
    frame_shift = f"{1000 * encoder.stride // FRAMES_PER_S} ms"
    if not feasible.any():
        raise SonantError(
            f"no training utterance has enough {frame_shift} frames for CTC. Use larger label.tokens."
        )
    if not feasible.all():
        context.log_message(
            f"skipped {(~feasible).sum()} of {len(table)} training utterances with too few "
            f"{frame_shift} frames for CTC: {', '.join(table['id'][~feasible][:5])}"
        )
    return dataset.select_subset(np.flatnonzero(feasible))
