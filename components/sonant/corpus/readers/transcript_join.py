"""Joins transcripts to audio by utterance id, for the Kaldi, LibriSpeech, AISHELL and Sphinx readers."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from sonant.audio.recording import Recording
from sonant.corpus.manifest import ManifestEntry, infer_split
from sonant.utils.paths import get_stem, has_audio_suffix


def join_transcripts(
    entries: Iterable[ManifestEntry], transcripts: Iterable[tuple[str, str, str]]
) -> Iterator[ManifestEntry]:
    """Joins `(location, id, text)` transcripts to entries by id. Unmatched transcripts become errors."""
    texts: dict[str, tuple[str, str]] = {}
    for location, id, text in transcripts:
        if id in texts:
            yield ManifestEntry(location, id, error=f"duplicate id: first transcript at {texts[id][0]}")
        else:
            texts[id] = location, text
    unused = dict.fromkeys(texts)
    for entry in entries:
        unused.pop(entry.id, None)
        entry.text = texts[entry.id][1] if entry.id in texts else ""
        entry.text_error = None if entry.id in texts else "no transcript has this id"
        yield entry
    for id in unused:
        yield ManifestEntry(
            texts[id][0], id, text=texts[id][1], error="missing audio: no recording has this id"
        )


def iter_audio_entries(root: Path, directory: Path, names: list[str]) -> Iterator[ManifestEntry]:
    split = infer_split(*directory.relative_to(root).parts)
    speaker = None if directory.name == "wav" or infer_split(directory.name) else directory.name
    for name in filter(has_audio_suffix, names):
        file = f"{directory}/{name}"
        yield ManifestEntry(file, get_stem(name), Recording(file), speaker=speaker, split=split)
