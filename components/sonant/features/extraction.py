"""Feature extraction for one recording, identical to the features stored for training."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from tokenize import TokenError

import numpy as np

from sonant.audio.channels import iter_mono_blocks
from sonant.audio.constants import HOP_LENGTH, SAMPLE_RATE
from sonant.audio.decoding import (
    BLOCK_SAMPLES,
    decode_audio,
    iter_waveform_blocks,
    require_finite,
    require_sample_rate,
    resample_blocks,
)
from sonant.audio.recording import Payload, Recording, open_payload, read_first_bytes
from sonant.errors import SonantError
from sonant.features.fbank import count_fbank_frames, iter_fbank_blocks
from sonant.features.settings import FeatureSpec

MAX_CHANNELS = 8  # an array with more is probably a feature matrix
_FLOAT16_MAX = np.finfo(np.float16).max  # float audio may exceed full scale


def iter_frame_blocks(blocks: Iterable[np.ndarray], spec: FeatureSpec) -> Iterator[np.ndarray]:
    """Convert float32 mono blocks to float16 [frames, bins] blocks, dropping a final partial frame."""
    return _iter_waveform_frames(blocks) if spec.kind == "waveform" else iter_fbank_blocks(blocks, spec)


def count_feature_frames(sample_count: int, spec: FeatureSpec) -> int:
    return count_fbank_frames(sample_count) if spec.kind == "fbank" else sample_count // HOP_LENGTH


def _iter_waveform_frames(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    pending = np.empty(0, np.float16)
    for block in blocks:
        pending = np.concatenate([pending, block.clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16)])
        complete, pending = np.split(pending, [len(pending) // HOP_LENGTH * HOP_LENGTH])
        if len(complete):
            yield complete.reshape(-1, HOP_LENGTH)


def load_features(audio: str | Path | bytes | np.ndarray, spec: FeatureSpec) -> np.ndarray:
    """Return float16 [frames, bins] for a path, a file's bytes, or samples at 16 kHz.

    For precomputed features, pass a [frames, bins] array, a `.npy` file or `archive.ark:offset`.
    """
    return np.concatenate([np.empty((0, spec.bins), np.float16), *iter_feature_blocks(audio, spec)])


def iter_feature_blocks(
    audio: str | Path | bytes | np.ndarray, spec: FeatureSpec, rate: int = SAMPLE_RATE, channel: int = -1
) -> Iterator[np.ndarray]:
    """Streaming `load_features`, in bounded memory. `rate` applies only if `audio` is an array.

    `channel` is zero-based; -1 downmixes all channels.
    """
    try:
        source = _load_payload(str(audio)) if isinstance(audio, str | Path) else audio
        if spec.kind == "external":
            if channel > 0:
                raise SonantError(f"channel {channel} was requested, but precomputed features have only one")
            yield _load_precomputed_features(source, spec)
        elif isinstance(source, np.ndarray):
            blocks = iter_mono_blocks(_iter_array_blocks(source), channel)
            yield from iter_frame_blocks(resample_blocks(blocks, require_sample_rate(rate)), spec)
        elif is_feature_payload(source):
            raise SonantError("this model takes audio, but the input is a feature matrix")
        else:
            yield from iter_frame_blocks(iter_waveform_blocks(source, channel), spec)
    except (SonantError, OSError) as error:
        needs_path = isinstance(audio, str | Path) and str(audio) not in str(error)
        raise SonantError(f"{audio!s}: {error}" if needs_path else str(error)) from error


def count_channels(audio: str | Path | bytes | np.ndarray) -> int:
    """Return 1 for features, and for an unreadable input, whose error `iter_feature_blocks` then raises."""
    try:
        source = _load_payload(str(audio)) if isinstance(audio, str | Path) else audio
        if isinstance(source, np.ndarray):
            return max(1, _to_channels_last(source).shape[1])
        return decode_audio(source).channels
    except (SonantError, OSError):
        return 1


def is_feature_payload(payload: Payload) -> bool:
    return read_first_bytes(payload, 6) == b"\x93NUMPY"


def read_features(payload: Payload) -> np.ndarray:
    try:
        with open_payload(payload) as file:
            matrix = np.load(file, allow_pickle=False)
    except (EOFError, MemoryError, SyntaxError, TokenError, ValueError) as error:
        raise SonantError(f"unreadable .npy features: {error}") from error
    return _validate_features(matrix)


def _load_payload(name: str) -> Payload:
    if entry := re.fullmatch(r"(.+\.ark):(\d+)", name):
        return Recording(entry[1], "ark", int(entry[2])).load_payload()
    return Recording(name).load_payload()


def _to_channels_last(samples: np.ndarray) -> np.ndarray:
    """Return a [samples, channels] view. In a 2-D array, the shorter axis is the channel axis."""
    if not (samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)):
        raise SonantError(f"samples must be floats, int16 or int32, not {samples.dtype}")
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > MAX_CHANNELS):
        raise SonantError(f"samples must have at most {MAX_CHANNELS} channels; got shape {samples.shape}")
    channels = np.atleast_2d(samples)
    return channels.T if len(channels) <= channels.shape[1] else channels


def _iter_array_blocks(samples: np.ndarray) -> Iterator[np.ndarray]:
    columns = _to_channels_last(samples)
    full_scale = 1 if samples.dtype.kind == "f" else 256**samples.itemsize / 2
    for first in range(0, len(columns) if columns.size else 0, BLOCK_SAMPLES):
        yield require_finite(columns[first : first + BLOCK_SAMPLES].astype(np.float32) / full_scale)


def _load_precomputed_features(source: Payload | np.ndarray, spec: FeatureSpec) -> np.ndarray:
    if not (source.ndim == 2 if isinstance(source, np.ndarray) else is_feature_payload(source)):
        raise SonantError(
            "this model was trained on precomputed features and cannot take audio; "
            f"pass features from the same extractor, as a .npy file of shape [frames, {spec.bins}]"
        )
    frames = _validate_features(source) if isinstance(source, np.ndarray) else read_features(source)
    if frames.shape[1] != spec.bins:
        raise SonantError(f"this model takes {spec.bins} values per frame; got {frames.shape[1]}")
    return frames


def _validate_features(matrix: np.ndarray) -> np.ndarray:
    if matrix.ndim != 2 or matrix.dtype.kind not in "fi" or not matrix.shape[1]:
        raise SonantError(
            f"features must be a numeric [frames, bins] matrix; got {matrix.dtype} {matrix.shape}"
        )
    if not (np.abs(matrix) <= np.finfo(np.float16).max).all():
        raise SonantError("the features contain NaN or values beyond 65,504, the float16 maximum")
    return np.ascontiguousarray(matrix, np.float16)
