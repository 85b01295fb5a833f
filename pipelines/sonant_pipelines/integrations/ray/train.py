"""Runs a training job on several workers with Ray Train. Import it inside `connect_cluster`."""

import os
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import ray.train.torch
import torch
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sonant.errors import SonantError
from sonant.training.distributed import COLLECTIVE_TIMEOUT, DistributedContext, ProgressCallback
from sonant.training.settings import ComputeSettings
from sonant.training.trainer import MetricHistory
from sonant.utils.console import log_message
from sonant.utils.device import select_device
from sonant_pipelines.integrations.ray.cluster import (
    get_cluster_address,
    get_network_interface,
    get_node_capacities,
    make_worker_initializer,
)

CAPACITY_POLL_INTERVAL_S = 2


class _NoProcessGroupBackend(Backend):
    share_cuda_visible_devices = True


class _FileStoreTorchConfig(ray.train.torch.TorchConfig):
    """Skip Ray's process group setup, whose TCP store binds to all interfaces without authentication."""

    backend_cls = _NoProcessGroupBackend


def run_on_workers(
    job: Callable[[DistributedContext], MetricHistory],
    compute: ComputeSettings,
    checkpoint: Path,
    on_progress: ProgressCallback,
) -> MetricHistory:
    """Workers queue progress and log messages to the driver, which owns the terminal and MLflow client."""
    driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    messages = Queue(actor_options={"scheduling_strategy": driver_node, "num_cpus": 0})
    resources, initialize_worker = _get_worker_resources(compute), make_worker_initializer()
    run_directory = checkpoint.with_suffix(".ray")
    run_directory.mkdir(exist_ok=True)

    def train_worker() -> MetricHistory:
        try:
            initialize_worker()
            rank, device = _init_process_group(run_directory, resources, compute.workers)
            context = DistributedContext(
                compute,
                device,
                checkpoint,
                lambda *step: messages.put(step),
                rank,
                compute.workers,
                messages.put,
            )
            context.log_message(f"training on {compute.workers} workers under Ray Train, on {device.type}")
            return job(context)
        except (SonantError, OSError, torch.OutOfMemoryError) as error:
            # Not recoverable by a restart; send it directly, since Ray wraps errors in long tracebacks.
            messages.put(error if isinstance(error, OSError) else SonantError(str(error)))
            raise

    trainer = ray.train.torch.TorchTrainer(
        train_worker,
        torch_config=_FileStoreTorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=compute.workers, use_gpu="GPU" in resources, resources_per_worker=resources
        ),
        run_config=ray.train.RunConfig(
            name=f"sonant-{uuid.uuid4().hex}",  # a reused name would restore that run's state
            storage_path=str(run_directory),
            failure_config=ray.train.FailureConfig(max_failures=compute.restarts),
        ),
    )
    # In the main thread, Ray Train handles Ctrl-C by exiting with 0, which DVC treats as success.
    fit_future = ThreadPoolExecutor(1).submit(trainer.fit)
    _relay_messages(
        messages, fit_future, on_progress, lambda: compute.workers - _count_worker_slots(resources)
    )
    try:
        return fit_future.result().return_value
    except ray.train.TrainingFailedError as error:
        raise SonantError(f"{error}\nRerun the stage to resume from its last checkpoint.") from error


def _get_worker_resources(compute: ComputeSettings) -> dict[str, int]:
    """One GPU per worker, or the largest CPU count at which all workers can be scheduled."""
    if get_cluster_address():
        use_gpu = compute.device == "cuda" or (compute.device == "auto" and bool(get_node_capacities("GPU")))
    else:
        use_gpu = select_device(compute.device, compute.workers).type == "cuda"
    if use_gpu:
        return {"GPU": 1, "CPU": 1}
    core_counts = range(max(get_node_capacities("CPU"), default=0), 0, -1)
    return {
        "CPU": next(
            (cores for cores in core_counts if _count_worker_slots({"CPU": cores}) >= compute.workers), 1
        )
    }


def _count_worker_slots(resources: dict[str, int]) -> int:
    return min(
        sum(size // amount for size in get_node_capacities(resource))
        for resource, amount in resources.items()
    )


def _init_process_group(
    run_directory: Path, resources: dict[str, int], world_size: int
) -> tuple[int, torch.device]:
    rank, use_gpu = ray.train.get_context().get_world_rank(), "GPU" in resources
    torch.set_num_threads(resources["CPU"])
    if use_gpu:
        select_device("cuda")  # raises if this node's GPU or driver cannot run the torch build
    for backend in "GLOO", "NCCL":  # gloo defaults to the hostname's address, which may be loopback
        os.environ.setdefault(
            f"{backend}_SOCKET_IFNAME", get_network_interface(ray.util.get_node_ip_address())
        )
    device = ray.train.torch.get_device() if use_gpu else torch.device("cpu")
    if use_gpu:  # NCCL, Triton and pinned memory use the current device
        torch.cuda.set_device(device)
    store_path = run_directory / broadcast_from_rank_zero(uuid.uuid4().hex)  # unique per restart
    # An explicit store, since a file:// URL cannot represent every path.
    store = torch.distributed.FileStore(str(store_path), world_size)
    store.set_timeout(COLLECTIVE_TIMEOUT)
    torch.distributed.init_process_group(
        "nccl" if use_gpu else "gloo",
        store=store,
        timeout=COLLECTIVE_TIMEOUT,
        rank=rank,
        world_size=world_size,
    )
    return rank, device


def _relay_messages(
    messages: Queue, fit_future: Future, on_progress: ProgressCallback, count_unscheduled: Callable[[], int]
) -> None:
    unscheduled, polled_at = 0, 0.0
    while not (fit_future.done() and messages.empty()):
        if time.monotonic() - polled_at > CAPACITY_POLL_INTERVAL_S:
            previous, unscheduled, polled_at = unscheduled, count_unscheduled(), time.monotonic()
            if unscheduled > 0 and unscheduled != previous:
                log_message(f"waiting for nodes: the Ray cluster lacks resources for {unscheduled} worker(s)")
        with suppress(Empty):
            match messages.get(timeout=0.2):
                case Exception() as error:
                    raise error
                case str(message):
                    log_message(message)
                case step:
                    on_progress(*step)
