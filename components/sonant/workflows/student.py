"""Trains one student of self-training, on pseudo-labels mixed with the transcribed audio."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import torch

from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.settings import LabelSettings
from sonant.labeling.clips import ClipReader, SegmentStore, list_spans
from sonant.labeling.targets import encode_pseudo_labels
from sonant.models.asr_model import AsrModel
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.serialization import CONFIG_FILE, load_model, save_model
from sonant.models.settings import HeadSettings
from sonant.objectives.finetune_settings import FinetuneSettings, SelftrainSettings
from sonant.training.distributed import DistributedContext
from sonant.training.trainer import MetricHistory
from sonant.utils.atomic_write import write_text_atomic
from sonant.workflows.finetune import initialize_model, train_model


@dataclass(frozen=True)
class StudentTrainer:
    context: DistributedContext
    reader: ClipReader
    train: LabeledDataset
    dev: LabeledDataset
    encoder: Path
    labels: Path
    cache: Path
    settings: SelftrainSettings
    finetune: FinetuneSettings
    label: LabelSettings
    seed: int
    history: MetricHistory = field(default_factory=list)
    """Of all students so far, with steps that are counted across them."""

    def train_student(self, name: str, previous: Path, table: pd.DataFrame) -> Path | None:
        """Return the student's model directory, or None if `table` has no accepted pseudo-label.

        A continued student starts from the model in `previous`.
        """
        if (table := table[table["rejected"] == ""]).empty:
            return None
        directory = self.context.scratch_directory / name
        step_offset = int(self.history[-1]["step"]) if self.history else 0
        if not (history_path := directory / "metric_history.json").exists():
            seed, context = self.seed + step_offset, self._make_context(name, step_offset)
            # Without transcripts, the initial model has not been trained.
            is_fresh = self.settings.student == "fresh" or not (len(self.train) or step_offset)
            model, new_head = self._initialize_student(previous, is_fresh, seed)
            # The learning rate of a continued CTC student would destroy an encoder-decoder.
            settings = self.settings.to_finetune_settings(
                self.finetune, is_fresh or not model.network.token_head
            )
            train = self._mix_datasets(table, model, settings)
            entries, summary = train_model(
                model, train, self.dev, self.labels, settings, context, seed, new_head, self.cache
            )
            if context.is_main_process:
                save_model(model, directory / "model")
                summary.save(directory / "model")
                write_text_atomic(history_path, json.dumps(entries))
            context.barrier()
        entries = json.loads(history_path.read_bytes())
        self.history.extend(entry | {"step": entry["step"] + step_offset} for entry in entries)
        return directory / "model"

    def _initialize_student(self, previous: Path, is_fresh: bool, seed: int) -> tuple[AsrModel, bool]:
        """Return the model, and whether its token head is newly initialised."""
        if is_fresh:
            heads = HeadSettings(**CheckpointFiles(previous).read_json(CONFIG_FILE).get("heads", {}))
            return initialize_model(self.encoder, self.labels, heads, seed)
        model = load_model(previous)
        torch.manual_seed(seed)  # for tasks that initialise their own parameters
        return model, False

    def _mix_datasets(
        self, table: pd.DataFrame, model: AsrModel, settings: FinetuneSettings
    ) -> LabeledDataset:
        needs_phones = settings.tasks != {"speech_to_text"}
        lang, fraction = self.dev.table["lang"].mode()[0], self.settings.transcribed_share
        if model.network.token_head:
            label = self.label if needs_phones else None
            pseudo = encode_pseudo_labels(table, model, self.settings.keep_share, lang, label)
        else:
            pseudo = table.assign(written_text=table["text"], lang=lang, target_lang=lang)
        store = SegmentStore(self.reader, list_spans(pseudo))
        rows = list(range(len(store), len(store) + len(pseudo)))
        pseudo = pseudo.assign(row=rows, frames=[len(store[row]) for row in rows])
        transcribed_frames = pseudo["frames"].sum() * fraction / (1 - fraction)
        copies = len(self.train) and max(1, round(transcribed_frames / self.train.table["frames"].sum()))
        return LabeledDataset(store, pd.concat([*[self.train.table] * copies, pseudo], ignore_index=True))

    def _make_context(self, name: str, step_offset: int) -> DistributedContext:
        """Returns a context with the student's own checkpoint, which reports cumulative steps."""

        def report_progress(step: int, steps: int, metrics: dict[str, float]) -> None:
            self.context.report_progress(step_offset + step, step_offset + steps, metrics)

        checkpoint_path = self.context.scratch_directory / f"{name}.safetensors"
        return replace(self.context, checkpoint_path=checkpoint_path, report_progress=report_progress)
