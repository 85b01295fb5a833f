"""Lhotse manifests: cuts, or recordings with or without supervisions."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from sonant.audio.constants import FRAMES_PER_S
from sonant.corpus.manifest import ManifestEntry, parse_seconds
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers.columns import fill_entries, flatten_record
from sonant.corpus.readers.json_manifest import is_json, read_json_records
from sonant.corpus.readers.kaldi_pipes import resolve_pipe_command
from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.utils.text_files import read_head

Record = dict[str, Any]

# An entry, and the fields of its supervision and cut that are read as columns.
_Row = tuple[ManifestEntry, Record]


def is_lhotse(path: Path) -> bool:
    return is_json(path) and bool(_detect_manifest_kind(path))


def has_supervisions_manifest(path: Path) -> bool:
    return "recordings" in path.name and _find_paired_manifest(path, "recordings", "supervisions") is not None


def read_lhotse(path: Path, source: Source) -> Iterator[ManifestEntry]:
    resolver = PathResolver(path.parent)
    rows = ((entry, flatten_record(record, source)) for entry, record in _read_rows(path, resolver))
    return iter(fill_entries(rows, source, resolver, ("speaker", "lang", "split")))


def _read_rows(path: Path, resolver: PathResolver) -> Iterator[_Row]:
    kind = _detect_manifest_kind(path)
    if kind == "recordings" and (supervisions := _find_paired_manifest(path, "recordings", "supervisions")):
        return _read_supervisions(path, supervisions, resolver)
    if kind == "recordings":
        return _read_entries(
            path, lambda entry, record: [(_attach_recording(entry, record, None, resolver), {})]
        )
    if kind == "supervisions":
        if not (recordings := _find_paired_manifest(path, "supervisions", "recordings")):
            raise SonantError(
                f"{path} needs a recordings manifest: the same filename with `recordings` for `supervisions`"
            )
        return _read_supervisions(recordings, path, resolver)
    return _read_entries(path, lambda entry, record: _parse_cut(entry, record, resolver))


def _detect_manifest_kind(path: Path) -> str | None:
    head = read_head(path)
    keys = set(re.findall(r'"(\w{1,40})"\s*:', head))
    if "audio_filepath" in keys:
        return None
    if "supervisions" in keys or "tracks" in keys:
        return "cuts"
    if {"sources", "channels"} <= keys:
        return "recordings"
    return "supervisions" if {"recording_id", "start", "duration"} <= keys and "audio" not in keys else None


def _find_paired_manifest(path: Path, kind: str, paired_kind: str) -> Path | None:
    stem = re.sub(r"\.jsonl?(\.gz)?$", "", path.name).replace(kind, paired_kind)
    files = (path.with_name(stem + suffix) for suffix in (".jsonl.gz", ".jsonl", ".json.gz", ".json"))
    return next(filter(Path.is_file, files), None) if kind in path.name else None


def _read_entries(path: Path, parse_record: Callable[[ManifestEntry, Record], list[_Row]]) -> Iterator[_Row]:
    for location, record in read_json_records(path):
        if isinstance(record, str):
            yield ManifestEntry(location, error=record), {}
            continue
        entry = ManifestEntry(location, str(record.get("id") or ""))
        try:
            yield from parse_record(entry, record)
        except SonantError as error:
            yield replace(entry, error=str(error)), {}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            yield replace(entry, error=f"not a Lhotse record: {error!r}"), {}


def _read_supervisions(recordings: Path, supervisions: Path, resolver: PathResolver) -> Iterator[_Row]:
    records: dict[str, Record] = {}
    unused: dict[str, ManifestEntry] = {}

    def index_recording(entry: ManifestEntry, record: Record) -> list[_Row]:
        if records.setdefault(entry.id, record) is not record:
            raise SonantError(f"duplicate id: first used at {unused[entry.id].location}")
        unused[entry.id] = entry
        return []

    def parse_supervision(entry: ManifestEntry, supervision: Record) -> list[_Row]:
        if (recording_id := supervision["recording_id"]) not in records:
            raise SonantError(f"missing audio: no recording has the id {recording_id}")
        unused.pop(recording_id, None)
        entry = _attach_recording(entry, records[recording_id], supervision.get("channel"), resolver)
        return [_attach_supervision(entry, supervision)]

    yield from _read_entries(recordings, index_recording)
    yield from _read_entries(supervisions, parse_supervision)
    yield from (
        (replace(entry, skip_reason="recording has no supervisions"), {}) for entry in unused.values()
    )


def _parse_cut(entry: ManifestEntry, cut: Record, resolver: PathResolver) -> list[_Row]:
    if cut.get("type") in ("MixedCut", "PaddingCut") or "tracks" in cut:
        raise SonantError("mixed and padded cuts are not supported; save their audio with Lhotse")
    entry = replace(entry, start_s=parse_seconds(cut["start"]))
    entry.end_s = entry.start_s + parse_seconds(cut["duration"])

    def attach_input(channel: Any) -> ManifestEntry:
        if "recording" in cut:
            return _attach_recording(entry, cut["recording"], channel, resolver)
        return _attach_features(entry, cut["features"], resolver)

    supervised = [
        _attach_supervision(attach_input(supervision.get("channel", cut.get("channel"))), supervision)
        for supervision in cut.get("supervisions", ())
    ]
    rows = supervised or [(attach_input(cut.get("channel")), {})]
    return [(entry, dict(cut.get("custom") or {}) | record) for entry, record in rows]


def _attach_supervision(entry: ManifestEntry, supervision: Record) -> _Row:
    """A supervision's start is relative to its cut."""
    start_s = entry.start_s + parse_seconds(supervision["start"])
    text = None if supervision.get("text") is None else str(supervision["text"]).strip()
    entry = replace(entry, id=str(supervision["id"]), text=text)
    entry.start_s, entry.end_s = round(start_s, 9), start_s + parse_seconds(supervision["duration"])
    columns = {key: supervision[key] for key in ("speaker", "language", "gender") if key in supervision}
    return entry, dict(supervision.get("custom") or {}) | columns


