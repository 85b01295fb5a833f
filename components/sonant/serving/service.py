"""The state that requests share: the current model version and the inference queue."""

import functools
import gc
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sonant.errors import SonantError
from sonant.inference.batch_queue import BatchQueue, QueueClient
from sonant.inference.engine import TranscriptionEngine
from sonant.inference.recognizer import Recognizer
from sonant.serving.errors import attribute_errors_to
from sonant.serving.metrics import ServerMetrics
from sonant.serving.settings import ServerSettings
from sonant.text.languages import get_base_language
from sonant.utils.console import log_message

POLL_INTERVAL_S = 2

LOAD_RETRY_INTERVAL_S = 60

ENGINE_CACHE_SIZE = 16


@dataclass(frozen=True)
class ModelSource:
    """Injected by the caller, since the library does not import a registry."""

    name: str
    get_version: Callable[[], str]
    """Return the version that should be served now."""
    load_version: Callable[[str], Recognizer]
    warm_up_audio: Path
    """A few seconds of speech. Noise would not reach the decoder."""
    language: str | None = None
    """The language of requests that set none, and of a model that records none."""


class ServedModel:
    def __init__(self, source: ModelSource, version: str) -> None:
        self.version, self.recognizer = version, source.load_version(version)
        self.loaded_at = int(time.time())
        # Requests with the same options share an engine, and therefore batches and decoder tables.
        # A bound method would form a reference cycle, which would delay freeing a replaced model.
        self.select_engine = functools.lru_cache(ENGINE_CACHE_SIZE)(
            functools.partial(_create_engine, self.recognizer.engine, source.language)
        )

    def warm_up(self, audio_path: Path) -> None:
        """Run the network and the decoders once, which also compiles the beam search that keywords use."""
        engine = self.select_engine(None, ())
        if engine.spec.kind == "external":
            features = np.random.default_rng(0).normal(size=(300, engine.spec.bins)).astype(np.float16)
        else:
            features = self.recognizer.extract_features(audio_path)
        [transcript] = engine.transcribe_streams([[features]])
        with suppress(SonantError):  # a translation model takes no phrases
            list(engine.with_phrases([transcript.text[:20]]).transcribe_streams([[features]]))


class TranscriptionService:
    def __init__(self, source: ModelSource, settings: ServerSettings) -> None:
        """Load and warm up the current version, or raise."""
        self.source, self.settings, self.metrics = source, settings, ServerMetrics()
        self.queue = BatchQueue(self.metrics.batch_size.observe)
        self.metrics.queued_chunks.set_function(self.queue.__len__)
        self._retry_times: dict[str, float] = {}
        self._last_error = ""
        self._switch_to(source.get_version())

    def follow_source(self, stop: threading.Event) -> None:
        """Call `update_model` periodically, until `stop` is set."""
        while not stop.wait(POLL_INTERVAL_S):
            self.update_model()

    def update_model(self) -> None:
        """Switch to the source's current version. After a failure, the loaded version keeps serving."""
        try:
            version = self.source.get_version()
            if version != self.model.version and time.monotonic() >= self._retry_times.get(version, 0):
                self._retry_times = {version: time.monotonic() + LOAD_RETRY_INTERVAL_S}
                log_message(f"Loading version {version} of {self.source.name}")
                self._last_error = ""
                gc.collect()  # the tracebacks of failed requests may still refer to an earlier version
                self._switch_to(version)
                self._retry_times.clear()
        except Exception as error:
            self.metrics.model_update_failures.inc()
            if repr(error) != self._last_error:
                log_message(f"Version {self.model.version} continues to serve; the update failed: {error}")
            self._last_error = repr(error)

    def _switch_to(self, version: str) -> None:
        """Requests in progress keep their reference to the previous model."""
        model = ServedModel(self.source, version)
        QueueClient(self.queue).call(lambda: model.warm_up(self.source.warm_up_audio))
        self.model = model
        self.metrics.model.info({"name": self.source.name, "version": version})
        log_message(f"Serving version {version} of {self.source.name}")


def _create_engine(
    engine: TranscriptionEngine, default_language: str | None, language: str | None, keywords: tuple[str, ...]
) -> TranscriptionEngine:
    if language := language or default_language:
        with attribute_errors_to("language"):
            engine = engine.with_language(_find_language_tag(engine, language, default_language))
    with attribute_errors_to("keywords"):
        return engine.with_phrases(keywords) if keywords else engine


def _find_language_tag(engine: TranscriptionEngine, language: str, default_language: str | None) -> str:
    recorded = engine.list_languages()
    supported = recorded or [default_language or "en"]
    for tag in sorted(supported, key=lambda tag: tag != language):
        if get_base_language(tag) == get_base_language(language):
            return tag
    hint = "" if recorded else ". The model records no language; `sonant serve --language` sets it"
    raise SonantError(f"expected one of {', '.join(supported)}; got {language!r}{hint}")
