"""Resumable training state in one safetensors file, written in a background thread."""

import json
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sonant.errors import SonantError
from sonant.training.shards import gather_tensor, load_tensor
from sonant.utils.atomic_write import replace_atomically

PREVIOUS_SUFFIX = ".previous"


@dataclass
class TrainerState:
    step: int = 0
    saved_step: int = 0
    failures_in_a_row: int = 0
    batch_scale: float = 1
    """Stored so that a run that resumes on other hardware keeps its batches and schedule."""
    sums: list[list[float]] = field(default_factory=list)
    """Each metric's sum and count since it was last logged."""
    metric_history: list[dict[str, float]] = field(default_factory=list)


class Checkpointer:
    """Saves `tensors`, which must remain the live training state, and restores them in place.

    The file holds whole tensors, so that a run resumes on any number of ranks, sharded or not.
    """

    def __init__(self, path: Path, tensors: dict[str, Tensor], is_writer: bool = True) -> None:
        self.path, self.tensors, self.is_writer = path, tensors, is_writer
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def save(self, state: TrainerState) -> None:
        """Copy the tensors to host memory and return. `wait_for_write` raises any error of the write.

        A collective if any tensor is sharded.
        """
        if not self.is_writer:
            for tensor in self.tensors.values():
                gather_tensor(tensor)
            return
        self.wait_for_write()
        copies = {
            name: gather_tensor(tensor).to(
                "cpu", copy=True, non_blocking=True, memory_format=torch.contiguous_format
            )
            for name, tensor in self.tensors.items()
        }
        devices = {tensor.device for tensor in self.tensors.values() if tensor.is_cuda}
        copy_events = [torch.cuda.current_stream(device).record_event() for device in devices]
        self._pending_write = self._executor.submit(
            self._write, copies, copy_events, json.dumps(asdict(state))
        )

    def wait_for_write(self) -> None:
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()

    def load_latest(self, log_fn: Callable[[str], None]) -> TrainerState | None:
        """Load the newest valid checkpoint, if there is one."""
        for path in filter(Path.exists, [self.path, self.path.with_suffix(PREVIOUS_SUFFIX)]):
            try:
                return self._load(path)
            except SafetensorError as error:
                log_fn(f"the checkpoint {path} is truncated or corrupt ({error}); skipping it")
        return None

    def _write(self, tensors: dict[str, Tensor], copy_events: list[torch.cuda.Event], history: str) -> None:
        """Write atomically, and keep the previous checkpoint as a fallback against corruption."""
        for event in copy_events:
            event.synchronize()
        path = self.path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            for stale_path in path.parent.glob(f"{path.stem}.draft-*"):
                stale_path.unlink()
            with replace_atomically(path) as temp_path:
                save_file(tensors, temp_path, {"history": history})
                with temp_path.open("rb") as file:
                    os.fsync(file.fileno())
                if path.exists():
                    path.replace(path.with_suffix(PREVIOUS_SUFFIX))
        except (OSError, SafetensorError) as error:
            raise SonantError(
                f"cannot write the checkpoint {path} ({error}). Any earlier checkpoint is intact, and the "
                "next run resumes from it."
            ) from error

    def _load(self, path: Path) -> TrainerState:
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            if shapes != {name: list(tensor.shape) for name, tensor in self.tensors.items()}:
                raise SonantError(
                    f"the checkpoint {path} has different trainable layers than this run, whose hardware or "
                    "free disk space differs. Delete its directory to restart."
                )
            for name, tensor in self.tensors.items():
                load_tensor(tensor, file.get_tensor(name))
            return TrainerState(**json.loads(file.metadata()["history"]))
