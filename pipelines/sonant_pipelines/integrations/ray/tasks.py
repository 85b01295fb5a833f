"""Distributes audio loading and decoding over a Ray cluster."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from sonant.errors import SonantError
from sonant.utils.console import log_message
from sonant.utils.parallel import ACTIVE_CLUSTER, Job, Result
from sonant_pipelines.integrations.ray.cluster import (
    connect_cluster,
    get_cluster_address,
    get_node_capacities,
    make_worker_initializer,
)

TASKS_PER_CORE = 8


@contextmanager
def use_ray_executor(device: str) -> Iterator[None]:
    """Route `parallel_map` and `map_shards` to the cluster at RAY_ADDRESS, if set. Connects lazily."""
    with ExitStack() as stack:
        if get_cluster_address():
            stack.callback(ACTIVE_CLUSTER.reset, ACTIVE_CLUSTER.set(_RayExecutor(stack, device)))
        yield


class _RayExecutor:
    def __init__(self, stack: ExitStack, device: str) -> None:
        self._stack, self._device, self._is_connected = stack, device, False

    def map_jobs(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        chunk_size = math.ceil(len(jobs) / (TASKS_PER_CORE * sum(self._get_cores_per_node())))
        chunks = [jobs[start : start + chunk_size] for start in range(0, len(jobs), chunk_size)]
        for results in self._run_tasks(lambda chunk: list(map(function, chunk)), chunks, num_cpus=1):
            yield from results

    def map_shards(self, function: Callable[[slice], Result], item_count: int) -> list[Result]:
        cores = self._get_cores_per_node()
        gpus = sum(get_node_capacities("GPU")) if self._device != "cpu" else 0
        count = min(item_count, gpus or len(cores))
        shards = [
            slice(*bounds) for bounds in pairwise(item_count * index // count for index in range(count + 1))
        ]
        return list(
            self._run_tasks(function, shards, num_cpus=1 if gpus else min(cores), num_gpus=min(gpus, 1))
        )

    def _get_cores_per_node(self) -> list[int]:
        if not self._is_connected:
            self._stack.enter_context(connect_cluster())
            self._is_connected = True
        return get_node_capacities("CPU") or [1]

    def _run_tasks(
        self, function: Callable[[Any], Result], chunks: Sequence[Any], **resources: int
    ) -> Iterator[Result]:
        """Ray retries a task if its node is lost."""
        import ray

        initialize_worker, nodes = make_worker_initializer(), set()

        @ray.remote(scheduling_strategy="SPREAD", **resources)
        def run_task(function: Callable[[Any], Result], chunk: Any) -> tuple[str, Result]:
            initialize_worker()
            return ray.util.get_node_ip_address(), function(chunk)

        function_ref = ray.put(function)
        for result_ref in [run_task.remote(function_ref, chunk) for chunk in chunks]:
            try:
                node, result = ray.get(result_ref)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                raise SonantError(f"a Ray task was lost and could not be retried: {error}") from error
            nodes.add(node)
            yield result
        log_message(f"Ray ran {len(chunks):,} task(s) on {len(nodes)} node(s).")
