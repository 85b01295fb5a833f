import threading

from sonant.utils import parallel


def test_streams_are_prefetched_concurrently_in_order_and_within_bounds(monkeypatch):
    monkeypatch.setattr(parallel, "count_available_cores", lambda: 2)
    barrier, lengths, read_counts = threading.Barrier(2, timeout=60), [100, 100, 0, 3, 4, 7], [0] * 6

    def iter_items(index):
        if index < 2:
            barrier.wait()
        for position in range(lengths[index]):
            read_counts[index] += 1
            yield index, position

    streams = parallel.prefetch_streams(map(iter_items, range(6)), item_count=3)
    items = list(next(streams))
    assert read_counts[1] <= 3 and read_counts[5] == 0
    items += [item for stream in streams for item in stream]
    assert items == [(index, position) for index, length in enumerate(lengths) for position in range(length)]
