"""Merges the transcribed clips of `sonant select` with the recordings that they were cut from."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from sonant.corpus.segments import Segment, ValidatedSource

MIN_REMAINDER_S = 2.0  # a shorter remainder is mostly the silence around a clip

_OVERLAP_TOLERANCE_S = 0.05


def restore_origins(sources: list[ValidatedSource]) -> None:
    """Points each clip at its original recording, if a source has it, so that corrections and leaks match."""
    origins = {segment.entry.origin for source in sources for segment in source.segments}
    keys = {(origin.digest, origin.channel) for origin in origins if origin}
    originals = {
        _get_recording_key(segment): segment
        for source in (sources if keys else ())
        for segment in source.segments
        if _get_recording_key(segment) in keys
    }
    for source in sources if originals else ():
        # Without a valid transcript, a clip would only duplicate untranscribed audio.
        source.segments = [item for item in source.segments if item.has_text or not item.entry.origin]
        for segment in source.segments:
            origin = segment.entry.origin
            if origin and (original := originals.get((origin.digest, origin.channel))):
                segment.recording, segment.digest = original.recording, original.digest
                segment.metadata = original.metadata
                segment.start_s = round(origin.start_s + segment.start_s, 6)


def remove_transcribed_spans(sources: list[ValidatedSource]) -> None:
    """Cuts the transcribed clips out of the untranscribed training audio."""
    clips = defaultdict(list)
    for segment in (segment for source in sources for segment in source.segments if segment.entry.origin):
        clips[_get_recording_key(segment)].append(segment)
    for source in sources if clips else ():
        kept: list[Segment] = []
        for segment in source.segments:
            is_untranscribed = segment.split == "train" and not segment.has_text
            overlapping = [
                clip
                for clip in (clips.get(_get_recording_key(segment), ()) if is_untranscribed else ())
                if clip is not segment
                and min(clip.end_s, segment.end_s) - max(clip.start_s, segment.start_s) > _OVERLAP_TOLERANCE_S
            ]
            if overlapping:
                source.rejects.append(segment.make_exclusion(f"transcribed since: {overlapping[0].id}"))
            kept.extend(_iter_remainders(segment, overlapping) if overlapping else [segment])
        source.segments = kept


def _get_recording_key(segment: Segment) -> tuple[str, int]:
    return segment.digest, segment.recording.channel


def _iter_remainders(segment: Segment, clips: list[Segment]) -> Iterator[Segment]:
    start_s, spans = segment.start_s, sorted((clip.start_s, clip.end_s) for clip in clips)
    for index, (end_s, next_start_s) in enumerate([*spans, (segment.end_s, segment.end_s)], 1):
        if (duration_s := round(end_s - start_s, 6)) >= MIN_REMAINDER_S:
            yield replace(segment, id=f"{segment.id}-rest{index}", start_s=start_s, duration_s=duration_s)
        start_s = max(start_s, round(next_start_s, 6))
