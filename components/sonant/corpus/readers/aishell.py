"""AISHELL: audio under `wav/`, with one transcript file for the corpus."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.readers.transcript_join import iter_audio_entries, join_transcripts
from sonant.corpus.settings import Source
from sonant.utils.paths import walk_directory
from sonant.utils.text_files import read_key_value_lines


def is_aishell(path: Path) -> bool:
    return (path / "wav").is_dir() and bool(_find_transcripts(path))


def read_aishell(path: Path, source: Source) -> Iterator[ManifestEntry]:
    entries = (
        entry
        for directory, names in walk_directory(path / "wav")
        for entry in iter_audio_entries(path, directory, names)
    )
    transcripts = itertools.chain.from_iterable(map(read_key_value_lines, _find_transcripts(path)))
    return join_transcripts(entries, transcripts)


def _find_transcripts(path: Path) -> list[Path]:
    return sorted([*path.glob("*transcript*.txt"), *path.glob("transcript/*transcript*.txt")])
