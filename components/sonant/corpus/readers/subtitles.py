"""SRT, WebVTT and SubStation subtitles, one entry per cue.

pysubs2 parses SubStation only. Its SRT and WebVTT parser merges a cue that has a malformed timestamp into
the previous one, and reads WebVTT comments and identifiers as text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

import pysubs2
import regex

from sonant.corpus.manifest import ManifestEntry, parse_seconds
from sonant.corpus.readers.cue_text import extract_speech, strip_markup
from sonant.errors import SonantError
from sonant.text.characters import UNSPACED_SCRIPTS

SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")  # in order of precedence

MAX_CUE_CHARACTERS = 10_000

# Any separator is accepted between full timestamps, since a missed cue would merge with the previous one.
_TIMING = re.compile(
    r"^[ \t]*(\S{1,40}?)(?:[ \t]*-->[ \t]*|(?<=:\d\d[,.]\d{3})[^\w\n]+(?=\d+:))(\S+).*$", re.MULTILINE
)
_FRACTION = re.compile(r"(?<=\d[,.])\d+$")
_UNPADDED_FIELD = re.compile(r":\d\b")
_TIMED_WORD = re.compile(r"<[\d:.]+><c>")
_WORD_BOUNDARY = regex.compile(rf"$|[\s{UNSPACED_SCRIPTS}]")
_NOT_CUE_TEXT = re.compile(r"\n[ \t]*\n(?:NOTE|STYLE|REGION)\b.*", re.DOTALL)

_MAX_ROLLING_GAP_S = 0.5


@dataclass
class _Cue:
    body: str
    start_s: float = 0.0
    end_s: float = 0.0
    error: str | None = None
    voices: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


def read_cues(recording_entry: ManifestEntry, subtitles: Path, document: str) -> Iterator[ManifestEntry]:
    suffix = subtitles.suffix.lower()
    cues = (
        _parse_substation(document) if suffix in (".ass", ".ssa") else _parse_srt(document, suffix == ".vtt")
    )
    for cue in cues:
        if len(cue.body) > MAX_CUE_CHARACTERS:
            cue.error = f"cue too long: it exceeds the limit of {MAX_CUE_CHARACTERS:,} characters"
        else:
            cue.lines, voices = strip_markup(cue.body)
            cue.voices += voices
    _unroll_captions(cues, bool(_TIMED_WORD.search(document)))
    speech = extract_speech([(cue.lines, cue.voices) for cue in cues])
    for cue_number, (cue, (text, speaker)) in enumerate(zip(cues, speech, strict=True), 1):
        yield replace(
            recording_entry,
            location=f"{subtitles}, cue {cue_number}",
            text=text,
            speaker=speaker or recording_entry.speaker,
            start_s=cue.start_s,
            end_s=cue.end_s,
            error=cue.error,
            skip_reason=None if text or cue.error else "cue without new spoken words",
        )


def _parse_substation(document: str) -> list[_Cue]:
    try:
        events = pysubs2.SSAFile.from_string(document, "ass").events
    except (ValueError, TypeError, IndexError) as error:
        raise SonantError(f"malformed SubStation subtitles: {error}") from error
    return [
        _Cue(
            event.text, event.start / 1000, event.end / 1000, voices=list(filter(None, [event.name.strip()]))
        )
        for event in sorted(events)
        if len(event.text) > MAX_CUE_CHARACTERS or event.is_text
    ]


def _parse_srt(document: str, is_vtt: bool) -> list[_Cue]:
    timings = list(_TIMING.finditer(document))
    if not timings:
        return []
    is_numbered = document[: timings[0].start()].rstrip().rpartition("\n")[2].strip().isdecimal()
    unit = _detect_fraction_unit([timestamp for timing in timings for timestamp in timing.groups()])
    cues = []
    for timing, next_timing in zip(timings, [*timings[1:], None], strict=True):
        body = document[timing.end() : next_timing.start() if next_timing else None]
        if next_timing:
            body = _strip_next_identifier(body, is_vtt, is_numbered)
        cues.append(cue := _Cue(_NOT_CUE_TEXT.sub("", body) if is_vtt else body))
        try:
            cue.start_s, cue.end_s = (_parse_timestamp(timestamp, unit) for timestamp in timing.groups())
        except SonantError as error:
            cue.error = str(error)
    return cues


def _strip_next_identifier(body: str, is_vtt: bool, is_numbered: bool) -> str:
    """Removes the next cue's number or, in WebVTT, its identifier after a blank line."""
    text, _, last = body.rstrip().rpartition("\n")
    is_identifier = is_vtt and re.search(r"(?:\S[ \t]*\n[ \t]*|\A\n)\n.+\n\Z", body)
    return text if is_identifier or (is_numbered and last.strip().isdecimal()) else body


