"""Default source names and entry ids."""

import os
from collections import defaultdict
from pathlib import Path

from sonant.corpus.manifest import ManifestEntry, infer_split
from sonant.corpus.settings import Source, Split
from sonant.utils.paths import get_stem, list_directory


def assign_source_names(sources: list[Source]) -> dict[str, Source]:
    """Test sources are named last, so that adding one renames no other source."""
    used_names = {source.name for source in sources if source.name}
    names = {
        index: source.name or make_unique_name(get_basename(source.path), used_names)
        for index, source in sorted(enumerate(sources), key=lambda item: item[1].split == "test")
    }
    return {names[index]: source for index, source in enumerate(sources)}


def get_basename(path: Path) -> str:
    """The last path component, after resolving `.` and `..`."""
    return Path(os.path.normpath(path.absolute())).name


def infer_split_from_path(path: Path) -> Split | None:
    """The split in the basename, or in a manifest's directory name if that has a train sibling."""
    if (split := infer_split(get_basename(path))) or path.is_dir():
        return split
    directory = Path(os.path.normpath(path.absolute())).parent
    if (split := infer_split(directory.name)) and any(
        infer_split(sibling.name) == "train" and sibling.is_dir()
        for sibling in list_directory(directory.parent)
    ):
        return split
    return None


def make_unique_name(base_name: str, used_names: set[str]) -> str:
    """Returns `base_name`, with a numeric suffix if it is in `used_names`, and adds it there."""
    name, suffix = base_name, 1
    while name in used_names:
        suffix += 1
        name = f"{base_name}-{suffix}"
    used_names.add(name)
    return name


def assign_missing_ids(entries: list[ManifestEntry]) -> None:
    """An id is the file's stem (a relative path if stems collide), plus offset, channel and time span."""
    without_id = [entry for entry in entries if not entry.id]
    names = _get_short_names({entry.recording.path for entry in without_id if entry.recording})
    # Only the test file is renamed in a collision with one, so that training ids do not depend on test data.
    names |= _get_short_names(
        {entry.recording.path for entry in without_id if entry.recording and entry.split != "test"}
    )
    prefix_length = _get_common_directory_length(
        [entry.location for entry in without_id if not entry.recording]
    )
    for entry in without_id:
        if not entry.recording:
            entry.id = entry.location[prefix_length:]
            continue
        entry.id = names[entry.recording.path]
        if entry.recording.container != "file":
            entry.id += f"-{entry.recording.offset}"
        if entry.recording.channel >= 0:
            entry.id += f"-channel{entry.recording.channel + 1}"
    spans_by_id = defaultdict(set)
    for entry in without_id:
        spans_by_id[entry.id].add((entry.start_s, entry.end_s))
    for entry in without_id:
        if len(spans_by_id[entry.id]) > 1 or entry.start_s:
            entry.id += f"-{entry.start_s * 1000:07.0f}-" + (
                f"{entry.end_s * 1000:07.0f}" if entry.end_s else "end"
            )


def _get_common_directory_length(paths: list[str]) -> int:
    return os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071


def _get_short_names(paths: set[str]) -> dict[str, str]:
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[get_stem(path)].append(path)
    names = {}
    for stem, same_stem in by_stem.items():
        prefix_length = _get_common_directory_length(same_stem) if len(same_stem) > 1 else 0
        names.update({path: path[prefix_length:] if len(same_stem) > 1 else stem for path in same_stem})
    return names
