"""Fine-tunes Whisper as an encoder-decoder, so that it keeps its case, punctuation and languages."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from sonant.augment.settings import AugmentSettings
from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.sampler import StepSampler
from sonant.decoding.written_form import WrittenFormRestorer, is_written_form
from sonant.errors import SonantError
from sonant.evaluation.generation_validation import GenerationValidator
from sonant.models.settings import HeadSettings
from sonant.models.whisper.config import WINDOW_FRAMES
from sonant.models.whisper.network import WhisperModel
from sonant.objectives.finetune_datasets import FinetuneDatasets
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.seq2seq import Seq2SeqDataset, Seq2SeqObjective
from sonant.text.languages import is_translation
from sonant.training.distributed import DistributedContext
from sonant.training.lora import train_low_rank
from sonant.training.summary import TrainingSummary
from sonant.training.trainer import MetricHistory
from sonant.utils.atomic_write import write_text_atomic
from sonant.utils.console import create_progress_bar
from sonant.workflows.adaptation import apply_defaults, fill_frozen_cache, fit_and_average, prepare_finetuning

# The defaults of training from scratch would destroy the pretrained weights, so these apply to any recipe.
DEFAULT_SETTINGS = {
    "family_defaults": True,
    "frozen_layers": "auto",
    "lora_rank": 32,
    "lora_merge_scale": 0.5,
}

FULL_RANK_LEARNING_RATE = 2e-5

_USE_CTC = "Set encoder.head to ctc, which trains a CTC head on Whisper's encoder."


def fit_whisper(
    model: WhisperModel,
    train: LabeledDataset,
    dev: LabeledDataset,
    settings: FinetuneSettings,
    context: DistributedContext,
    seed: int,
    cache: Path | None = None,
) -> tuple[MetricHistory, TrainingSummary]:
    """Train `model`, and load the checkpoint average that is best on dev."""
    _check_settings(settings)
    prefixes = _make_prefixes(model, train) | _make_prefixes(model, dev)
    train = _select_within_limit(train, train.table["frames"].to_numpy() <= WINDOW_FRAMES, "30 s", context)
    settings = apply_defaults(settings, DEFAULT_SETTINGS)
    if not settings.lora_rank:
        settings = apply_defaults(settings, {"learning_rate": FULL_RANK_LEARNING_RATE})
    network = model.network.to(context.device)
    # The embedding is also the output layer, which holds the tokens of all other languages.
    network.decoder.requires_grad_(False).layers.requires_grad_(True)
    with ExitStack() as stack:
        _, dev, settings = stack.enter_context(
            prepare_finetuning(network, FinetuneDatasets(train), dev, settings, context, False, cache)
        )
        fill_frozen_cache(network, [train], context)
        dataset = _build_dataset(model, train, prefixes, settings.augment, context)
        if settings.lora_rank:
            stack.enter_context(
                train_low_rank(network.decoder.layers, settings.lora_rank, settings.lora_merge_scale)
            )
        objective = Seq2SeqObjective(model, settings.augment)
        sampler = StepSampler(dataset, settings.batch_s, settings.sampling_alpha)
        validator = GenerationValidator(model, dev, context)
        return fit_and_average(network, objective, sampler, validator, train, dev, settings, seed)


def _check_settings(settings: FinetuneSettings) -> None:
    is_set = {
        "heads": settings.heads != HeadSettings(),
        "phases": settings.phases,
        "consistency_weight": settings.consistency_weight,
    }
    if names := [name for name, value in is_set.items() if value]:
        raise SonantError(f"finetune.{names[0]} needs a CTC head; remove it. Or: {_USE_CTC}")


def _make_prefixes(model: WhisperModel, dataset: LabeledDataset) -> dict[str, list[int]]:
    """Return the decoder's prefix for each language of `dataset`."""
    prefixes, is_multilingual = {}, model.network.config.is_multilingual
    for lang, target_lang in dataset.table[["lang", "target_lang"]].drop_duplicates().to_numpy():
        if is_translation(lang, target_lang):
            raise SonantError(
                f"Whisper's decoder is fine-tuned only on transcripts, not translations. {_USE_CTC}"
            )
        if not (tag := model.tokens.find_language_tag(lang, is_multilingual)):
            raise SonantError(f"the decoder of encoder.start does not write the language {lang}. {_USE_CTC}")
        prefixes[lang] = model.tokens.make_prefix(tag if is_multilingual else None)
    return prefixes


def _select_within_limit(
    train: LabeledDataset, fits: np.ndarray, limit: str, context: DistributedContext
) -> LabeledDataset:
    if not fits.any():
        raise SonantError(f"every training utterance exceeds Whisper's limit of {limit}; split them")
    if not fits.all():
        context.log_message(
            f"skipped {(~fits).sum()} of {len(train)} training utterances that exceed Whisper's limit of "
            f"{limit}: {', '.join(train.table['id'][~fits][:5])}"
        )
    return train.select_subset(np.flatnonzero(fits))


def _build_dataset(
    model: WhisperModel,
    train: LabeledDataset,
    prefixes: dict[str, list[int]],
    augment: AugmentSettings,
    context: DistributedContext,
) -> Seq2SeqDataset:
    texts = _restore_written_forms(model, train, prefixes, context)
    table = train.table.assign(
        prefix=train.table["lang"].map(prefixes.get), label=[model.tokens.encode(text) for text in texts]
    )
    max_count = model.network.config.max_target_positions
    fits = (table["prefix"].map(len) + table["label"].map(len)).to_numpy() <= max_count
    train = _select_within_limit(LabeledDataset(train.store, table), fits, f"{max_count} tokens", context)
    return Seq2SeqDataset(
        train, list(train.table["prefix"]), list(train.table["label"]), model.tokens.end_id, augment
    )


def _restore_written_forms(
    model: WhisperModel, train: LabeledDataset, prefixes: dict[str, list[int]], context: DistributedContext
) -> list[str]:
    """Each rank restores its shard into a file, which a resumed run reuses. All ranks return all texts."""
    count = context.world_size
    files = [context.scratch_directory / f"written-{rank + 1}-of-{count}.json" for rank in range(count)]
    if not files[context.rank].exists():
        shard, restorer = train.select_subset(slice(context.rank, None, count)), WrittenFormRestorer(model)
        rows = zip(shard.table["written_text"], shard.get_features(), shard.table["lang"], strict=True)
        model.network.eval()
        with context.autocast(), create_progress_bar() as bar:
            texts = [
                restorer.restore_text(text, features, lang, prefixes[lang])
                for text, features, lang in bar.track(rows, len(shard), description="Case and punctuation")
            ]
        write_text_atomic(files[context.rank], json.dumps(texts))
    context.barrier()
    shards = [json.loads(file.read_bytes()) for file in files]
    texts = [shards[index % count][index // count] for index in range(len(train))]
    if bare := [i for i, text in enumerate(train.table["written_text"]) if not is_written_form(text)]:
        context.log_message(
            f"restored the case and punctuation of {len(bare):,} transcripts: {texts[bare[0]]}"
        )
    return texts
