"""Resolves the audio, feature and transcript paths in a manifest."""

# Runs for every entry of every scan, where pathlib is several times slower than os.path.
# ruff: noqa: PTH100, PTH111, PTH112, PTH113, PTH117, PTH118, PTH208

import functools
import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote

from sonant.audio.recording import Recording
from sonant.errors import SonantError
from sonant.utils.paths import AUDIO_SUFFIXES, has_audio_suffix

AUDIO_DIRECTORIES = ("clips", "wavs", "wav", "audio", "audios", "recordings")

LOCAL_FILES_URL = "/data/local-files/?d="  # Label Studio serves a local file at this prefix and its path

_NON_AUDIO_SUFFIXES = (".npy", ".ark", ".zip", ".txt", ".lab")

_MAX_DIRECTORY_LENGTH = 500  # characters; bounds the recursion on a cell that is not a path

_ARCHIVE_MEMBER = re.compile(r"(.+?):(\d{1,18})(?::(\d{1,18}))?")


class PathResolver:
    """Searches the manifest's directory and `AUDIO_DIRECTORIES`, then each ancestor, then the project.

    The search stops at the first level that has files of the requested type: a file with the same name at a
    later level is a different recording.

    If a path's directory exists at no level, the corpus is assumed to have moved, and the path is retried
    near the manifest without its leading components.
    """

    def __init__(self, directory: Path, root: str | None = None) -> None:
        self._directory = str(directory)
        depth = len(Path(os.path.abspath(directory)).parents)
        parents = [
            os.path.normpath(os.path.join(directory, *[".."] * level)) for level in range(1, depth + 1)
        ]
        subdirectories = [root, "", *AUDIO_DIRECTORIES] if root else ["", *AUDIO_DIRECTORIES]
        self._search_levels = [
            [os.path.join(directory, name) for name in subdirectories],
            *([base] for base in (*parents, "")),
        ]
        self._relocation_bases = [self._directory, *parents[:2]]
        self._relocations: dict[str, str] = {}
        self._get_candidate_directories = functools.lru_cache(maxsize=4096)(self._find_candidate_directories)
        self._get_name_index = functools.lru_cache(maxsize=256)(_index_directory)
        self._has_suffixes = functools.lru_cache(maxsize=4096)(self._scan_for_suffixes)
        self.resolve_recording = functools.lru_cache(maxsize=4096)(self._resolve_recording)

    def _resolve_recording(self, audio_path: str) -> Recording:
        """Accepts a path, Kaldi's `archive.ark:offset` or fairseq's `archive.zip:offset:length`."""
        if LOCAL_FILES_URL in audio_path:
            audio_path = unquote(audio_path.partition(LOCAL_FILES_URL)[2], errors="surrogateescape")
        if re.match(r"\w{2,}://", audio_path) and not audio_path.startswith("file://"):
            raise SonantError(f"URLs are not supported: {audio_path}")
        audio_path = audio_path.removeprefix("file://")
        member = _ARCHIVE_MEMBER.fullmatch(audio_path)
        if not member:
            return Recording(self.resolve_file(audio_path))
        if has_audio_suffix(member[1]):
            raise SonantError(f"byte offset in an audio file: {audio_path}; use `start` and `end`")
        if member[3]:
            return Recording(self.resolve_file(member[1]), "slice", int(member[2]), int(member[3]))
        return Recording(self.resolve_file(member[1]), "ark", int(member[2]))

    def resolve_file(self, audio_path: str) -> str:
        """For a missing file, returns the expected path; opening it reports the error."""
        directory, name = os.path.split(audio_path.strip('"').replace("\\", "/"))
        for level in self._get_candidate_directories(directory):
            for candidate in level:
                if os.path.isfile(path := os.path.join(candidate, name)):
                    return path
                if actual := self._match_file(candidate, name):
                    return actual
            suffixes = (name[-4:],) if name.endswith(_NON_AUDIO_SUFFIXES) else AUDIO_SUFFIXES
            if audio_directory := next(
                (base or "." for base in level if self._has_suffixes(base, suffixes)), None
            ):
                return os.path.join(audio_directory, name)
        return os.path.join(self._directory, audio_path)

    def _scan_for_suffixes(self, directory: str, suffixes: tuple[str, ...]) -> bool:
        return any(name.endswith(suffixes) and name[0] != "." for name in self._get_name_index(directory))

    def _match_file(self, directory: str, name: str) -> str | None:
        """Matches `name` ignoring case, Unicode normalisation and a missing audio suffix."""
        names, normalized = self._get_name_index(directory), _normalize_name(name)
        for suffix in ("",) if has_audio_suffix(name) else ("", *AUDIO_SUFFIXES):
            actual = names.get(name + suffix) or names.get(normalized + suffix)
            if actual and os.path.isfile(path := os.path.join(directory, actual)):
                return path
        return None

    def _find_candidate_directories(self, directory: str) -> list[list[str]]:
        """The existing candidates, grouped by search level."""
        expanded = os.path.expanduser(directory)
        levels = [[""]] if os.path.isabs(expanded) else self._search_levels
        for find in _get_existing_directory, self._match_directory:
            found = [[find(os.path.join(base, expanded)) for base in level] for level in levels]
            if any(existing := [[path for path in level if path is not None] for level in found]):
                return list(filter(None, existing))
        return [self._find_relocated_directory(directory)]

    def _match_directory(self, directory: str) -> str | None:
        if os.path.isdir(directory or "."):
            return directory
        parent, name = os.path.split(directory.rstrip("/"))
        if len(parent) > _MAX_DIRECTORY_LENGTH or (matched := self._match_directory(parent)) is None:
            return None
        path = os.path.join(matched, self._get_name_index(matched).get(_normalize_name(name)) or name)
        return path if os.path.isdir(path) else None

    def _find_relocated_directory(self, directory: str) -> list[str]:
        parts = directory.split("/")
        candidates = (
            os.path.join(base, *parts[first:])
            for first in range(1, len(parts))
            for base in self._relocation_bases
        )
        found = next(filter(None, map(self._match_directory, candidates)), self._directory)
        # `anna/1.wav` and `ben/1.wav` must not both resolve to the same `1.wav`.
        return [found] if self._relocations.setdefault(found, directory) == directory else []


def _get_existing_directory(directory: str) -> str | None:
    return directory if os.path.isdir(directory or ".") else None


def _normalize_name(name: str) -> str:
    """Windows and macOS file systems ignore case, and macOS also Unicode normalisation."""
    return unicodedata.normalize("NFC", name).lower()


def _index_directory(directory: str) -> dict[str, str]:
    try:
        names = sorted(os.listdir(directory or "."))
    except OSError:
        return {}
    return {_normalize_name(name): name for name in names} | {name: name for name in names}
