"""Block-wise audio decoding and resampling, in memory independent of the recording's duration."""

import io
import itertools
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr

from sonant.audio import containers, opus
from sonant.audio.byte_range import read_byte_range
from sonant.audio.channels import iter_mono_blocks
from sonant.audio.constants import SAMPLE_RATE
from sonant.audio.recording import Payload, open_payload
from sonant.errors import SonantError

BLOCK_SAMPLES = 1 << 20

SUPPORTED_SAMPLE_RATES = range(1_000, 768_001)

# MP3 goes to FFmpeg: libsndfile estimates its length from the first frames and stops reading there.
_LIBSNDFILE_MAGIC = (b"RIFF", b"RF64", b"riff", b"fLaC", b"OggS", b"NIST", b"FORM", b".snd", b"caff")

_CHUNK_OR_TAG = re.compile(rb"\0?(?:[\w ]{4}...\0|ID3|TAG|APETAGEX)", re.DOTALL)

_WAV_HEADER = re.compile(rb"RIFF....WAVE", re.DOTALL)

_FLAC_HEADER = re.compile(rb"fLaC[\0\x80]\0\0\x22")  # the marker, and the header of the STREAMINFO block

# The first page of an Ogg logical stream: version 0, the beginning-of-stream flag, granule position 0.
_OGG_FIRST_PAGE = re.compile(rb"OggS\0\x02\0{8}")

_SCAN_WINDOW_BYTES, _MAX_MARKER_BYTES = 16 << 20, 16


class AudioStream(NamedTuple):
    sample_rate: int
    channels: int
    blocks: Iterator[np.ndarray]  # float32 [samples, channels], full scale at 1


def decode_audio(payload: Payload) -> AudioStream:
    """Decode to the sample rate and channel count at the start of the file.

    A corrupt file raises SonantError, either here or while `blocks` is consumed.
    """
    if len(parts := _find_concatenated_files(payload)) < 2:
        return _decode_stream(payload)
    streams = (
        _decode_stream(
            payload[start:end] if isinstance(payload, bytes) else read_byte_range(payload, start, end - start)
        )
        for start, end in parts
    )
    return _join_blocks((stream.sample_rate, block) for stream in streams for block in stream.blocks)


def resample_blocks(
    blocks: Iterable[np.ndarray], rate: int, target_rate: int = SAMPLE_RATE, channels: int | None = None
) -> Iterator[np.ndarray]:
    """Resample `blocks` of shape [samples], or [samples, channels] if `channels` is given."""
    if rate == target_rate:
        yield from blocks
        return
    stream = soxr.ResampleStream(rate, target_rate, channels or 1)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.empty((0, channels) if channels else 0, np.float32), last=True)


def iter_waveform_blocks(payload: Payload, channel: int = -1) -> Iterator[np.ndarray]:
    """Decode `channel` of `payload`, or a downmix if it is -1, to float32 blocks at 16 kHz."""
    audio = decode_audio(payload)
    return resample_blocks(iter_mono_blocks(audio.blocks, channel), audio.sample_rate)


def require_sample_rate(rate: int) -> int:
    if rate not in SUPPORTED_SAMPLE_RATES:
        raise SonantError(f"sample rate of {rate} Hz is outside the supported range of 1 to 768 kHz")
    return rate


def require_finite(samples: np.ndarray) -> np.ndarray:
    if not np.isfinite(samples).all():
        raise SonantError("the audio contains NaN or infinite samples")
    return samples


def _find_concatenated_files(payload: Payload) -> list[tuple[int, int]]:
    """Return the byte range of each part of a chained Ogg file, or of concatenated WAV or FLAC files."""
    with open_payload(payload) as file:
        if (magic := file.read(4)) not in (b"OggS", b"RIFF", b"fLaC"):
            return []
        data = payload if isinstance(payload, bytes) else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    starts = [0]
    if magic == b"RIFF":
        while _WAV_HEADER.match(
            data, end := starts[-1] + 8 + int.from_bytes(data[starts[-1] + 4 : starts[-1] + 8], "little")
        ):
            starts.append(end)
    elif magic == b"fLaC":
        starts += _iter_match_offsets(_FLAC_HEADER, data, 1)
    else:
        pages = itertools.pairwise(_iter_match_offsets(_OGG_FIRST_PAGE, data, 0))
        # The multiplexed streams of one link have adjacent first pages.
        starts += [start for before, start in pages if data.find(b"OggS", before + 1) < start]
    return list(itertools.pairwise([*starts, len(data)]))


