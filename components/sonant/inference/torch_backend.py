"""PyTorch inference backend. Peak memory is bounded by the batch and chunk sizes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import torch

from sonant.dataset.collation import pad_features
from sonant.decoding.greedy import pack_path
from sonant.inference.backend import (
    ALL_OUTPUTS,
    BatchExecutor,
    InferenceBackend,
    OutputRequest,
    UtteranceEmissions,
)
from sonant.inference.batching import concatenate_emissions, group_by_recording, run_batched_inference
from sonant.inference.chunk_merging import trim_overlaps
from sonant.inference.chunking import MAX_CHUNK_FRAMES, split_into_chunks
from sonant.inference.quantization import MIN_LOW_PRECISION_WIDTH
from sonant.models.asr_model import AsrNetwork, CtcNetwork
from sonant.utils.device import get_free_gpu_bytes

# An estimate of the peak activations per 10 ms frame. wav2vec 2.0's convolutions need the most, in float32.
GPU_BYTES_PER_FRAME = 400_000

# The rest is left for fragmentation and for other processes.
GPU_MEMORY_FRACTION = 0.5

# Larger batches only add padding and latency.
MAX_GPU_BATCH_FRAMES = 48_000

CPU_BATCH_FRAMES = 3000

# A wide encoder's matmuls saturate a core at this many rows; larger batches would only add padding.
WIDE_CPU_BATCH_OUTPUT_FRAMES = 256


Output = TypeVar("Output")


class TorchExecutor(BatchExecutor):
    def __init__(self, network: AsrNetwork, threaded: bool = True) -> None:
        self.device = network.device
        self.thread_count = (torch.get_num_threads() if self.device.type == "cpu" else 1) if threaded else 0
        linears = (module for module in network.modules() if isinstance(module, torch.nn.Linear))
        self.uses_bfloat16 = any(linear.weight.dtype == torch.bfloat16 for linear in linears)

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, torch.bfloat16) if self.uses_bfloat16 else nullcontext()

    def select_batch_frames(self, cpu_batch_frames: int) -> int:
        """On a GPU, the batch size follows its free memory."""
        if self.device.type == "cpu":
            return cpu_batch_frames
        frames = int(GPU_MEMORY_FRACTION * get_free_gpu_bytes(self.device) / GPU_BYTES_PER_FRAME)
        return min(max(frames, MAX_CHUNK_FRAMES), MAX_GPU_BATCH_FRAMES)

    def run_within_memory(
        self, function: Callable[[Sequence[np.ndarray]], list[Output]], batch: Sequence[np.ndarray]
    ) -> list[Output]:
        """If `batch` runs out of memory, halve it, and the batches that are formed later."""
        try:
            return function(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
        self.max_batch_frames = min(self.max_batch_frames, len(batch) * max(map(len, batch)) // 2)
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return [output for half in halves for output in self.run_within_memory(function, half)]

    def initialize_thread(self, intra_op_threads: int = 1) -> None:
        """One batch per core is faster than intra-op parallelism."""
        torch.set_num_threads(intra_op_threads)

    @contextmanager
    def open_thread_pool(self) -> Iterator[ThreadPoolExecutor]:
        thread_count = torch.get_num_threads()
        try:
            with super().open_thread_pool() as pool:
                yield pool
        finally:
            torch.set_num_threads(thread_count)  # otherwise later threads would inherit 1


class TorchBackend(TorchExecutor, InferenceBackend):
    def __init__(self, network: CtcNetwork, threaded: bool = True) -> None:
        super().__init__(network, threaded)
        self.network, self.spec, self.stride = network, network.encoder.spec, network.encoder.stride
        is_wide = network.encoder.max_width >= MIN_LOW_PRECISION_WIDTH
        cpu_batch_frames = WIDE_CPU_BATCH_OUTPUT_FRAMES * self.stride if is_wide else CPU_BATCH_FRAMES
        self.max_batch_frames = self.select_batch_frames(cpu_batch_frames)

    def run_batch(
        self, batch: Sequence[np.ndarray], request: OutputRequest = ALL_OUTPUTS
    ) -> list[UtteranceEmissions]:
        return self.run_within_memory(partial(self._run_network, request=request), batch)

    def select_outputs(
        self, request: OutputRequest
    ) -> Callable[[list[np.ndarray]], list[UtteranceEmissions]]:
        return partial(self.run_batch, request=request)

    @torch.no_grad()
    def _run_network(self, batch: Sequence[np.ndarray], request: OutputRequest) -> list[UtteranceEmissions]:
        with self.autocast():
            tokens, phones, lengths, hidden = self.network(*pad_features(batch, self.device))
        parts = [
            (x if is_requested else x.new_empty(*x.shape[:2], 0)).cpu().float().numpy()
            for x, is_requested in zip((tokens, phones, hidden), request, strict=True)
        ]
        if not request.log_probs:
            log_probs, ids = tokens.max(2)
            parts[0] = pack_path(ids.cpu().numpy(), log_probs.cpu().numpy())
        return [UtteranceEmissions(*(part[i, :n] for part in parts)) for i, n in enumerate(lengths.tolist())]


def compute_emissions(
    network: CtcNetwork, utterances: Sequence[np.ndarray]
) -> Iterator[tuple[int, UtteranceEmissions]]:
    """Yield each utterance's index and emissions for all frames (no VAD). Runs in the calling thread.

    `hidden` has no columns unless the network has an attention decoder.
    """
    # An empty utterance would produce no chunk, so it becomes one frame, which yields no output frames.
    nonempty = (x if len(x) else np.zeros((1, x.shape[1]), x.dtype) for x in utterances)
    stream = chain.from_iterable(
        split_into_chunks(index, [features]) for index, features in enumerate(nonempty)
    )
    backend, request = TorchBackend(network, threaded=False), OutputRequest(hidden=bool(network.decoder))
    for index, chunks in group_by_recording(trim_overlaps(run_batched_inference(backend, stream, request))):
        yield index, concatenate_emissions(chunks)
