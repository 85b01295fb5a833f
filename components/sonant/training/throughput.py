"""Timing and memory metrics. They differ between runs, so they are reported but not stored in the history."""

import resource
import sys
import time
from collections.abc import Iterator

import torch

from sonant.dataset.loader import StepData
from sonant.dataset.sampler import StepSampler


class ThroughputMeter:
    def __init__(self, sampler: StepSampler, device: torch.device) -> None:
        self.sampler, self.device = sampler, device
        self._reset()

    def track_steps(self, steps: Iterator[StepData]) -> Iterator[StepData]:
        self._reset()
        requested_at = time.perf_counter()
        for step_data in steps:
            self.wait_s += time.perf_counter() - requested_at
            self.audio_s += self.sampler.get_audio_seconds(step_data.indices)
            yield step_data
            requested_at = time.perf_counter()

    def pop_metrics(self) -> dict[str, float]:
        """Since the previous call. Audio is summed over all ranks; the others are this rank's."""
        elapsed_s = time.perf_counter() - self.started_at
        metrics = {
            "audio_s_per_s": self.audio_s / elapsed_s,
            "data_wait_fraction": self.wait_s / elapsed_s,
            "peak_memory_gb": self._get_peak_bytes() / 1e9,
        }
        self._reset()
        return metrics

    def _reset(self) -> None:
        self.started_at, self.audio_s, self.wait_s = time.perf_counter(), 0.0, 0.0

    def _get_peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
