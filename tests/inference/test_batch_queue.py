from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tones
from processes import wait_until
from sonant import Recognizer
from sonant.inference.batch_queue import BatchQueue, QueueClient
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY


@pytest.fixture
def backend():
    backend = tones.ToneBackend()
    backend.gate.clear()
    yield backend
    backend.gate.set()


def submit_chunk(client, backend, frame_count, run_batch=None):
    return client.queue.submit(client, backend, run_batch or backend.run_batch, np.zeros((frame_count, 160)))


def make_busy_queue(backend):
    queue = BatchQueue()
    for _ in range(backend.thread_count + 1):
        submit_chunk(QueueClient(queue), backend, 1)
    return queue


def test_real_model_gives_same_transcripts_through_queue():
    recognizer = Recognizer.load(Path(__file__).parents[1] / "models/format-2/own", method="greedy")
    paths = sorted((DEMO_DIRECTORY / "dev").glob("lee-*"))
    batch_sizes = []
    queued = QueueClient(BatchQueue(batch_sizes.append)).call(lambda: recognizer.transcribe(paths))
    assert [x.text for x in queued] == [x.text for x in recognizer.transcribe(paths)]
    assert sum(batch_sizes) == len(paths)


def test_chunks_of_similar_length_from_different_clients_share_a_batch(backend):
    queue, lengths = make_busy_queue(backend), [500, 100, 480, 450]
    futures = [submit_chunk(QueueClient(queue), backend, n, partial(backend.run_batch)) for n in lengths]
    backend.gate.set()
    assert [len(future.result().tokens) for future in futures] == lengths
    assert sorted(backend.batches) == [[1], [1], [100], [450, 480, 500]]


def test_long_recording_leaves_a_worker_for_short_requests(backend):
    queue, backend.gated_frames = BatchQueue(), 1000
    long_client = QueueClient(queue, frame_count=10_000)
    futures = [submit_chunk(long_client, backend, 2000) for _ in range(5)]
    submit_chunk(QueueClient(queue), backend, 500).result(30)
    assert not any(future.done() for future in futures)


def test_short_requests_do_not_starve_long_recording(backend):
    queue, backend.max_batch_frames = BatchQueue(), 0
    submit_chunk(QueueClient(queue), backend, 1)
    submit_chunk(QueueClient(queue), backend, 1)
    future = submit_chunk(QueueClient(queue, frame_count=10_000), backend, 2000)
    short_futures = [submit_chunk(QueueClient(queue), backend, 500) for _ in range(8)]
    backend.gate.set()
    while not future.done() and len(short_futures) < 200:
        short_futures[-8].result()
        short_futures.append(submit_chunk(QueueClient(queue), backend, 500))
    assert backend.batches.index([2000]) < 50


def test_cancelled_client_runs_no_further_chunk(backend):
    client = QueueClient(queue := make_busy_queue(backend))
    future = submit_chunk(client, backend, 100)
    queue.cancel(client)
    backend.gate.set()
    for function in future.result, lambda: submit_chunk(client, backend, 100):
        with pytest.raises(CancelledError):
            function()
    wait_until(lambda: backend.batches == [[1], [1]], 10)


def test_failing_chunk_does_not_fail_its_batch(backend):
    def run_batch(batch):
        return [1 / (len(chunk) - 100) for chunk in batch]

    queue = make_busy_queue(backend)
    failing, valid = (submit_chunk(QueueClient(queue), backend, n, run_batch) for n in (100, 102))
    backend.gate.set()
    assert isinstance(failing.exception(), ZeroDivisionError)
    assert valid.result() == 0.5
