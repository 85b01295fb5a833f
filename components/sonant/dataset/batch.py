"""Typed batches: collated on the host, then moved to the device without a synchronisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sonant.dataset.collation import stack_padded
from sonant.utils.padding import get_bucket_length

IGNORE_INDEX = -100

WILDCARD = -1
"""A CTC label that matches any frames, for any duration."""

# Sharing a tensor between processes passes a file descriptor, which is slower than copying a small one.
MAX_PICKLED_BYTES = 1 << 22


class _PickledTensor:
    """Unpickles as a tensor. Unlike a tensor, multiprocessing pickles it by value."""

    def __init__(self, tensor: Tensor) -> None:
        self.array = tensor.numpy()

    def __reduce__(self) -> tuple[Callable[[np.ndarray], Tensor], tuple[np.ndarray]]:
        return torch.from_numpy, (self.array,)


@dataclass(frozen=True)
class Batch:
    """Subclass fields are tensors, nested batches, or host values such as counts."""

    def to(self, device: torch.device) -> Self:
        """Stored float16 features become float32 after the transfer, which halves its size."""

        def move_tensor(tensor: Tensor) -> Tensor:
            moved = tensor.to(device, non_blocking=True)
            return moved.float() if moved.dtype == torch.float16 else moved

        return self._map_tensors(move_tensor)

    def pin_memory(self) -> Self:
        """Called by `DataLoader`."""
        return self._map_tensors(Tensor.pin_memory)

    def prepare_for_pickling(self) -> Self:
        """Return a batch that a loader process sends efficiently. It is usable only after unpickling."""
        return self._map_tensors(lambda x: _PickledTensor(x) if x.nbytes <= MAX_PICKLED_BYTES else x)

    def _map_tensors(self, function: Callable[[Tensor], object]) -> Self:
        mapped = {
            name: function(value) if isinstance(value, Tensor) else value._map_tensors(function)
            for name, value in vars(self).items()
            if isinstance(value, Tensor | Batch)
        }
        return replace(self, **mapped)


@dataclass(frozen=True)
class FillerBatch(Batch):
    """Runs with a loss weight of 0, so that a rank without examples joins the collectives of FSDP."""

    batch: Batch


@dataclass(frozen=True)
class SampledAudio(Batch):
    positions: Tensor
    """The position in the batch of the utterance that each row of `samples` augments."""
    samples: Tensor
    """[rows, samples], zero-padded to a whole number of frames."""


@dataclass(frozen=True)
class Recordings(Batch):
    """A field is None if no utterance of the batch was selected for that augmentation."""

    rirs: SampledAudio | None
    noises: SampledAudio | None


@dataclass(frozen=True)
class AudioBatch(Batch):
    features: Tensor
    """[batch, frames, bins], zero-padded to a bucket length."""
    lengths: Tensor
    max_length: int
    recordings: Recordings | None = None
    """Set if `augment.rooms` or `augment.noises` is."""

    @classmethod
    def collate(cls, utterances: Sequence[np.ndarray]) -> Self:
        lengths = [len(features) for features in utterances]
        features = stack_padded(utterances, get_bucket_length(max(lengths)))
        return cls(features, torch.tensor(lengths), max(lengths))


@dataclass(frozen=True)
class LabelBatch(Batch):
    """CTC labels."""

    ids: Tensor
    """[batch, length], zero-padded."""
    lengths: Tensor
    token_count: int
    has_wildcards: bool

    @classmethod
    def collate(cls, labels: Sequence[np.ndarray]) -> Self:
        lengths = [len(label) for label in labels]
        ids = stack_padded(labels, max(1, *lengths), np.int64)
        return cls(ids, torch.tensor(lengths), sum(lengths), bool((ids.numpy() == WILDCARD).any()))

    def repeat(self, count: int) -> Self:
        ids, lengths = self.ids.repeat(count, 1), self.lengths.repeat(count)
        return replace(self, ids=ids, lengths=lengths, token_count=self.token_count * count)


@dataclass(frozen=True)
class TeacherForcingBatch(Batch):
    """Decoder inputs and their next-token targets, both [batch, length]."""

    inputs: Tensor
    targets: Tensor
    """`IGNORE_INDEX` on prompts and padding."""
    target_count: int | Tensor

    @classmethod
    def collate(cls, labels: Sequence[np.ndarray], prompts: Sequence[Sequence[int]], eos_id: int) -> Self:
        pairs = list(zip(prompts, labels, strict=True))
        inputs = [np.concatenate([prompt, label]) for prompt, label in pairs]
        targets = [
            np.concatenate([[IGNORE_INDEX] * (len(prompt) - 1), label, [eos_id]]) for prompt, label in pairs
        ]
        length = max(map(len, inputs))
        return cls(
            stack_padded(inputs, length, np.int64, eos_id),
            stack_padded(targets, length, np.int64, IGNORE_INDEX),
            sum(len(label) + 1 for label in labels),
        )
