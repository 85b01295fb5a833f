"""Encodes utterances as MP3 data URLs for the report."""

import base64
import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile

from sonant.audio.channels import to_mono
from sonant.audio.constants import SAMPLE_RATE
from sonant.audio.decoding import decode_audio, resample_blocks
from sonant.audio.recording import Recording
from sonant.errors import SonantError

MAX_DURATION_S = 25

# MP3 at 24 kbit/s, which every browser plays.
_ENCODING: dict[str, Any] = {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.89}


def build_audio_data_urls(audio_table: Path, ids: Collection[str]) -> dict[str, str]:
    """Maps utterance ids to `data:` URLs, skipping unreadable audio and precomputed features."""
    urls: dict[str, str] = {}
    rows = pd.read_parquet(audio_table, filters=[("id", "in", list(ids))]) if ids else pd.DataFrame()
    for row in rows.to_dict("records"):
        recording = Recording(*(row[name] for name in Recording._fields))
        try:
            samples = _read_segment(recording, row["start_s"], min(row["duration_s"], MAX_DURATION_S))
        except (SonantError, OSError):
            continue
        if len(samples):
            urls[row["id"]] = f"data:audio/mpeg;base64,{base64.b64encode(_encode_mp3(samples)).decode()}"
    return urls


def _read_segment(recording: Recording, start_s: float, duration_s: float) -> np.ndarray:
    audio, parts = decode_audio(recording.load_payload()), [np.empty(0, np.float32)]
    start, end = round(start_s * audio.sample_rate), round((start_s + duration_s) * audio.sample_rate)
    for block in audio.blocks:
        if start < len(block):
            parts.append(to_mono(block[max(start, 0) : end], recording.channel))
        start, end = start - len(block), end - len(block)
        if end <= 0:
            break
    return np.concatenate([parts[0], *resample_blocks(parts[1:], audio.sample_rate)])


def _encode_mp3(samples: np.ndarray) -> bytes:
    """Peak-normalises with a limited gain, so that all utterances play at a similar level."""
    file = io.BytesIO()
    soundfile.write(file, samples * 0.8 / max(np.abs(samples).max(), 0.02), SAMPLE_RATE, **_ENCODING)
    return file.getvalue()
