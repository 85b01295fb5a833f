"""Reads a batch's room impulse responses (RIRs) and noise in the loader, so that `forward` reads no file."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from sonant.audio.constants import HOP_LENGTH
from sonant.augment.rir_noise_files import sample_noise, sample_rir
from sonant.augment.settings import AugmentSettings
from sonant.dataset.batch import AudioBatch, Recordings, SampledAudio
from sonant.dataset.collation import stack_padded
from sonant.utils.padding import get_bucket_length


def collate_with_recordings(
    utterances: Sequence[np.ndarray], seeds: np.ndarray, settings: AugmentSettings | None
) -> AudioBatch:
    audio = AudioBatch.collate(utterances)
    return (
        replace(audio, recordings=load_recordings(seeds, audio.max_length, settings)) if settings else audio
    )


def load_recordings(seeds: np.ndarray, max_length: int, settings: AugmentSettings) -> Recordings | None:
    """An utterance's files depend only on its seed. `max_length` precedes speed perturbation."""
    if not (settings.rooms or settings.noises):
        return None
    min_input_hop = math.floor((1 - settings.speed) * HOP_LENGTH)
    noise_length = get_bucket_length(max_length * HOP_LENGTH // min_input_hop) * HOP_LENGTH
    rirs, noises = {}, {}
    for position, seed in enumerate(seeds):
        room_draw, rir_draw, noise_draw, *segment_draws = np.random.default_rng(seed).random(6).tolist()
        if settings.rooms and room_draw < settings.rooms.probability:
            rirs[position] = sample_rir(settings.rooms.path, rir_draw)
        if settings.noises and noise_draw < settings.noises.probability:
            noises[position] = sample_noise(settings.noises.path, segment_draws, noise_length)
    return Recordings(_collate_samples(rirs), _collate_samples(noises))


def _collate_samples(samples: dict[int, np.ndarray]) -> SampledAudio | None:
    if not samples:
        return None
    length = math.ceil(max(map(len, samples.values())) / HOP_LENGTH) * HOP_LENGTH
    return SampledAudio(torch.tensor(list(samples)), stack_padded(list(samples.values()), length, np.float32))