def _attach_recording(
    entry: ManifestEntry, recording: Record, channel: Any, resolver: PathResolver
) -> ManifestEntry:
    if transforms := {transform["name"] for transform in recording.get("transforms") or ()} - {"Resample"}:
        raise SonantError(f"transformed audio: {', '.join(sorted(transforms))}; save its audio with Lhotse")
    sources = recording["sources"]
    channels = channel if isinstance(channel, list) else [channel]
    if channel is None:
        channels = [index for source in sources for index in source["channels"]]
    source = next((source for source in sources if set(channels) <= set(source["channels"])), None)
    if source is None or 1 < len(channels) < len(source["channels"]):
        raise SonantError(f"unsupported channel selection: {', '.join(channels)}")
    if source["type"] == "command":
        entry = resolve_pipe_command(entry, source["source"], resolver)
    elif source["type"] in ("file", "url"):
        entry = replace(entry).resolve_audio(source["source"], resolver)
    else:
        raise SonantError(f"unsupported audio source type: {source['type']}")
    if entry.recording and len(channels) < len(source["channels"]):
        entry.recording = entry.recording._replace(channel=source["channels"].index(channels[0]))
    return entry


def _attach_features(entry: ManifestEntry, features: Record, resolver: PathResolver) -> ManifestEntry:
    if (
        features["storage_type"] != "numpy_files"
        or parse_seconds(features["frame_shift"]) != 1 / FRAMES_PER_S
    ):
        raise SonantError("unsupported features: expected numpy_files with a 10 ms frame shift")
    offset_s = parse_seconds(features["start"])
    entry = replace(entry, start_s=entry.start_s - offset_s, end_s=(entry.end_s or 0) - offset_s)
    return entry.resolve_audio(f"{features['storage_path']}/{features['storage_key']}", resolver)
