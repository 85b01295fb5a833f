"""File name predicates and directory traversal."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from sonant.errors import SonantError
from sonant.utils.console import log_message

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".sph", ".wv1", ".aac", ".aif", ".aiff"),
    *(".amr", ".au", ".caf", ".m4b", ".mka", ".mp4", ".oga", ".w64", ".webm", ".wma", ".wv"),
    *(".3g2", ".3gp", ".aifc", ".ape", ".m4v", ".mkv", ".mov", ".mp2", ".shn", ".wmv"),
    *(".3ga", ".3gpp", ".ac3", ".asf", ".avi", ".awb", ".bwf", ".divx", ".dts", ".dv", ".eac3", ".f4v"),
    *(".flv", ".m2t", ".m2ts", ".m4r", ".mpc", ".mpeg", ".mpg", ".mpga", ".mts", ".mxf", ".ogv", ".qt"),
    *(".rf64", ".rm", ".rmvb", ".snd", ".spx", ".ts", ".tta", ".vob", ".voc", ".wave", ".weba", ".wtv"),
)

_AUDIO_NAME = re.compile(
    rf"[^\s.]({'|'.join(map(re.escape, AUDIO_SUFFIXES))}|\.npy|\.zip:|\.ark:)\b", re.IGNORECASE
)


def has_audio_suffix(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def is_readme_or_license(name: str) -> bool:
    return name.lower().startswith(("readme", "license", "licence"))


def has_audio_reference(text: str) -> bool:
    return bool(_AUDIO_NAME.search(text))


def log_skipped_files(directory: Path, names: Iterable[str]) -> None:
    """Report how many files of `directory` were not read, by extension."""
    if counts := Counter(Path(name).suffix.lower() or "no extension" for name in names):
        listed = ", ".join(f"{suffix} ×{count:,}" for suffix, count in counts.most_common(10))
        log_message(f"Skipped {counts.total():,} non-audio file(s) in {directory}: {listed}")


def get_stem(name: str) -> str:
    return os.path.splitext(name.replace("\\", "/").rpartition("/")[2])[0]  # noqa: PTH122 (pathlib is slower)


def walk_directory(
    root: Path, depth: float = math.inf, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory and its file names, sorted. Follows symlinks once and skips hidden names."""
    visited = set()
    for directory, subdirectories, names in os.walk(
        root, followlinks=True, onerror=on_error or _raise_read_error
    ):
        real_path = os.path.realpath(directory)
        at_max_depth = len(Path(directory).parts) - len(root.parts) >= depth
        subdirectories[:] = (
            [] if real_path in visited or at_max_depth else sorted(filter(_is_visible, subdirectories))
        )
        if "dvc.yaml" in names:  # a project inside its corpus must not ingest its own outputs
            subdirectories[:] = [name for name in subdirectories if name not in ("artifacts", "results")]
        if real_path not in visited:
            visited.add(real_path)
            yield Path(directory), sorted(filter(_is_visible, names))


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted visible entries of `directory`, or [] if it is not a directory."""
    return (
        sorted(path for path in directory.iterdir() if _is_visible(path.name)) if directory.is_dir() else []
    )


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "~$"))


def _raise_read_error(error: OSError) -> None:
    raise SonantError(f"cannot read {error.filename}: {error.strerror}")
