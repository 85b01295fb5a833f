"""Kaldi data directories."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sonant.audio.constants import FRAMES_PER_S
from sonant.corpus.manifest import ManifestEntry, infer_split
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers.cell_values import CHANNEL_NAMES, get_unit_seconds, parse_time, read_audio_format
from sonant.corpus.readers.columns import fill_entries
from sonant.corpus.readers.kaldi_pipes import resolve_pipe_command
from sonant.corpus.readers.transcript_join import join_transcripts
from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.utils.paths import list_directory
from sonant.utils.text_files import read_key_value_lines

_FRAME_RANGE = re.compile(r"(.+)\[(\d{1,12}):(\d{1,12})\]")

# `utt2lang` and `spk2gender` are read as the columns `lang` and `gender`. The exceptions are derived data.
_ATTRIBUTE_FILE = re.compile(r"(utt|spk)2(?!(?:utt|dur|num_frames|num_samples|uniq)$)(\w+)")

_SIDES = {"A": 0, "1": 0, "B": 1, "2": 1}


def is_kaldi(path: Path) -> bool:
    return (path.is_dir() or path.suffix == ".scp" or path.name == "text") and _get_scp_path(path).is_file()


def read_kaldi(path: Path, source: Source) -> Iterator[ManifestEntry]:
    scp_path = _get_scp_path(path)
    directory, resolver = scp_path.parent, PathResolver(scp_path.parent)
    is_features = scp_path.name.startswith("feats")
    parse_entry = _parse_feats_entry if is_features else _parse_wav_entry
    entries: Iterable[ManifestEntry] = (
        parse_entry(ManifestEntry(location, id), value, resolver)
        for location, id, value in read_key_value_lines(scp_path)
    )
    if not is_features:
        entries = _select_sides(entries, _read_mapping(directory / "reco2file_and_channel"))
    # feats.scp is already per utterance.
    if (directory / "segments").is_file() and not is_features:
        entries = _read_segments(directory / "segments", entries, source.time_unit or "s")
    if (directory / "text").is_file():
        entries = join_transcripts(entries, read_key_value_lines(directory / "text"))
    entries = fill_entries(
        _attach_attributes(entries, directory), source, resolver, ("speaker", "lang", "split", "channel")
    )
    split = None if path.is_dir() else infer_split(directory.name)
    for entry in entries:
        entry.split = entry.split or split
        yield entry


def _attach_attributes(
    entries: Iterable[ManifestEntry], directory: Path
) -> Iterator[tuple[ManifestEntry, dict[str, str]]]:
    tables: dict[str, dict[str, dict[str, str]]] = {"utt": {}, "spk": {}}
    for file in list_directory(directory):
        if match := _ATTRIBUTE_FILE.fullmatch(file.name):
            tables[match[1]][match[2]] = _read_mapping(file)
    for entry in entries:
        record = {name: table[entry.id] for name, table in tables["utt"].items() if entry.id in table}
        speaker = record.get("spk", "")
        yield entry, {name: table.get(speaker, "") for name, table in tables["spk"].items()} | record


def _select_sides(entries: Iterable[ManifestEntry], sides: dict[str, str]) -> Iterator[ManifestEntry]:
    """Applies `reco2file_and_channel` to the multi-channel recordings whose channel no command selects."""
    for entry in entries:
        channel, recording = _SIDES.get(sides.get(entry.id, "-").split()[-1]), entry.recording
        if (
            channel is not None
            and recording
            and recording.channel < 0
            and read_audio_format(recording).channel_count > 1
        ):
            entry.recording = recording._replace(channel=channel)
        yield entry


def _get_scp_path(path: Path) -> Path:
    """Prefers `wav.scp` to `feats.scp`, unless `path` is itself an .scp file."""
    if path.suffix == ".scp":
        return path
    directory = path if path.is_dir() else path.parent
    only_features = (directory / "feats.scp").exists() and not (directory / "wav.scp").exists()
    return directory / ("feats.scp" if only_features else "wav.scp")


def _read_mapping(path: Path) -> dict[str, str]:
    return {id: value for _, id, value in read_key_value_lines(path) if value} if path.is_file() else {}


def _parse_wav_entry(entry: ManifestEntry, value: str, resolver: PathResolver) -> ManifestEntry:
    if value.endswith("|") or value.startswith("|"):
        return resolve_pipe_command(entry, value, resolver)
    return entry.resolve_audio(value, resolver)


def _parse_feats_entry(entry: ManifestEntry, value: str, resolver: PathResolver) -> ManifestEntry:
    if frames := _FRAME_RANGE.fullmatch(value):
        value = frames[1]
        entry.start_s, entry.end_s = int(frames[2]) / FRAMES_PER_S, (int(frames[3]) + 1) / FRAMES_PER_S
    if value.endswith("]"):
        return replace(entry, error="feature column ranges are not supported; copy the features")
    return _parse_wav_entry(entry, value, resolver)


def _read_segments(
    path: Path, entries: Iterable[ManifestEntry], time_unit: str | float
) -> Iterator[ManifestEntry]:
    recordings: dict[str, ManifestEntry] = {}
    for recording in entries:
        if (first := recordings.setdefault(recording.id, recording)) is not recording:
            yield replace(recording, error=f"duplicate id: first used at {first.location}")
    unused = dict(recordings)
    for location, id, value in read_key_value_lines(path):
        fields = value.split()
        unused.pop(fields[0] if fields else "", None)
        try:
            yield _parse_segment(location, id, fields, recordings, time_unit)
        except SonantError as error:
            yield ManifestEntry(location, id, error=str(error))
    for recording in unused.values():
        yield ManifestEntry(recording.location, recording.id, skip_reason="recording has no segments")


def _parse_segment(
    location: str, id: str, fields: list[str], recordings: dict[str, ManifestEntry], time_unit: str | float
) -> ManifestEntry:
    channels = [int(name) if name.isdecimal() else CHANNEL_NAMES.get(name.lower()) for name in fields[3:]]
    if len(fields) not in (3, 4) or None in channels:
        raise SonantError("malformed segment: expected `id recording start end [channel]`")
    name, start, end = fields[:3]
    if name not in recordings:
        raise SonantError(f"missing audio: no recording has the id {name}")
    entry = replace(recordings[name], location=location, id=id)
    unit_s = get_unit_seconds(time_unit, lambda: read_audio_format(entry.recording).sample_rate)
    entry.start_s, entry.end_s = parse_time(start, unit_s) or 0.0, parse_time(end, unit_s)
    if channels and entry.recording and entry.recording.channel < 0:
        entry.recording = entry.recording._replace(channel=channels[0] or 0)
    return entry
