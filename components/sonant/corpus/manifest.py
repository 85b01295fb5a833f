"""The manifest entry that every reader yields, and the record of a rejected entry."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from sonant.audio.recording import Recording
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.settings import Split
from sonant.errors import SonantError

_SPLIT_ALIASES: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing", "tst", "eval", "evaluation", "holdout", "heldout"], "test"),
}

_SPLIT_PRECEDENCE: tuple[Split, ...] = ("test", "dev", "train")  # Kaldi's `train_dev` is a dev set

_NEGATED_WORD = re.compile(r"(?<![a-z])(?:no|not|without)[-_ ][a-z]+")  # as in `train_no_dev`

_WORD = re.compile("h[eo]ld[-_ ]out(?![a-z])|[a-z]+")

_SEPARATORS = str.maketrans("", "", "-_ ")


class ClipOrigin(NamedTuple):
    """The span of a recording from which `sonant select` cut a clip, and the text that it proposed."""

    digest: str  # of the recording's bytes
    channel: int
    start_s: float
    duration_s: float
    speaker: str | None
    lang: str
    draft: str


@dataclass(slots=True)
class ManifestEntry:
    """An utterance, untranscribed recording or text line, before validation."""

    location: str  # file and line number
    id: str = ""  # if empty, derived from the recording's filename
    recording: Recording | None = None
    text: str | None = None  # None if untranscribed; empty if a transcript is expected but missing
    speaker: str | None = None
    start_s: float = 0.0
    end_s: float | None = None  # None means the end of the recording
    split: Split | None = None
    lang: str | None = None
    source_text: str | None = None
    source_lang: str | None = None
    resampled_to: float | None = None  # lowest sample rate (Hz) in a pipe command, which is not executed
    skip_reason: str | None = None  # set for a valid entry that is excluded
    error: str | None = None  # set if the entry is unusable
    text_error: str | None = None  # set if the text is unusable; the audio may still be used
    origin: ClipOrigin | None = None  # set for a clip of `sonant select`
    metadata: dict[str, str] | None = None  # the other columns, such as accent or gender
    # How each column of the manifest is read; shared by its entries.
    column_usage: dict[str, str] | None = field(default=None, repr=False)
    multiline_text: str | None = None  # `text` with its line breaks, if it has any

    @property
    def transcript(self) -> str:
        """The text to align, in which line breaks separate utterances."""
        return self.multiline_text or self.text or ""

    @property
    def span(self) -> tuple[Recording | None, float, float | None]:
        return self.recording, self.start_s, self.end_s

    def resolve_audio(self, audio_path: str, resolver: PathResolver) -> Self:
        """Sets `recording` from `audio_path`, or `error` if it is unsupported."""
        try:
            self.recording = resolver.resolve_recording(audio_path) if audio_path else None
        except SonantError as error:
            self.error = str(error)
        return self


class Reject(NamedTuple):
    """A row of rejects.csv; the field names are its columns."""

    id: str
    source: str
    place: str  # ManifestEntry.location
    reason: str
    faulty: bool = True  # False for a valid but excluded entry, such as a copy of a test utterance
    audio_kept: bool = False

    @property
    def kind(self) -> str:
        """The reason's category: the text before the first `: `."""
        return self.reason.partition(": ")[0]


def infer_split(*names: str) -> Split | None:
    """The split in the innermost path component that names one, such as `dev-clean`."""
    for name in reversed(names):
        words = _WORD.findall(_NEGATED_WORD.sub("", name.lower()))
        splits = {_SPLIT_ALIASES.get(word.translate(_SEPARATORS)) for word in words}
        for split in _SPLIT_PRECEDENCE:
            if split in splits:
                return split
    return None


def parse_seconds(value: object) -> float:
    """Parses a number with a decimal point or comma, or `[hours:]minutes:seconds`."""
    try:
        total = 0.0
        for part in str(value).replace(",", ".").split(":", 2):
            total = 60 * total + float(part)
    except ValueError:
        total = math.nan
    if not math.isfinite(total):
        raise SonantError(f"not a time in seconds: {value!r}")
    return total
