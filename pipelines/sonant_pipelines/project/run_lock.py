"""File locks that allow one run at a time per project."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sonant.errors import SonantError
from sonant_pipelines.project import layout
from sonant_pipelines.project.overrides import load_params_without_overrides, revert_overrides
from sonant_pipelines.project.params import Params, load_params

IN_FLOW_VARIABLE = "SONANT_IN_FLOW"
"""Set for the subprocesses of a flow that holds the run lock."""


@contextmanager
def acquire_run_lock(log: Callable[[str], None]) -> Iterator[None]:
    """Block until no other flow or stage holds the lock. The OS releases a killed process's lock."""
    lock = FileLock(layout.RUN_LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log("Waiting for another run of this project to end.")
        lock.acquire()
    try:
        if revert_overrides():
            log(f"Reverted a killed run's overrides in {layout.PARAMS}.")
        yield
    finally:
        lock.release()


@contextmanager
def acquire_stage_lock() -> Iterator[None]:
    """Lock for a stage outside a flow. It fails instead of blocking, as DVC has already read the params."""
    if IN_FLOW_VARIABLE in os.environ:
        yield
        return
    with acquire_lock_or_fail(
        layout.RUN_LOCK, "another run is in progress in this project. Use `sonant run` to wait for it."
    ):
        if revert_overrides():
            raise SonantError(f"reverted a killed run's overrides in {layout.PARAMS}. Run this again.")
        yield


def acquire_lock_or_fail(lock: Path, error_message: str) -> AbstractContextManager:
    try:
        return FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise SonantError(error_message) from None


def load_effective_params() -> Params:
    """Load the params, including a flow's overrides only if this process belongs to that flow."""
    return load_params() if IN_FLOW_VARIABLE in os.environ else load_params_without_overrides()
