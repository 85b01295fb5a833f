"""Demuxing and decoding with FFmpeg: track selection, and alignment to the container's clock."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sonant.audio.recording import Payload, open_payload
from sonant.errors import SonantError

MAX_GAP_HOURS = 6  # in total per file, since a corrupt timestamp could otherwise yield years of silence

# These store timestamps. For the other formats, FFmpeg only estimates them from the packet sizes.
_TIMESTAMPED_FORMATS = ("asf", "avi", "flv", "matroska", "mov", "mpeg", "mpegts", "mxf", "ogg", "rm", "wtv")

# Playlist formats are excluded: FFmpeg would open the files and URLs that they list.
_FORMAT_WHITELIST = (
    *_TIMESTAMPED_FORMATS,
    *("aac", "ac3", "aiff", "amr", "ape", "au", "caf", "dts", "dv", "eac3", "flac", "mp3", "mpc", "mpc8"),
    *("nistsphere", "shn", "tta", "voc", "w64", "wav", "wv"),
)

_START_TOLERANCE_S = 0.01
_DRIFT_TOLERANCE_S = 0.1  # exceeds the rounding and jitter of timestamps
_CLOCK_RESET_S = 10  # in a format that allows discontinuities, a longer jump is not a gap; as in FFmpeg

_FRAME_SAMPLES = 1 << 15

_CORRUPT_MESSAGE = "undecodable audio: the file is corrupt or is not audio"


def iter_packets(payload: Payload) -> Iterator[bytes]:
    with _open_track(payload) as track:
        yield from map(bytes, track.container.demux(track))


def exceeds_duration(payload: Payload, limit_s: float) -> bool:
    """Whether the audio is certain to be longer than `limit_s`, without decoding it."""
    with contextlib.suppress(SonantError), _open_track(payload) as track:
        # The duration in a header may be only an estimate, so the packets must confirm it.
        if (track.container.duration or math.inf) / 1e6 > limit_s:
            durations = (packet.duration or 0 for packet in track.container.demux(track))
            limit = (limit_s + _DRIFT_TOLERANCE_S) / track.time_base
            return any(total > limit for total in itertools.accumulate(durations))
    return False


def iter_decoded_blocks(payload: Payload, ignore_length: bool) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (sample rate, float32 [samples, channels]); the rate and channel count may change between blocks.

    A late start and gaps between timestamps are filled with silence.
    """
    import av

    with _open_track(payload, ignore_length=str(int(ignore_length))) as track:
        aligned = _align_to_clock(_decode_valid_packets(track), track.container)
        filled_s = 0.0
        for (total_gap_s, rate, channel_count, *_), run in itertools.groupby(aligned, _get_run_key):
            if total_gap_s > MAX_GAP_HOURS * 3600:
                raise SonantError(f"undecodable audio: timestamp gaps exceed the limit of {MAX_GAP_HOURS} h")
            gap_samples, filled_s = round((total_gap_s - filled_s) * rate), total_gap_s
            for start in range(0, gap_samples, _FRAME_SAMPLES):
                yield rate, np.zeros((min(_FRAME_SAMPLES, gap_samples - start), channel_count), np.float32)
            to_float = av.AudioResampler("fltp", frame_size=_FRAME_SAMPLES)
            for frame in itertools.chain((frame for _, frame in run), [None]):
                for converted in to_float.resample(frame):
                    yield rate, converted.to_ndarray().T


def _get_run_key(aligned_frame: tuple[float, Any]) -> tuple[float, int, int, str, str]:
    """Equal for contiguous frames of one format, which one `AudioResampler` can convert."""
    total_gap_s, frame = aligned_frame
    layout = frame.layout
    return total_gap_s, frame.sample_rate, layout.nb_channels, layout.name, frame.format.name


@contextlib.contextmanager
def _open_track(payload: Payload, **options: str) -> Iterator[Any]:
    """Open the default audio track, or the first if none is flagged as the default."""
    import av  # slow to import, and many corpora never need it

    options |= {"format_whitelist": ",".join(_FORMAT_WHITELIST), "protocol_whitelist": "none"}
    try:
        with (
            open_payload(payload) as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise SonantError("undecodable audio: the file has no audio track")
            default = av.stream.Disposition.default
            yield max(container.streams.audio, key=lambda track: default in track.disposition)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise SonantError(_CORRUPT_MESSAGE) from error


def _decode_valid_packets(track: Any) -> Iterator[Any]:
    """Skip a few invalid packets: tags inside or after an MP3 stream look like corrupt packets."""
    import av

    valid_count = invalid_count = 0
    for packet in track.container.demux(track):
        try:
            yield from packet.decode()
            valid_count += 1
        except av.InvalidDataError:
            invalid_count += 1
    if invalid_count > min(valid_count // 10, 2 + valid_count // 200):
        raise SonantError(_CORRUPT_MESSAGE)


def _align_to_clock(frames: Iterable[Any], container: Any) -> Iterator[tuple[float, Any]]:
    """Yield each frame with the total duration of the gaps before it, in seconds.

    Time zero is the start of the earliest stream in a video, and the first sample otherwise. In a video,
    frames are dropped where the samples run ahead of their timestamps, as after lossless concatenation.
    """
    import av

    is_timestamped = container.format.name.partition(",")[0] in _TIMESTAMPED_FORMATS
    is_video = any(av.stream.Disposition.attached_pic not in s.disposition for s in container.streams.video)
    max_gap_s = _CLOCK_RESET_S if container.format.flags & av.format.Flags.ts_discont.value else math.inf
    total_gap_s = expected_s = 0.0
    previous_s = None
    for frame in frames:
        if is_timestamped and (time_s := frame.time) is not None:
            offset_s, is_first = time_s - expected_s, previous_s is None
            is_reset = previous_s is None or time_s < previous_s or offset_s > max_gap_s
            previous_s = time_s
            if is_first and is_video and container.start_time is not None:
                delay_s = time_s - container.start_time / av.time_base
                total_gap_s = delay_s if delay_s > _START_TOLERANCE_S else 0.0
            if is_reset:
                expected_s = time_s
            elif offset_s > _DRIFT_TOLERANCE_S:
                total_gap_s, expected_s = total_gap_s + offset_s, time_s
            elif offset_s < -_DRIFT_TOLERANCE_S and is_video:
                continue
        expected_s += frame.samples / frame.sample_rate
        yield total_gap_s, frame
