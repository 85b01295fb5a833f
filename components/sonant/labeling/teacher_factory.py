"""Creates teachers from trained or published models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
import xxhash

from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.settings import DecodingSettings
from sonant.decoding.strategy import DecodingStrategy, GenerationStrategy
from sonant.errors import SonantError
from sonant.evaluation.decoder_tuning import tune_decoder
from sonant.evaluation.settings import TuneSettings
from sonant.evaluation.start_comparison import prepare_inference
from sonant.inference.recognizer import Recognizer
from sonant.labeling.teacher import Teacher
from sonant.labeling.versions import hash_files, hash_model_source, hash_values
from sonant.lm.language_model import LanguageModel
from sonant.models.asr_model import AsrModel
from sonant.models.serialization import load_model
from sonant.text.languages import get_base_language
from sonant.text.settings import TextSettings
from sonant.training.summary import TrainingSummary
from sonant.utils.array_cache import ArrayCache


@dataclass(frozen=True)
class TeacherFactory:
    dev: LabeledDataset
    lm: Path
    tune: TuneSettings
    text: TextSettings
    get_device: Callable[[], torch.device]
    """Called in the process that loads a model, which may be on another node."""
    frozen_cache: Path
    label_cache: Path

    @property
    def lang(self) -> str:
        return self.dev.table["lang"].mode()[0]

    def create_trained_teacher(self, name: str, directory: Path) -> Teacher:
        """The model in `directory`, with the decoder that the tune stage would deploy."""
        version, tunings = hash_files(directory), ArrayCache(self.label_cache / "decoding")
        tune = self.tune.model_copy(update={"phrase_bonus": 0})
        key = hash_values(version, self._lm_version, self._dev_version, tune, metadata.version("sonant"))
        if (entry := tunings.load(key)) is None:
            strategy, _ = tune_decoder(self._load_model(directory), self.lm, self.dev, tune, self.text)
            tunings.save(key, entry := np.frombuffer(strategy.settings.model_dump_json().encode(), np.uint8))
        settings = DecodingSettings.model_validate_json(entry.tobytes())
        decoder = (self._lm_version, settings) if settings.method in ("beam", "rescore") else settings.method
        cache = ArrayCache(self.label_cache / "trained" / hash_values(version, decoder, self.lang))
        return Teacher(name, partial(self._load_trained, directory, settings), cache, self.lang, self.text)

    def create_published_teacher(self, name: str) -> Teacher:
        """Any source of `Recognizer.load`. It keeps its own decoder, so new text invalidates no label."""
        cache = ArrayCache(self.label_cache / "published" / hash_values(hash_model_source(name), self.lang))
        source = str(path.absolute()) if (path := Path(name).expanduser()).exists() else name
        return Teacher(name, partial(self._load_published, source), cache, self.lang, self.text)

    def _load_model(self, directory: Path) -> AsrModel:
        model, frozen_layers = load_model(directory), TrainingSummary.load(directory).frozen_layers
        prepare_inference(model.network.to(self.get_device()), frozen_layers, self.frozen_cache)
        return model

    def _load_published(self, source: str) -> Recognizer:
        recognizer = Recognizer.load(source, "cpu" if self.get_device().type == "cpu" else "cuda")
        languages = recognizer.engine.list_languages()
        if languages and get_base_language(self.lang) not in map(get_base_language, languages):
            raise SonantError(f"the teacher {source} does not write {self.lang}, the language of dev")
        return recognizer

    def _load_trained(self, directory: Path, settings: DecodingSettings) -> Recognizer:
        if not (model := self._load_model(directory)).network.token_head:
            return Recognizer(model, GenerationStrategy(settings))
        strategy = DecodingStrategy.from_model(model, method="greedy")
        return Recognizer(model, replace(strategy, settings=settings, lm=LanguageModel.load(self.lm)))

    @cached_property
    def _lm_version(self) -> str:
        return hash_files(self.lm)

    @cached_property
    def _dev_version(self) -> str:
        audio = (xxhash.xxh3_64_hexdigest(features.data) for features in self.dev.get_features())
        return hash_values(self.text, *self.dev.table["text"], *audio)
