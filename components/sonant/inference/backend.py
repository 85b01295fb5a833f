"""The interface of the PyTorch and ONNX inference backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from sonant.features.settings import FeatureSpec


class UtteranceEmissions(NamedTuple):
    """Token log probs, phone log probs and encoder output, each float32 [frames, dimension]."""

    tokens: np.ndarray
    phones: np.ndarray
    hidden: np.ndarray


EMPTY_EMISSIONS = UtteranceEmissions(*np.empty((3, 0, 1), np.float32))


class OutputRequest(NamedTuple):
    """The emissions to copy from the device. A backend may return the others too, or give them no columns."""

    log_probs: bool = True
    """If False, `tokens` may be only the best path, as `decoding.greedy.pack_path` returns it."""
    phones: bool = True
    hidden: bool = True


ALL_OUTPUTS = OutputRequest()


class BatchExecutor:
    """The batch size and the threads with which a backend runs chunks."""

    max_batch_frames: int
    """In 10 ms frames, including padding. 0 means a batch size of 1."""
    thread_count = 1
    """Concurrent batches. 0 runs them in the calling thread."""

    def initialize_thread(self, intra_op_threads: int = 1) -> None:
        """Called in a worker thread before its first batch, and to change `intra_op_threads`."""

    @contextmanager
    def open_thread_pool(self) -> Iterator[ThreadPoolExecutor]:
        pool = ThreadPoolExecutor(self.thread_count, initializer=self.initialize_thread)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


class InferenceBackend(BatchExecutor, ABC):
    spec: FeatureSpec
    stride: int

    @abstractmethod
    def run_batch(self, batch: Sequence[np.ndarray]) -> list[UtteranceEmissions]: ...

    def select_outputs(
        self, request: OutputRequest
    ) -> Callable[[list[np.ndarray]], list[UtteranceEmissions]]:
        """Return a form of `run_batch` that may omit what `request` does not name."""
        return self.run_batch
