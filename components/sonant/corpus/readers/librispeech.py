"""LibriSpeech: chapter directories of audio files, each with a `.trans.txt`."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.readers.transcript_join import iter_audio_entries, join_transcripts
from sonant.corpus.settings import Source
from sonant.utils.paths import walk_directory
from sonant.utils.text_files import read_key_value_lines


def is_librispeech(path: Path) -> bool:
    first_directories = itertools.islice(walk_directory(path), 50) if path.is_dir() else ()
    return any(name.endswith(".trans.txt") for _, names in first_directories for name in names)


def read_librispeech(path: Path, source: Source) -> Iterator[ManifestEntry]:
    for directory, names in walk_directory(path):
        transcript_files = [directory / name for name in names if name.endswith(".trans.txt")]
        entries = iter_audio_entries(path, directory, names)
        transcripts = itertools.chain.from_iterable(map(read_key_value_lines, transcript_files))
        for entry in join_transcripts(entries, transcripts):
            entry.speaker = entry.id.partition("-")[0]
            yield entry
