"""Separates the spoken words of subtitle cues from markup, sound descriptions and speaker labels."""

import html
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pysubs2

_ENTITY = re.compile(r"&(?:amp;)?(#?\w+;)")  # converters often escape an entity twice
_VOICE = re.compile(r"<v(?:\.[^\s<>]+)?\s+([^<>]+)>")
_RUBY_TEXT = re.compile(r"<r(?:tc?|p)\b[^<>]*>(?:(?!</?r(?:uby|b|p|tc?)\b).)*", re.IGNORECASE)
_LINE_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
_TAG = re.compile(
    r"</?(?:[bcipsuv]|em|font|lang|r[bpt]|rtc|ruby|span|strong)(?:[\s.][^<>]*)?>|<[\d:.]+>|\x1b\[[\d;]*m",
    re.IGNORECASE,
)

_BRACKETED_LABEL = re.compile(r"^([-> ]*)\[([^\[\]\n]+)\](?=:)", re.MULTILINE)
_SOUND_OR_MUSIC = re.compile(
    r"\[[^\[\]]*\]|［[^［］]*］|【[^【】]*】|^[-> ]*\*[^*\n]+\*$|[♩-♬🎵🎶]\ufe0f?|^#+ | #+$", re.MULTILINE
)
_PARENTHESES = re.compile(r"[(（]([^()（）]*)[)）]")
# Words that occur in speech, and not in descriptions of sounds.
_SPEECH_WORD = re.compile(r"(?i)\b(?:i|if|me|my|okay|or|plus|sorry|we|yes|you|your)\b")
_SONG_TITLE = re.compile(r"(?i)\bplay(?:s|ing)$")
_MID_SENTENCE = re.compile(r"[\w,]\s*\Z")

# `>>` or a dialogue dash, which is not a minus sign.
_TURN_MARKER = re.compile(r">>+\s*|(?:^|(?<=[.?!…] ))[-‐–—]+(?![-\d])\s*")
_LABEL = re.compile(r"([^\W\d_][\w .,'’&@#-]{0,60}?) ?(?::(?: |$)|：)")
_MAX_LABEL_WORDS = 5
_NAME_PARTICLES = frozenset(("al", "bin", "da", "de", "del", "der", "di", "du", "la", "le", "van", "von"))
# Spoken words that commonly precede a colon.
_HEADING = re.compile(
    r"(?i)(?:answer|chapter|example|first|lesson|listen|look|note|number|okay|part|question|remember|rule"
    r"|second|step|third|tip|warning)(?: \w+)?|and|but|no|now|so|then|well|yes|.+ (?:asked|said|says|wrote)"
)
# A phrase in title case that is a name only if it recurs, as `The Chair` may.
_PHRASE = re.compile(r"(?:A|And|At|Breaking|But|By|Dear|For|From|In|My|On|Our|The|Then|This|To) ")


class CueText(NamedTuple):
    text: str
    speaker: str | None  # None if the cue names none, or has several


class _Fragment(NamedTuple):
    """A line of a cue, or the part of a line that follows a turn marker."""

    text: str
    has_marker: bool
    label: re.Match[str] | None  # a candidate `Name: ` prefix


def strip_markup(body: str) -> tuple[list[str], list[str]]:
    """Return the non-blank lines of a cue, and the names in its WebVTT voice tags."""
    body = _ENTITY.sub(lambda entity: html.unescape(f"&{entity[1]}"), body)
    text = _TAG.sub("", _RUBY_TEXT.sub("", _LINE_BREAK.sub("\n", body)))
    lines = (" ".join(line.split()) for line in pysubs2.SSAEvent(text=text).plaintext.split("\n"))
    return list(filter(None, lines)), [voice.strip() for voice in _VOICE.findall(body)]


def extract_speech(cues: Sequence[tuple[list[str], list[str]]]) -> list[CueText]:
    """Convert the (lines, voices) of all cues of a file, since a `Name: ` label is recognised in context."""
    fragments = [_split_fragments(lines) for lines, _ in cues]
    speakers = _find_speaker_labels([cue for cue in fragments if cue])
    results = []
    for cue, (_, voices) in zip(fragments, cues, strict=True):
        parts: list[str] = []
        turns: list[str | None] = [*voices]
        for text, has_marker, label in cue:
            if label and label[1] in speakers:
                text = text[label.end() :]
                turns += [] if voices else [label[1]]
            elif not voices and (has_marker or not parts):
                turns.append(None)
            parts.append(text)
        results.append(CueText(" ".join(" ".join(parts).split()), turns[0] if len({*turns}) == 1 else None))
    return results


def _split_fragments(lines: list[str]) -> list[_Fragment]:
    text = _SOUND_OR_MUSIC.sub(" ", _BRACKETED_LABEL.sub(r"\1\2", "\n".join(lines)))
    fragments: list[_Fragment] = []
    for line in _PARENTHESES.sub(_replace_parentheses, text).split("\n"):
        for index, part in enumerate(map(str.strip, _TURN_MARKER.split(" ".join(line.split())))):
            if any(map(str.isalnum, part)):
                is_wrapped = not index and fragments and _MID_SENTENCE.search(fragments[-1].text)
                label = _LABEL.match(part)
                if label and is_wrapped and not (label[1].isupper() or fragments[0].label):
                    label = None
                fragments.append(_Fragment(part, index > 0, label))
    return fragments


def _replace_parentheses(match: re.Match[str]) -> str:
    """Parentheses describe a sound, unless they hold speech, or a number or aside inside a sentence."""
    if _SPEECH_WORD.search(match[1]) and not _SONG_TITLE.search(match[1]):
        return match[0]
    is_aside = re.search(r"\d", match[1]) or (len(match[1].split()) > 2 and not match[1].isupper())
    before = match.string[max(0, match.start() - 3) : match.start()]
    return match[0] if is_aside and _MID_SENTENCE.search(before) else " " * match[0].startswith("(")


def _find_speaker_labels(cues: list[list[_Fragment]]) -> set[str]:
    """Select the candidate labels that are speakers, rather than spoken words such as `He said: `."""
    candidates = [
        (fragment, fragment.label[1])
        for cue in cues
        for fragment in cue
        if fragment.label
        and len(fragment.label[1].split()) <= _MAX_LABEL_WORDS
        and not _HEADING.fullmatch(fragment.label[1])
    ]
    counts = Counter(label for _, label in candidates)
    # Meeting software labels every cue, with names in any case or script.
    if len(cues) > 1 and sum(bool(cue[0].label) for cue in cues) >= 0.8 * len(cues):
        return set(counts)
    is_dialogue = len(candidates) > len(cues) / 2
    is_cased = any(cue[0].text[0].isupper() for cue in cues if not cue[0].label)
    return {
        label
        for fragment, label in candidates
        if all(
            word[0].isupper() or word[0] in "#0123456789" or word in _NAME_PARTICLES for word in label.split()
        )
        and (
            is_dialogue
            or counts[label] > 1
            or fragment.has_marker
            or _is_standalone_name(label, fragment.text, is_cased)
        )
    }


def _is_standalone_name(label: str, text: str, is_cased: bool) -> bool:
    """Whether a `label` that starts only one `text` is a name: `JOHN: Go`, but not `New York: a city`."""
    continues_sentence = is_cased and text[len(label) :].lstrip(" :：")[:1].islower()
    is_name = label.isupper() or (" " in label and not _PHRASE.match(label))
    return is_name and not continues_sentence and not text.isupper()
