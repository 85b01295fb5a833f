"""Validated segments and sources: the input of splitting, leakage removal and the table writers."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

from sonant.audio.recording import Recording
from sonant.corpus.manifest import ManifestEntry, Reject
from sonant.corpus.settings import Source, Split
from sonant.errors import SonantError
from sonant.features.analysis import AudioMetadata

_HINTS = {
    "empty text": ". If the source is untranscribed, set `use: audio`",
    "segment outside its recording": ". If the times are not in seconds, set the source's `time_unit`",
}


@dataclass(slots=True)
class Segment:
    """Valid audio: a whole recording or a time span of one."""

    id: str
    source: str
    entry: ManifestEntry
    recording: Recording
    digest: str
    metadata: AudioMetadata
    start_s: float
    duration_s: float
    split: Split | None
    transcribed: bool  # a transcript is expected; splitting uses this, so text edits move no segment
    has_text: bool = False  # the transcript is valid
    is_aligned: bool = False  # cut from a long entry by the align stage

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s

    @property
    def content_key(self) -> tuple:
        """Equal for segments with identical samples."""
        return self.metadata.content_hash, self.recording.channel, self.start_s, self.duration_s

    def make_exclusion(self, reason: str) -> Reject:
        return Reject(self.id, self.source, self.entry.location, reason, faulty=False)


@dataclass
class ValidatedSource:
    """The accepted and rejected entries of one source."""

    name: str
    source: Source
    format: str
    entry_count: int = 0
    segments: list[Segment] = field(default_factory=list)
    # Entries without audio: those of a manifest until they are streamed, and afterwards a sample.
    text_entries: list[ManifestEntry] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    long_durations_s: list[float] = field(default_factory=list)  # of the entries that have an alignment
    cache_keys: set[str] = field(default_factory=set)
    column_usage: dict[str, str] = field(default_factory=dict)
    # Of the streamed text.
    text_line_count: int = 0
    leaked_character_count: int = 0
    rare_characters: Counter[str] = field(default_factory=Counter)
    unlisted_rejects: Counter[tuple[str, bool]] = field(default_factory=Counter)

    @property
    def has_plain_text(self) -> bool:
        return self.format == "text" or bool(self.text_entries)

    def count_rejects(self) -> Counter[tuple[str, bool]]:
        """Counts by `kind` and `faulty`."""
        return Counter((reject.kind, reject.faulty) for reject in self.rejects) + self.unlisted_rejects

    def add_reject(
        self, entry: ManifestEntry, reason: str, faulty: bool = True, audio_kept: bool = False
    ) -> None:
        self.rejects.append(Reject(entry.id, self.name, entry.location, reason, faulty, audio_kept))

    def select_split(self, split: str) -> Self:
        """Plain text belongs to the training split."""
        segments = [segment for segment in self.segments if segment.split == split]
        return replace(self, segments=segments, text_entries=self.text_entries if split == "train" else [])


def check_rejection_rate(sources: list[ValidatedSource], max_fraction: float, details: str) -> None:
    for source in sources:
        invalid = Counter({kind: count for (kind, faulty), count in source.count_rejects().items() if faulty})
        if invalid and invalid.total() / source.entry_count > max_fraction:
            kind = invalid.most_common(1)[0][0]
            example = next(reject for reject in source.rejects if reject.kind == kind)
            hint = _HINTS.get(kind, "")
            raise SonantError(
                f"{invalid.total():,} of the {source.entry_count:,} rows of {source.name} are rejected, "
                f"exceeding ingest.max_rejected_share ({max_fraction:g}). Example of the most frequent "
                f"reason: {example.id} at {example.place}: {example.reason}. {details}{hint}"
            )
