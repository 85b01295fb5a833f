"""A persistent cache of the output of an encoder's frozen layers, for training and inference on a CPU."""

import json
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from sonant.dataset.collation import pad_features
from sonant.dataset.sampler import batch_by_max_frames
from sonant.inference.quantization import convert_encoder_precision, resolve_precision
from sonant.models.asr_model import AsrNetwork
from sonant.models.encoder import Encoder, FeatureTransform
from sonant.models.wav2vec2.encoder import mask_embeddings
from sonant.utils.array_cache import ArrayCache
from sonant.utils.console import create_progress_bar
from sonant.utils.modules import copy_module
from sonant.utils.padding import compute_masked_mean, instance_norm, make_non_pad_mask

BATCH_FRAMES = 2000

# Disk space that the cache leaves for later stages, which each write the model and a copy in DVC's cache.
RESERVED_MODEL_COPIES = 6

_CPU = torch.device("cpu")


class FrozenLayerCache:
    """Maps an utterance's features to the float32 output of the first `layer_count` layers of `encoder`.

    The layers run in inference precision, so the upper layers train on the input that they get when deployed.
    """

    def __init__(
        self,
        encoder: Encoder,
        layer_count: int,
        root: Path,
        averaged_count: int = 1,
        device: torch.device = _CPU,
    ) -> None:
        """With `averaged_count` above 1, outputs are the mean of that many instance-normalised layers."""
        model_bytes = sum(parameter.nbytes for parameter in encoder.parameters())
        self._averaged_count, self._device = averaged_count, device
        self._lower = copy_module(encoder, share_parameters=False).eval()
        self._lower.freeze_layers(layer_count)
        del self._lower.blocks.layers[layer_count:]
        self._precision = resolve_precision(encoder, device, "auto")
        key = _hash_frozen_layers(self._lower, encoder.get_config(), self._precision)
        key += f"-mean-{averaged_count}" if averaged_count > 1 else ""
        self.entries = ArrayCache(root / key, RESERVED_MODEL_COPIES * model_bytes)
        self._conversion_lock, self._is_converted, self._is_bypassed = threading.Lock(), False, False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies of a `CachedEncoder` share one cache."""
        return self

    def get_outputs(self, utterances: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return [frames, width] for each utterance. Missing entries are computed in one batch and stored."""
        if self._is_bypassed:
            return self.compute_outputs(utterances)
        keys = list(map(hash_features, utterances))
        outputs = {key: output for key in keys if (output := self.entries.load(key)) is not None}
        if missing := {key: x for key, x in zip(keys, utterances, strict=True) if key not in outputs}:
            for key, output in zip(missing, self.compute_outputs(list(missing.values())), strict=True):
                self.entries.save(key, output)
                outputs[key] = output
        return [outputs[key] for key in keys]

    @torch.no_grad()
    def compute_outputs(self, utterances: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._conversion_lock:  # deferred, because a run that only has hits need not quantize
            if not self._is_converted:
                convert_encoder_precision(self._lower.to(self._device), self._device, self._precision)
                self._is_converted = True
        blocks = self._lower.blocks
        first_index = len(blocks.layers) - self._averaged_count
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._precision == "bfloat16"):
            x, valid = self._lower.pre_encode(*pad_features(utterances, self._device))
            x = blocks.add_positions(x, valid)
            outputs = [blocks.forward_layers(x, valid, slice(first_index + 1))[0]]
            for index in range(first_index + 1, len(blocks.layers)):
                outputs.append(blocks.forward_layers(outputs[-1], valid, slice(index, index + 1))[0])
        x = _average_normalized(outputs, valid) if len(outputs) > 1 else outputs[0].float()
        return [frames[frame_mask].numpy() for frames, frame_mask in zip(x.cpu(), valid.cpu(), strict=True)]

    def select_missing(self, utterances: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the distinct utterances that have no entry."""
        return [x for key, x in {hash_features(x): x for x in utterances}.items() if key not in self.entries]

    def fill(self, utterances: Sequence[np.ndarray]) -> None:
        """Compute the missing entries, with one batch per core."""
        missing, thread_count = self.select_missing(utterances), torch.get_num_threads()
        lengths = np.array(list(map(len, missing)), int)
        batches = batch_by_max_frames(np.argsort(lengths, kind="stable"), lengths, BATCH_FRAMES)

        def fill_batch(indices: np.ndarray) -> None:
            if self.entries.is_writable:
                self.get_outputs([missing[index] for index in indices])

        pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
        try:
            with create_progress_bar() as bar:
                list(bar.track(pool.map(fill_batch, batches), len(batches), description="Frozen layers"))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)

    @contextmanager
    def bypass(self) -> Iterator[None]:
        """Neither read nor write entries within the context, so that timings include the frozen layers."""
        self._is_bypassed = True
        try:
            yield
        finally:
            self._is_bypassed = False


class CachedEncoder(Encoder):
    """Replaces the encoder `full`, and shares its upper layers' parameters. `pre_encode` reads `cache`."""

    def __init__(self, full: Encoder, layer_count: int, root: Path) -> None:
        super().__init__()
        self.cache = FrozenLayerCache(full, layer_count, root)
        self.spec, self.width, self.stride = full.spec, full.width, full.stride
        self.head_layer_count, self._max_width = full.head_layer_count, full.max_width
        # A bound method, not the module, so that checkpoints exclude the frozen parameters.
        self.get_output_lengths = full.get_output_lengths  # type: ignore[method-assign]
        self.blocks = copy_module(full.blocks, share_parameters=True)
        del self.blocks.layers[:layer_count]
        self.blocks.add_positions = lambda x, valid: x  # type: ignore[method-assign]
        self.training = full.training

    @property
    def max_width(self) -> int:
        return self._max_width

    def get_config(self) -> dict[str, Any]:
        raise TypeError("CachedEncoder cannot be saved; save the full encoder")

    def pre_encode(
        self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None
    ) -> tuple[Tensor, Tensor]:
        """`features` must not be perturbed, since their bytes are the cache key."""
        utterances = [x[:length] for x, length in zip(features.numpy(), lengths.tolist(), strict=True)]
        x, lengths = pad_features(self.cache.get_outputs(utterances), _CPU)
        x = x[:, : max(1, int(lengths.max()))]
        valid = make_non_pad_mask(lengths, x.shape[1])
        if mask:  # masks set values to zero, which must be their mean
            mean = compute_masked_mean(x, valid)
            x = mask_embeddings(x - mean, lengths, self.stride, mask) + mean
        return x, valid


@contextmanager
def cache_frozen_layers(network: AsrNetwork, layer_count: int, root: Path) -> Iterator[FrozenLayerCache]:
    """Within the context, `network` reads the output of its first `layer_count` layers from under `root`."""
    full, cached = network.encoder, CachedEncoder(network.encoder, layer_count, root)
    network.encoder = cached
    try:
        yield cached.cache
    finally:
        network.encoder = full


def prune_caches(root: Path, current: FrozenLayerCache | None) -> None:
    """Delete the entries of all weights but those of `current`. No other process may be writing."""
    for directory in root.glob("*/"):
        if current and directory == current.entries.directory:
            current.entries.delete_temporary_files()
        else:
            shutil.rmtree(directory, ignore_errors=True)


def _average_normalized(outputs: list[Tensor], valid: Tensor) -> Tensor:
    """An output that is wider than the last holds consecutive frames side by side, which are averaged."""
    pooled = (x.float().unflatten(2, (-1, outputs[-1].shape[2])).mean(2) for x in outputs)
    return torch.stack([instance_norm(x, valid) for x in pooled]).mean(0)


def hash_features(features: np.ndarray) -> str:
    """Return an utterance's key in `FrozenLayerCache.entries`."""
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(features, np.float32).data)


def _hash_frozen_layers(lower: Encoder, config: dict[str, Any], precision: str) -> str:
    # Dropout differs between a pretrained checkpoint and its fine-tuned model, and frozen layers have none.
    without_dropout = json.loads(
        json.dumps(config), object_hook=lambda values: {k: v for k, v in values.items() if "drop" not in k}
    )
    versions = [  # None for a package that is not installed, as when Sonant runs from its source directory
        next((distribution.version for distribution in metadata.distributions(name=name)), None)
        for name in ("sonant", "torch", "transformers")
    ]
    hasher = xxhash.xxh3_128(json.dumps([without_dropout, precision, versions], sort_keys=True).encode())
    for name, tensor in lower.state_dict(keep_vars=True).items():
        if not tensor.requires_grad:
            hasher.update(name.encode())
            hasher.update(tensor.contiguous().numpy().data)
    return hasher.hexdigest()
