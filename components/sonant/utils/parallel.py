"""Parallel maps over the available CPU cores or a cluster."""

import contextlib
import itertools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from sonant.utils.console import create_progress_bar

Job = TypeVar("Job")

Result = TypeVar("Result")


class Cluster(Protocol):
    """Nodes that share this machine's file system. Results are returned in input order."""

    def map_jobs(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]: ...

    def map_shards(self, function: Callable[[slice], Result], item_count: int) -> list[Result]: ...


ACTIVE_CLUSTER: ContextVar[Cluster | None] = ContextVar("cluster", default=None)

_WORKER_FUNCTION: ContextVar[Callable[[Any], Any]] = ContextVar("worker_function")


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(function: Callable[[Job], Result], jobs: Sequence[Job], description: str) -> list[Result]:
    """Return results in the order of `jobs`. `function` must be picklable."""
    # Freeing a large block raises glibc's mmap threshold, so smaller blocks are reused instead of returned
    # to the OS after every recording, which costs a fifth of the run time in page faults.
    np.empty(16 << 20, np.uint8)
    # One BLAS thread per worker; forked workers inherit the limit.
    with threadpool_limits(1), _start_jobs(function, jobs) as results, create_progress_bar() as bar:
        return list(bar.track(results, total=len(jobs), description=description))


def stream_map(function: Callable[[Job], Result], jobs: Iterable[Job], description: str) -> Iterator[Result]:
    """Yield results in the order of `jobs`, on this machine's cores, with two pending jobs per core at most.

    Each worker receives `function` once, so its caches persist between jobs.
    """
    jobs = iter(jobs)
    first_jobs = list(itertools.islice(jobs, count_available_cores()))
    workers, jobs = len(first_jobs), itertools.chain(first_jobs, jobs)
    with threadpool_limits(1), create_progress_bar() as bar:
        task = bar.add_task(description, total=None)
        for result in _stream_results(function, jobs, workers) if workers > 1 else map(function, jobs):
            bar.advance(task)
            yield result


def map_shards(function: Callable[[slice], Result], item_count: int) -> list[Result]:
    """Call `function` on one slice of `item_count` items per node or GPU, for jobs that saturate one."""
    return (
        cluster.map_shards(function, item_count)
        if (cluster := ACTIVE_CLUSTER.get())
        else [function(slice(item_count))]
    )


def prefetch_streams(streams: Iterable[Iterator[Result]], item_count: int) -> Iterator[Iterator[Result]]:
    """Yield the same streams, while one thread per core reads `item_count` items ahead in the next ones.

    Exhaust each stream before requesting the next. A stream's exception is raised when it is reached.
    """
    pool = ThreadPoolExecutor(core_count := count_available_cores(), "prefetch")

    def submit_read(stream: Iterator[Result]) -> Future[list[Result]]:
        return pool.submit(list, itertools.islice(stream, item_count))

    def iter_items(stream: Iterator[Result], future: Future[list[Result]]) -> Iterator[Result]:
        while len(items := future.result()) == item_count:
            future = submit_read(stream)
            yield from items
        yield from items

    pending: deque[Iterator[Result]] = deque()
    try:
        for stream in streams:
            pending.append(iter_items(stream, submit_read(stream)))
            if len(pending) > 2 * core_count:
                yield pending.popleft()
        yield from pending
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def _start_jobs(function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Iterator[Result]]:
    if (cluster := ACTIVE_CLUSTER.get()) and jobs:
        yield cluster.map_jobs(function, jobs)
        return
    workers = min(count_available_cores(), len(jobs))
    if workers <= 1:
        yield map(function, jobs)
        return
    pool = ProcessPoolExecutor(workers, initializer=_exit_with_parent)
    try:
        yield pool.map(function, jobs, chunksize=min(64, 1 + len(jobs) // (16 * workers)))
    finally:
        pool.shutdown(cancel_futures=True)


def _stream_results(function: Callable[[Job], Result], jobs: Iterator[Job], workers: int) -> Iterator[Result]:
    pool = ProcessPoolExecutor(workers, initializer=_initialize_stream_worker, initargs=(function,))
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(_run_stream_job, job))
            if len(pending) == 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_stream_worker(function: Callable[[Any], Any]) -> None:
    _exit_with_parent()
    _WORKER_FUNCTION.set(function)


def _run_stream_job(job: Any) -> Any:
    return _WORKER_FUNCTION.get()(job)


def _exit_with_parent() -> None:
    """Pool workers would otherwise block indefinitely after their parent is killed."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
