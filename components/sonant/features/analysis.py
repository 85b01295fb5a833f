"""A single decoding pass that yields both the metadata for ingest and the features for featurize."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from sonant.audio.channels import iter_mono_blocks
from sonant.audio.constants import FRAMES_PER_S
from sonant.audio.decoding import AudioStream, decode_audio, resample_blocks
from sonant.audio.fingerprints import find_landmarks
from sonant.audio.recording import Payload
from sonant.features.extraction import is_feature_payload, iter_frame_blocks, read_features
from sonant.features.settings import FeatureSpec


class AudioMetadata(NamedTuple):
    content_hash: str  # of the decoded samples, so identical across lossless containers
    duration_s: float
    sample_rate: int  # 0 for precomputed features
    channels: int
    external_bins: int  # 0 for audio
    landmarks: bytes


class RecordingAnalyzer:
    """Exhaust `iter_frames` if features are needed, then call `compute_metadata`."""

    def __init__(self, payload: Payload, channel: int) -> None:
        self._source = read_features(payload) if is_feature_payload(payload) else decode_audio(payload)
        self._content_hasher = xxhash.xxh3_128()
        self._sample_count = 0
        self._landmarks: list[bytes] = []
        self._blocks = (
            self._analyze_blocks(self._source, channel) if isinstance(self._source, AudioStream) else iter(())
        )

    def iter_frames(self, spec: FeatureSpec) -> Iterator[np.ndarray]:
        if isinstance(self._source, AudioStream):
            return iter_frame_blocks(resample_blocks(self._blocks, self._source.sample_rate), spec)
        return iter([self._source])

    def compute_metadata(self) -> AudioMetadata:
        if not isinstance(self._source, AudioStream):
            frames, bins = self._source.shape
            content_hash = xxhash.xxh3_128_hexdigest(self._source.tobytes())
            return AudioMetadata(content_hash, frames / FRAMES_PER_S, 0, 0, bins, b"")
        collections.deque(self._blocks, maxlen=0)
        rate, channels, _ = self._source
        duration_s, landmarks = self._sample_count / rate, b"".join(self._landmarks)
        return AudioMetadata(self._content_hasher.hexdigest(), duration_s, rate, channels, 0, landmarks)

    def _analyze_blocks(self, audio: AudioStream, channel: int) -> Iterator[np.ndarray]:
        for samples in iter_mono_blocks(map(self._hash_block, audio.blocks), channel):
            self._landmarks.append(find_landmarks(samples, self._sample_count, audio.sample_rate).tobytes())
            self._sample_count += len(samples)
            yield samples

    def _hash_block(self, block: np.ndarray) -> np.ndarray:
        self._content_hasher.update(np.ascontiguousarray(block).data)
        return block
