"""fairseq wav2vec manifests: a TSV of audio files, with transcripts in a .wrd or .ltr file."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.utils.text_files import get_uncompressed_suffix, read_head, read_lines

_HEAD_PATTERN = re.compile(r"\s*[^\t\n]+\t*\n\s*[^\t\n]+\t\d+[ \t]*(\n|$)")


def is_wav2vec(path: Path) -> bool:
    return (
        get_uncompressed_suffix(path) == ".tsv"
        and path.is_file()
        and bool(_HEAD_PATTERN.match(read_head(path)))
    )


def read_wav2vec(path: Path, source: Source) -> Iterator[ManifestEntry]:
    """The first line is the audio root directory. Transcripts are matched to the other lines by index."""
    lines = list(read_lines(path))
    texts = _read_transcripts(path, len(lines) - 1)
    resolver = PathResolver(path.parent)
    for (line_number, line), text in zip(lines[1:], texts, strict=False):
        name = line.partition("\t")[0].strip()
        root = "" if name.startswith("/") else f"{lines[0][1].strip()}/"
        yield ManifestEntry(f"{path}:{line_number}", text=text).resolve_audio(root + name, resolver)


def _read_transcripts(path: Path, expected_count: int) -> Iterator[str | None]:
    label_file = next(filter(Path.is_file, map(path.with_suffix, (".wrd", ".ltr"))), None)
    if label_file is None:
        return itertools.repeat(None)
    lines = [line.strip() for _, line in read_lines(label_file, keep_blank=True)]
    if len(lines) < expected_count or any(lines[expected_count:]):
        lines = list(filter(None, lines))
        if len(lines) != expected_count:
            raise SonantError(
                f"{label_file} has {len(lines):,} transcripts for the {expected_count:,} recordings of {path}"
            )
    if label_file.suffix == ".ltr":
        return (line.replace(" ", "").replace("|", " ").strip() for line in lines)
    return iter(lines)
