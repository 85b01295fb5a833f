"""Garbage collector tuning for stages that keep a whole manifest in memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_full_gc() -> Iterator[None]:
    """Collect only young generations: repeated full collections make run time superlinear."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 10**9)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
