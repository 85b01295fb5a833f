"""`sonant.Recognizer`: the public transcription API."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args, overload

import numpy as np

from sonant.audio.constants import FRAMES_PER_S, SAMPLE_RATE
from sonant.decoding.results import Transcript
from sonant.decoding.settings import DecodingMethod
from sonant.decoding.strategy import Strategy
from sonant.errors import SonantError
from sonant.features.extraction import iter_feature_blocks, load_features
from sonant.inference.ctc_engine import CtcEngine
from sonant.inference.engine import TranscriptionEngine, preserve_laziness
from sonant.inference.engine_factory import create_engine, load_export_engine
from sonant.inference.inputs import (
    AudioInput,
    ChannelSelector,
    find_audio_files,
    is_audio_collection,
    is_directory,
    list_channels,
    list_recordings,
    to_audio_input,
)
from sonant.inference.model_loading import Device, Precision, load_resolved_model, resolve_model_source
from sonant.inference.readable import apply_formatter, select_formatter
from sonant.text.formatting.tagger import Tagger

if TYPE_CHECKING:
    from sonant.models.serialization import AsrModel


class Recognizer:
    def __init__(
        self,
        model: "AsrModel | TranscriptionEngine",
        strategy: Strategy | None = None,
        tagger: Tagger | None = None,
    ) -> None:
        """`strategy` applies to a PyTorch model, and defaults to greedy CTC decoding, or Whisper's beam.

        `tagger` restores case and punctuation in readable output.
        """
        self._model: AsrModel | None
        self.engine: TranscriptionEngine
        if isinstance(model, TranscriptionEngine):
            self._model, self.engine = None, model
        else:
            self._model, self.engine = model, create_engine(model, strategy=strategy)
        self.formatter = select_formatter(self.engine, tagger)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        device: Device = "auto",
        *,
        precision: Precision = "auto",
        phrases: Iterable[str] = (),
        method: DecodingMethod | None = None,
        language: str | None = None,
    ) -> Self:
        """Load a model directory, an export, `models:/NAME@ALIAS` or a Hugging Face model."""
        for value, choices in (device, get_args(Device)), (precision, get_args(Precision)):
            if value not in choices:
                raise SonantError(f"{value!r} is not one of {', '.join(choices)}")
        phrases = [phrases] if isinstance(phrases, str) else phrases
        options: dict[str, Any] = {"phrases": phrases, "method": method, "language": language}
        with resolve_model_source(folder) as source:
            directory = source if isinstance(source, Path) else None
            tagger = (
                Tagger.load(directory.parent if directory.is_file() else directory) if directory else None
            )
            if directory and (engine := load_export_engine(directory, device, precision, **options)):
                return cls(engine, tagger=tagger)
            from sonant.inference.quantization import convert_precision
            from sonant.utils.device import select_device

            model = load_resolved_model(source, language)
            convert_precision(model.network.to(select_device(device)), precision)
            recognizer = cls(create_engine(model, directory, precision=precision, **options), tagger=tagger)
            recognizer._model = model
            return recognizer

    @property
    def model(self) -> "AsrModel":
        if not self._model:
            raise SonantError("an export has no PyTorch model")
        return self._model

    @property
    def ctc(self) -> CtcEngine:
        """The engine, for code that needs CTC emissions."""
        if not isinstance(self.engine, CtcEngine):
            raise SonantError("this operation needs a model with a CTC head, not an encoder-decoder")
        return self.engine

    @property
    def supports_readable(self) -> bool:
        """An encoder-decoder writes readable text itself."""
        return bool(self.formatter) or not isinstance(self.engine, CtcEngine)

    def check_readable(self) -> None:
        if not self.supports_readable:
            raise SonantError(
                "this model has no readable output: it is not English, and has not learned case and "
                "punctuation. Add punctuated text to its project's sources, and run `sonant run`."
            )

    def format_transcript(self, transcript: Transcript) -> Transcript:
        """Return `transcript` with case, punctuation and written numbers."""
        self.check_readable()
        return apply_formatter(self.formatter, transcript)

    @overload
    def transcribe(  # type: ignore[overload-overlap]
        self, audio: AudioInput, sample_rate: int = ..., *, channel: int | None = ..., readable: bool = ...
    ) -> Transcript: ...
    @overload
    def transcribe(
        self, audio: AudioInput, sample_rate: int = ..., *, channel: Literal["each"], readable: bool = ...
    ) -> list[Transcript]: ...
    @overload
    def transcribe(
        self,
        audio: Iterable[AudioInput],
        sample_rate: int = ...,
        *,
        channel: ChannelSelector = ...,
        readable: bool = ...,
    ) -> list[Transcript]: ...
    def transcribe(
        self,
        audio: AudioInput | Iterable[AudioInput],
        sample_rate: int = SAMPLE_RATE,
        *,
        channel: ChannelSelector = None,
        readable: bool = False,
    ) -> Transcript | list[Transcript]:
        """Return one transcript for a recording, or a list for a collection, a directory or each channel.

        `sample_rate` applies to arrays. `readable` adds case, punctuation and written numbers.
        Raises `SonantError` at the first unreadable recording.
        """
        transcripts = []
        for _, result in self.transcribe_each(audio, sample_rate, channel=channel, readable=readable):
            if isinstance(result, SonantError):
                raise result
            transcripts.append(result)
        returns_list = channel == "each" or is_audio_collection(audio) or is_directory(audio)
        return transcripts if returns_list else transcripts[0]

    def transcribe_each(
        self,
        audio: AudioInput | Iterable[AudioInput],
        sample_rate: int = SAMPLE_RATE,
        *,
        channel: ChannelSelector = None,
        readable: bool = False,
    ) -> Iterator[tuple[AudioInput, Transcript | SonantError]]:
        """Yield each recording with its transcript or error, in input order, as it completes.

        With `channel="each"`, a recording is yielded once per channel.
        """
        if readable:
            self.check_readable()
        pending: dict[int, tuple[AudioInput, int | None]] = {}
        errors: dict[int, SonantError] = {}

        def iter_blocks(index: int, recording: AudioInput, selected: int | None) -> Iterator[np.ndarray]:
            pending[index] = recording, selected
            try:
                if is_directory(recording):
                    find_audio_files(recording)  # raises the error for an empty or unreadable directory
                yield from iter_feature_blocks(
                    recording, self.engine.spec, sample_rate, -1 if selected is None else selected
                )
            except SonantError as error:
                errors[index] = error

        inputs = (
            (recording, selected)
            for recording in list_recordings(audio)
            for selected in list_channels(recording, channel)
        )
        streams = preserve_laziness(audio, (iter_blocks(index, *item) for index, item in enumerate(inputs)))
        for index, transcript in enumerate(self.engine.transcribe_streams(streams)):
            recording, selected = pending.pop(index)
            if readable:
                transcript = self.format_transcript(transcript)
            yield recording, errors.pop(index, replace(transcript, channel=selected))

    def extract_features(self, audio: AudioInput) -> np.ndarray:
        """Return the model's input features, [frames, bins]."""
        return load_features(to_audio_input(audio), self.engine.spec)

    def transcribe_features(self, utterances: Sequence[np.ndarray]) -> list[Transcript]:
        """Transcribe each [frames, bins] array, in order."""
        return list(self.engine.transcribe_streams([[features] for features in utterances]))

    def warm_up(self, features: np.ndarray) -> None:
        """Trigger imports and JIT compilation, so that timings exclude them."""
        self.transcribe_features([features[: 5 * FRAMES_PER_S]])
