"""Corpus format detection. A new format needs a reader, a `FormatName` and a `FORMATS` entry."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from sonant.corpus.languages import get_translation_lang
from sonant.corpus.manifest import ManifestEntry, infer_split
from sonant.corpus.readers import (
    aishell,
    audio_directory,
    csv_manifest,
    fairseq,
    json_manifest,
    kaldi,
    label_studio,
    lhotse,
    librispeech,
    ljspeech,
    parquet,
    plain_text,
    sidecars,
    sphinx,
    spreadsheet,
)
from sonant.corpus.readers.selection import apply_reviews
from sonant.corpus.settings import FormatName, Source, Split
from sonant.corpus.transcript_conflicts import is_same_text
from sonant.errors import SonantError
from sonant.utils.paths import get_stem, has_audio_suffix, walk_directory
from sonant.utils.text_files import get_uncompressed_suffix

_TABLE_SUFFIXES = (*csv_manifest.TABLE_SUFFIXES, *spreadsheet.SPREADSHEET_SUFFIXES)

_MANIFEST_SUFFIXES = (*_TABLE_SUFFIXES, *json_manifest.JSON_SUFFIXES, ".parquet", ".txt")

_MAX_MANIFEST_DEPTH = 3

_CONVERSION_HINTS = {
    ".numbers": "export it as .xlsx or UTF-8 CSV",
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz"], "extract it first"),
}


class CorpusFormat(NamedTuple):
    matches: Callable[[Path], bool]
    read: Callable[[Path, Source], Iterator[ManifestEntry]]
    is_manifest: bool = True  # False for a format that scans a directory's contents


def _find_manifests(root: Path) -> Iterator[tuple[Path, CorpusFormat]]:
    """Yields the manifests and corpus directories under `root`."""
    matched: set[Path] = set()
    for directory, names in walk_directory(root, _MAX_MANIFEST_DEPTH):
        if not matched.isdisjoint(directory.parents):
            continue
        if format := _match_manifest_format(directory):
            matched.add(directory)
            yield directory, format
            continue
        for path in _list_candidate_manifests(directory, names):
            suffix = get_uncompressed_suffix(path)
            if suffix not in _MANIFEST_SUFFIXES or lhotse.has_supervisions_manifest(path):
                continue
            if format := _match_manifest_format(path):
                yield path, format


def _list_candidate_manifests(directory: Path, names: list[str]) -> list[Path]:
    """The files that are neither audio nor sidecars of audio."""
    others = [name for name in names if not has_audio_suffix(name)]
    stems = sidecars.get_audio_stems(names) if others else set()
    return [directory / name for name in others if get_stem(name) not in stems]


def _match_manifest_format(path: Path) -> CorpusFormat | None:
    return next((format for format in FORMATS.values() if format.is_manifest and format.matches(path)), None)


def _has_manifests(path: Path) -> bool:
    """Sidecar transcripts take precedence over manifests without text, such as duration lists."""
    if not path.is_dir() or not any(_find_manifests(path)):
        return False
    if not audio_directory.has_sidecar_transcripts(path):
        return True
    try:
        return any(entry.text for entry in _read_manifests(path, Source(path=path)))
    except SonantError:
        return True  # it may need a column map, which reading it reports


def _read_manifests(root: Path, source: Source) -> Iterator[ManifestEntry]:
    """Reads held-out manifests first, so that a segment listed in several is never assigned to train."""
    manifests = [
        (infer_split(*path.relative_to(root).parts), path, format) for path, format in _find_manifests(root)
    ]
    manifests.sort(key=lambda manifest: ("test", "dev", "train", None).index(manifest[0]))
    first_by_key: dict[tuple, tuple[Path, ManifestEntry]] = {}
    path_by_id: dict[str, Path] = {}
    for split, path, format in manifests:
        for entry in apply_reviews(format.read(path, source), path):
            entry.split = entry.split or split or _infer_hugging_face_split(path, entry)
            key = entry.span, get_translation_lang(entry, source)
            first_path, first = first_by_key.setdefault(key, (path, entry))
            if entry.recording and first_path != path:
                _skip_duplicate(entry, first, source)
            elif entry.id and path_by_id.setdefault(entry.id, path) != path:
                entry.id = f"{path.relative_to(root)}/{entry.id}"
            yield entry


def _skip_duplicate(entry: ManifestEntry, first: ManifestEntry, source: Source) -> None:
    if source.use == "all" and entry.text and first.text and not is_same_text(entry.text, first.text):
        raise SonantError(
            f"{first.location} and {entry.location} give different transcripts for the same audio. List "
            "each manifest as its own source; the later source's transcript is then used"
        )
    if entry.text and not first.text:
        first.text, first.text_error = entry.text, None
    entry.skip_reason = f"duplicate entry: first listed at {first.location}"


def _infer_hugging_face_split(manifest: Path, entry: ManifestEntry) -> Split | None:
    """One `metadata` file may cover several directories named after splits."""
    if manifest.stem != "metadata" or not entry.recording:
        return None
    directory = Path(entry.recording.path).parent
    return (
        infer_split(*directory.relative_to(manifest.parent).parts)
        if directory.is_relative_to(manifest.parent)
        else None
    )


# Detection uses the first format that matches.
FORMATS: dict[FormatName, CorpusFormat] = {
    "kaldi": CorpusFormat(kaldi.is_kaldi, kaldi.read_kaldi),
    "commonvoice": CorpusFormat(csv_manifest.is_common_voice, csv_manifest.read_common_voice),
    "sphinx": CorpusFormat(sphinx.is_sphinx, sphinx.read_sphinx),
    "aishell": CorpusFormat(aishell.is_aishell, aishell.read_aishell),
    "librispeech": CorpusFormat(librispeech.is_librispeech, librispeech.read_librispeech),
    "ljspeech": CorpusFormat(ljspeech.is_ljspeech, ljspeech.read_ljspeech),
    "lhotse": CorpusFormat(lhotse.is_lhotse, lhotse.read_lhotse),
    "labelstudio": CorpusFormat(label_studio.is_label_studio, label_studio.read_label_studio),
    "nemo": CorpusFormat(json_manifest.is_nemo, json_manifest.read_nemo),
    "wav2vec": CorpusFormat(fairseq.is_wav2vec, fairseq.read_wav2vec),
    "table": CorpusFormat(csv_manifest.is_table, csv_manifest.read_table),
    "parquet": CorpusFormat(parquet.is_parquet, parquet.read_parquet),
    "manifests": CorpusFormat(_has_manifests, _read_manifests, is_manifest=False),
    "audio": CorpusFormat(
        audio_directory.is_audio_directory, audio_directory.read_audio_directory, is_manifest=False
    ),
    "text": CorpusFormat(plain_text.is_text, plain_text.read_text, is_manifest=False),
}


def detect_format(path: Path) -> FormatName:
    _check_exists(path)
    for name, format in FORMATS.items():
        if format.matches(path):
            return name
    # These readers accept a column map, and report which column is missing.
    if path.is_file() and get_uncompressed_suffix(path) in _TABLE_SUFFIXES:
        return "table"
    if json_manifest.is_json(path):
        return "nemo"
    hint = _CONVERSION_HINTS.get(
        get_uncompressed_suffix(path), f"set its format to one of {', '.join(FORMATS)}"
    )
    raise SonantError(f"cannot detect the corpus format of {path}; {hint}")


def resolve_format(source: Source) -> FormatName:
    _check_exists(source.path)
    return source.format or detect_format(source.path)


def read_source(source: Source, format: FormatName) -> Iterator[ManifestEntry]:
    return apply_reviews(FORMATS[format].read(source.path, source), source.path)


def _check_exists(path: Path) -> None:
    if not path.is_file() and not path.is_dir():
        raise SonantError(f"no such file or directory: {path}")