def _iter_match_offsets(pattern: re.Pattern[bytes], data: bytes | mmap.mmap, first: int) -> Iterator[int]:
    """Search window by window, releasing mapped pages so that the whole file never becomes resident."""
    for start in range(first, len(data), _SCAN_WINDOW_BYTES):
        end = start + _SCAN_WINDOW_BYTES
        offsets = [match.start() for match in pattern.finditer(data, start, end + _MAX_MARKER_BYTES)]
        yield from (offset for offset in offsets if offset < end)
        if isinstance(data, mmap.mmap):
            data.madvise(mmap.MADV_DONTNEED)


def _decode_stream(payload: Payload) -> AudioStream:
    with open_payload(payload) as file:
        head = file.read(4096)
        overrun = _exceeds_declared_length(head, file)
    is_multiplexed = head.startswith(b"OggS") and len(_OGG_FIRST_PAGE.findall(head)) > 1
    audio = None if overrun or is_multiplexed else _decode_with_libsndfile(payload, head)
    audio = audio or _join_blocks(containers.iter_decoded_blocks(payload, ignore_length=overrun))
    require_sample_rate(audio.sample_rate)
    return audio


def _exceeds_declared_length(head: bytes, file: BinaryIO) -> bool:
    """Whether audio continues past the declared length, at which libsndfile would stop."""
    size = file.seek(0, os.SEEK_END)
    if head.startswith(b"RIFF") and (data := head.find(b"data")) > 0:
        # An interrupted recorder leaves samples, rather than another chunk, after the declared length.
        end = file.seek(data + 8 + int.from_bytes(head[data + 4 : data + 8], "little"))
        return size - end > 1024 and not _CHUNK_OR_TAG.match(file.read(9))
    return False


def _decode_with_libsndfile(payload: Payload, head: bytes) -> AudioStream | None:
    if not head.startswith(_LIBSNDFILE_MAGIC):
        return None
    try:
        file = soundfile.SoundFile(
            io.BytesIO(payload) if isinstance(payload, bytes) else os.fsencode(payload)
        )
    except soundfile.LibsndfileError:
        return None
    # A file written to a pipe declares no length, and only FFmpeg reads it to the end.
    if not 0 < file.frames < 1 << 62:
        file.close()
        return None
    rate, channels, length = file.samplerate, file.channels, file.frames
    header = head[28:]  # the only packet of the first Ogg page
    if file.subtype == "OPUS" and opus.is_supported_header(header) and opus.load_libopus():
        file.close()
        packets = containers.iter_packets(payload)
        blocks = opus.decode_packets(packets, header, rate, channels, length, BLOCK_SAMPLES)
    else:
        blocks = _iter_libsndfile_blocks(file)
    return AudioStream(rate, channels, _check_decoded_length(blocks, length))


def _check_decoded_length(blocks: Iterator[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """Ogg decoders silently skip corrupt pages, which would misalign the audio and its transcript."""
    count = 0
    for block in blocks:
        count += len(block)
        yield block
    if count < 0.98 * length:
        raise SonantError(
            f"undecodable audio: {1 - count / length:.0%} of the samples are missing or corrupt"
        )


def _iter_libsndfile_blocks(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
    # NumPy converts 16-bit samples several times as fast as libsndfile does.
    is_int16 = file.subtype == "PCM_16" and file.format != "FLAC"
    try:
        with file:
            while len(block := file.read(BLOCK_SAMPLES, "int16" if is_int16 else "float32", always_2d=True)):
                yield block * np.float32(2**-15) if is_int16 else require_finite(block)
    except soundfile.LibsndfileError as error:
        raise SonantError(f"undecodable audio: {error.error_string}") from error


def _join_blocks(blocks: Iterator[tuple[int, np.ndarray]]) -> AudioStream:
    """Convert (sample rate, [samples, channels]) blocks to the rate and channel count of the first."""
    if (first := next(blocks, None)) is None:
        raise SonantError("the audio has no samples")
    target_rate, target_channels = first[0], first[1].shape[1]

    def convert_runs() -> Iterator[np.ndarray]:
        runs = itertools.groupby(itertools.chain([first], blocks), lambda item: (item[0], item[1].shape[1]))
        for (rate, channels), run in runs:
            parts = (require_finite(block) for _, block in run)
            if channels != target_channels:
                parts = (np.tile(mono[:, None], target_channels) for mono in iter_mono_blocks(parts))
            yield from resample_blocks(parts, require_sample_rate(rate), target_rate, target_channels)

    return AudioStream(target_rate, target_channels, _concatenate_blocks(convert_runs()))


def _concatenate_blocks(parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    pending, count = [], 0
    for part in parts:
        pending.append(part)
        count += len(part)
        if count >= BLOCK_SAMPLES:
            yield np.concatenate(pending)
            pending, count = [], 0
    if pending:
        yield np.concatenate(pending)
