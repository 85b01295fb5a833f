"""PyTorch backend of Whisper's encoder-decoder."""

from collections.abc import Sequence

import numpy as np

from sonant.dataset.collation import pad_features
from sonant.decoding.generation import Generation, GenerationRequest
from sonant.decoding.whisper_search import WhisperSearch
from sonant.inference.generation_engine import GenerationBackend
from sonant.inference.torch_backend import TorchExecutor
from sonant.models.whisper.network import WhisperModel

# A decoding step reads all of the decoder's weights, whatever the batch size.
CPU_BATCH_FRAMES = 6000

# Bounds the key-value cache, which holds the padding of every row.
MAX_BATCH_SIZE, MAX_UNPOOLED_BATCH_SIZE = 64, 8


class WhisperBackend(TorchExecutor, GenerationBackend):
    def __init__(self, model: WhisperModel, pools_padding: bool = True) -> None:
        """Without `pools_padding`, the encoder of `model` is changed to compute the full 30 s window."""
        super().__init__(model.network)
        if not pools_padding:
            model.network.encoder.disable_pooling()
        self.search, self.tokens, config = WhisperSearch(model), model.tokens, model.network.config
        self.is_multilingual, self.max_positions = config.is_multilingual, config.max_target_positions
        self.max_batch_frames = self.select_batch_frames(CPU_BATCH_FRAMES)
        self.max_batch_size = MAX_BATCH_SIZE if pools_padding else MAX_UNPOOLED_BATCH_SIZE

    def generate(self, batch: Sequence[np.ndarray], request: GenerationRequest) -> list[Generation]:
        def run_search(chunks: Sequence[np.ndarray]) -> list[Generation]:
            return self.search.generate(*pad_features(chunks, self.device), request)

        generations = []
        with self.autocast():
            for first in range(0, len(batch), self.max_batch_size):
                generations += self.run_within_memory(run_search, batch[first : first + self.max_batch_size])
        return generations