def _detect_fraction_unit(timestamps: list[str]) -> Literal["decimal", "milliseconds", "ambiguous"]:
    """How a file means fractions of under 3 digits: `3.90` is 3.09 s if its writer pads no integer field."""
    fractions = {match[0] for timestamp in timestamps if (match := _FRACTION.search(timestamp))}
    if max(map(len, fractions), default=0) != 3 or any(re.match(r"0\d", digits) for digits in fractions):
        return "decimal"
    # A writer of decimals with a varying width drops trailing zeros.
    has_trailing_zero = any(re.search(r"\d0$", digits) for digits in fractions)
    is_unpadded = any(map(_UNPADDED_FIELD.search, timestamps))
    return "milliseconds" if has_trailing_zero and is_unpadded else "ambiguous"


def _parse_timestamp(timestamp: str, unit: str) -> float:
    seconds, fraction = parse_seconds(timestamp), _FRACTION.search(timestamp)
    if unit == "decimal" or not fraction or len(fraction[0]) == 3 or not int(fraction[0]):
        return seconds
    if unit == "ambiguous":
        raise SonantError(
            f"ambiguous timestamp: the fraction of {timestamp} may be {fraction[0]:0>3} or "
            f"{fraction[0]:0<3} milliseconds; write it with three digits"
        )
    return parse_seconds(timestamp[: fraction.start()] + fraction[0].zfill(3))


def _unroll_captions(cues: list[_Cue], has_word_times: bool) -> None:
    """Undo rolling captions in place: a cue repeats the previous lines, or overlaps the next cue."""
    pairs = list(pairwise(cue for cue in cues if cue.lines and not cue.error))
    new_texts = [_remove_repeated_lines(before.lines, cue.lines) for before, cue in pairs]
    repeats = [
        (before, cue, text)
        for (before, cue), text in zip(pairs, new_texts, strict=True)
        if text is not None and cue.start_s - before.end_s <= _MAX_ROLLING_GAP_S
    ]
    # Identical cues may be real repetitions, and so may one cue that extends the previous one's line.
    evidence = sum(1 + (cue.lines[0] in before.lines) for before, cue, text in repeats if text)
    if has_word_times or (evidence > 1 and len(repeats) >= len(pairs) / 2):
        for (_, cue), text in zip(pairs, new_texts, strict=True):
            cue.lines = cue.lines if text is None else text.splitlines()
    overlaps = [(before, cue) for before, cue in pairs if before.start_s < cue.start_s < before.end_s]
    if len(overlaps) >= max(2, 0.8 * len(pairs)) and not any(cue.voices for cue in cues):
        for before, cue in overlaps:
            before.end_s = cue.start_s


def _remove_repeated_lines(previous: list[str], lines: list[str]) -> str | None:
    """Return the text of `lines` after the last lines of `previous`, or None if it starts with none."""
    text = "\n".join(lines)
    for first in range(len(previous)):
        repeated = "\n".join(previous[first:])
        if text.startswith(repeated) and _WORD_BOUNDARY.match(text, len(repeated)):
            return text[len(repeated) :].strip()
    return None
