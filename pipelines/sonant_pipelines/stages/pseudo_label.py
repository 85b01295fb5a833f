"""Labels the untranscribed audio with the best teacher, if self-training is enabled."""

import json
import shutil
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from sonant.corpus import tables
from sonant.dataset.labeled import LabeledDataset
from sonant.errors import SonantError
from sonant.features.store import FeatureStore
from sonant.labeling.settings import FINETUNED_TEACHER
from sonant.labeling.table import TEACHERS_FILE, format_pseudo_label_summary, write_pseudo_labels
from sonant.text.languages import get_base_language
from sonant.utils.console import log_message
from sonant_pipelines.integrations.ray.cluster import get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params

if TYPE_CHECKING:  # a disabled stage does not import torch
    import torch

    from sonant.labeling.teacher import Teacher
    from sonant.labeling.teacher_factory import TeacherFactory


def run(params: Params) -> None:
    shutil.rmtree(layout.PSEUDO_LABELS, ignore_errors=True)
    if not _is_enabled(params):
        write_pseudo_labels(layout.PSEUDO_LABELS, None)
        return
    table, wers = _label_audio(params)
    write_pseudo_labels(layout.PSEUDO_LABELS, table)
    (layout.PSEUDO_LABELS / TEACHERS_FILE).write_text(json.dumps(wers, indent=1) + "\n")
    _estimate_missing_lm(table["text"][table["rejected"] == ""], params.lm.order)


def build_table(params: Params) -> pd.DataFrame:
    """Return the pseudo-label table. Audio that a teacher has already labelled is read from the cache."""
    return _label_audio(params)[0]


def _estimate_missing_lm(texts: pd.Series, order: int) -> None:
    """A project without any training text gets its language model from the pseudo-labels."""
    from sonant.lm.language_model import LanguageModel, split_lm_words
    from sonant.lm.ngrams import RESERVED_WORDS, estimate_kneser_ney

    if len(texts) and len(LanguageModel.load(layout.LANGUAGE_MODEL).word_lm.words) <= len(RESERVED_WORDS):
        LanguageModel(estimate_kneser_ney(map(split_lm_words, texts), order)).save(layout.PSEUDO_LABEL_LM)
        log_message("There is no training text, so the language model is estimated from the pseudo-labels.")


def _label_audio(params: Params) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the table, and each teacher's WER on a sample of dev."""
    from sonant.labeling.clips import ClipReader
    from sonant.labeling.pseudo_labels import PseudoLabeler
    from sonant.labeling.segmentation import segment_speech

    train, dev = _load_splits()
    reader = ClipReader(train.store, layout.CORPUS / tables.AUDIO_FILE)
    segments = segment_speech(reader, reader.select_untranscribed(train), layout.PSEUDO_LABEL_CACHE / "vad")
    labeler = PseudoLabeler(reader, dev, params.pseudo_label)
    ranking = labeler.rank_teachers(_create_teachers(params, dev))
    wers = ", ".join(f"{teacher.name} {wer:.1f}%" for teacher, wer in ranking)
    minutes = segments["duration_s"][segments["has_speech"]].sum() / 60
    log_message(
        f"WER on a sample of dev: {wers}. Labelling {minutes:.1f} min of speech with {ranking[0][0].name}."
    )
    table = labeler.label_segments(segments, *(teacher for teacher, _ in ranking[:2]))
    log_message(f"Pseudo-labels: {format_pseudo_label_summary(table)}.")
    return table, {teacher.name: round(wer, 2) for teacher, wer in ranking}


def create_teacher_factory(params: Params, dev: LabeledDataset) -> "TeacherFactory":
    from sonant.labeling.teacher_factory import TeacherFactory

    return TeacherFactory(
        dev,
        layout.LANGUAGE_MODEL.absolute(),
        params.tune,
        params.label.text,
        partial(_select_device, params),
        layout.FROZEN_OUTPUTS.absolute(),
        layout.PSEUDO_LABEL_CACHE.absolute(),
    )


def _select_device(params: Params) -> "torch.device":
    from sonant.utils.device import select_device

    return select_device(get_local_device(params.compute))


def _load_splits() -> tuple[LabeledDataset, LabeledDataset]:
    store = FeatureStore(layout.FEATURES)
    return LabeledDataset.load(store, layout.LABELS, "train"), LabeledDataset.load(
        store, layout.LABELS, "dev"
    )


def _create_teachers(params: Params, dev: LabeledDataset) -> "list[Teacher]":
    factory, teachers = create_teacher_factory(params, dev), []
    for name in params.pseudo_label.teachers:
        if name != FINETUNED_TEACHER:
            teachers.append(factory.create_published_teacher(name))
            continue
        teachers.append(teacher := factory.create_trained_teacher(name, layout.FINETUNED.absolute()))
        for outdated in set(teacher.cache.directory.parent.glob("*")) - {teacher.cache.directory}:
            shutil.rmtree(outdated)
    return teachers


def _is_enabled(params: Params) -> bool:
    """With `selftrain.steps: auto`, an unsuitable project skips self-training instead of failing."""
    train, dev = _load_splits()
    if not params.selftrain.steps:
        if not len(train):
            raise SonantError("train has no transcripts, so selftrain.steps must be `auto` or above 0")
        return False
    if not (reason := _find_obstacle(train, dev)):
        return True
    if params.selftrain.steps != "auto" or not len(train):
        raise SonantError(f"self-training {reason}." + " Or set selftrain.steps to 0." * bool(len(train)))
    log_message(f"Skipped: self-training {reason}.")
    return False


def _find_obstacle(train: LabeledDataset, dev: LabeledDataset) -> str | None:
    if (train.store.index["split"] == "train").sum() == len(train):
        return "needs untranscribed audio: a source with `use: audio`"
    table = (train if len(train) else dev).table
    if len(languages := sorted(set(map(get_base_language, {*table["lang"], *table["target_lang"]})))) > 1:
        return f"needs a monolingual corpus, but this one has {', '.join(languages)}"
    return None
