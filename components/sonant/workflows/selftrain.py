"""Self-training: rounds of students on pseudo-labels, of which dev keeps the best."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.settings import LabelSettings
from sonant.errors import SonantError
from sonant.evaluation.settings import TuneSettings
from sonant.evaluation.start_comparison import DevScore, score_dataset
from sonant.features.store import FeatureStore
from sonant.labeling.clips import ClipReader
from sonant.labeling.pseudo_labels import NO_SPEECH, PseudoLabeler
from sonant.labeling.settings import FINETUNED_TEACHER, PseudoLabelSettings
from sonant.labeling.table import TEACHERS_FILE, format_pseudo_label_summary, read_pseudo_labels
from sonant.labeling.teacher import Teacher
from sonant.labeling.teacher_factory import TeacherFactory
from sonant.models.serialization import load_model, save_model
from sonant.objectives.finetune_settings import FinetuneSettings, SelftrainSettings
from sonant.training.distributed import DistributedContext
from sonant.training.summary import TrainingSummary
from sonant.training.trainer import MetricHistory
from sonant.utils.array_cache import ArrayCache
from sonant.utils.atomic_write import replace_atomically, write_text_atomic
from sonant.workflows.student import StudentTrainer


def selftrain(
    context: DistributedContext,
    *,
    model: Path,
    encoder: Path,
    audio: Path,
    features: Path,
    labels: Path,
    lm: Path,
    pseudo_labels: Path,
    output: Path,
    cache: Path,
    label_cache: Path,
    settings: SelftrainSettings,
    finetune: FinetuneSettings,
    label: LabelSettings,
    pseudo_label: PseudoLabelSettings,
    tune: TuneSettings,
    seed: int,
) -> MetricHistory:
    """`model` was fine-tuned from `encoder`, and `audio` is the corpus's audio table.

    Finished students are saved in `context.scratch_directory`, and a resumed run skips them.
    """
    store = FeatureStore(features)
    train, dev = (LabeledDataset.load(store, labels, split) for split in ("train", "dev"))
    reader, table = ClipReader(store, audio), read_pseudo_labels(pseudo_labels)
    factory = TeacherFactory(dev, lm, tune, label.text, lambda: context.device, cache, label_cache)
    trainer = StudentTrainer(
        context, reader, train, dev, encoder, labels, cache, settings, finetune, label, seed
    )
    rounds = _Rounds(trainer, factory, PseudoLabeler(reader, dev, pseudo_label, _make_shard_runner(context)))
    name, wer = next(iter(json.loads((pseudo_labels / TEACHERS_FILE).read_bytes()).items()))
    students = rounds.train_students(model, table, None if name == FINETUNED_TEACHER else wer)
    # Without transcripts `model` is untrained, and the tune stage compares the result with the start.
    models = dict(enumerate([model, *students]) if len(train) else enumerate(students, 1))
    if not models:
        raise SonantError(
            f"there are no transcripts, and no usable pseudo-labels: {format_pseudo_label_summary(table)}. "
            "Check the audio and pseudo_label.teachers."
        )
    scores = {number: rounds.score_model(directory, number) for number, directory in models.items()}
    best = min(scores, key=scores.__getitem__)
    outcome = f"round {best} is kept" if best else "no round improved on dev, so the initial model is kept"
    context.log_message(f"dev WER: {', then '.join(f'{x.wer:.2f}%' for x in scores.values())}; {outcome}")
    if context.is_main_process:
        shutil.copytree(models[best], output, dirs_exist_ok=True)
    return trainer.history


def _make_shard_runner(context: DistributedContext) -> Callable[[Callable[[slice], None], int], None]:
    def run_shards(function: Callable[[slice], None], item_count: int) -> None:
        function(slice(context.rank, item_count, context.world_size))
        context.barrier()

    return run_shards


@dataclass(frozen=True)
class _Rounds:
    trainer: StudentTrainer
    factory: TeacherFactory
    labeler: PseudoLabeler

    def train_students(self, initial: Path, table: pd.DataFrame, published_wer: float | None) -> list[Path]:
        """Return each round's model directory. `table` has the labels of the first round.

        If a published teacher with `published_wer` made them, only a better student relabels the audio.
        """
        context, settings = self.trainer.context, self.trainer.settings
        segments = table.assign(has_speech=table["rejected"] != NO_SPEECH)
        models, teacher = [initial], initial
        for number in range(1, settings.rounds + 1):
            name, previous = f"round-{number}", models[-1]
            context.log_message(f"round {number} of {settings.rounds}: {format_pseudo_label_summary(table)}")
            if not (student := self.trainer.train_student(name, previous, table)):
                break
            models.append(student)
            context.log_message(f"round {number}: dev WER {self.score_model(student, number).wer:.2f}%")
            if number == settings.rounds:
                break
            if number == 1 and published_wer is not None:
                [(_, wer)] = self.labeler.rank_teachers([self._create_teacher(name, student)])
                if wer >= published_wer:
                    context.log_message("the teacher is still better on dev, so there are no more rounds")
                    break
            if settings.relabel == "halves":
                table = self._relabel_halves(name, previous, table, segments)
                continue
            teacher = self._average_models(teacher, student, name) if settings.teacher_decay else student
            table = self.labeler.label_segments(segments, self._create_teacher(name, teacher))
        return models[1:]

    def score_model(self, directory: Path, number: int) -> DevScore:
        """Score all of dev with the decoder that would be deployed. Every rank returns the same score."""
        context = self.trainer.context
        if not (path := context.scratch_directory / f"score-{number}.json").exists():
            recognizer = self.factory.create_trained_teacher(FINETUNED_TEACHER, directory).load_recognizer()
            score = score_dataset(recognizer, self.factory.dev, self.factory.text)
            if context.is_main_process:
                write_text_atomic(path, json.dumps(score))
        context.barrier()
        return DevScore(*json.loads(path.read_bytes()))

    def _create_teacher(self, name: str, directory: Path) -> Teacher:
        """Its labels are deleted with the checkpoints, as its weights are."""
        teacher = self.factory.create_trained_teacher(name, directory)
        cache = ArrayCache(self.trainer.context.scratch_directory / "labels" / teacher.cache.directory.name)
        return replace(teacher, cache=cache)

    def _relabel_halves(
        self, name: str, previous: Path, table: pd.DataFrame, segments: pd.DataFrame
    ) -> pd.DataFrame:
        """Each half of the segments is relabelled by a student that trained only on the other half."""
        is_first = np.arange(len(table)) < len(table) / 2  # contiguous, so that few speakers are in both
        parts = []
        for half, is_seen in {f"{name}-half-1": is_first, f"{name}-half-2": ~is_first}.items():
            student = self.trainer.train_student(half, previous, table[is_seen])
            teacher = student and self._create_teacher(half, student)
            parts.append(
                self.labeler.label_segments(segments[~is_seen], teacher) if teacher else table[~is_seen]
            )
        return pd.concat(parts).sort_index()

    @torch.no_grad()
    def _average_models(self, teacher: Path, student: Path, name: str) -> Path:
        context = self.trainer.context
        directory = context.scratch_directory / f"{name}-average"
        if context.is_main_process and not directory.exists():
            average, weights = load_model(student), load_model(teacher).network.state_dict()
            for key, parameter in average.network.named_parameters():
                parameter.data = parameter.lerp(weights[key], self.trainer.settings.teacher_decay)
            with replace_atomically(directory) as temporary_directory:
                save_model(average, temporary_directory)
                TrainingSummary.load(student).save(temporary_directory)
        context.barrier()
        return directory
