"""Interleaved timing of Sonant and its baselines, reported as medians and speed-ups with their ranges."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from operator import truediv
from pathlib import Path
from statistics import median

SONANT = Path(sys.executable).with_name("sonant")

Timer = Callable[[], float]
"""Runs a workload once, and returns its wall time in seconds."""


def make_call_timer(function: Callable[..., object], *arguments: object) -> Timer:
    def time_call() -> float:
        start = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start

    return time_call


def run_process(*command: object, stdin: str | Path = os.devnull) -> str:
    """Return the stdout of `command`. If it fails, exit with its stderr."""
    with Path(stdin).open() as file:
        result = subprocess.run(list(map(str, command)), stdin=file, capture_output=True, encoding="utf-8")
    if result.returncode:
        sys.exit(result.stderr or f"{command[0]} failed")
    return result.stdout


def make_process_timer(*command: object, stdin: str | Path = os.devnull) -> Timer:
    return make_call_timer(lambda: run_process(*command, stdin=stdin))


def compare_timings(
    title: str,
    candidates: Mapping[str, Timer],
    baselines: Mapping[str, Timer],
    rounds: int,
    workload: tuple[float, str] | None = None,
    warm_up: bool = True,
) -> str:
    """Print seconds, or throughput on `workload` (amount, unit), per timer. Returns the fastest baseline.

    Speed-ups are computed within each round, so both sides see the same machine load. Each candidate is
    compared with the fastest baseline, and each baseline with the first candidate.
    """
    timers = {**candidates, **baselines}
    samples = [[timer() for timer in timers.values()] for _ in range(warm_up + rounds)][warm_up:]
    times = dict(zip(timers, zip(*samples, strict=True), strict=True))
    first, fastest = next(iter(candidates)), min(baselines, key=lambda name: median(times[name]))

    amount, unit = workload or (None, "seconds")
    print(f"\n{title}\n  {f'median (range) of {rounds} rounds':46}{unit:32}Sonant's speed-up")
    for name, durations in times.items():
        candidate, baseline = (name, fastest) if name in candidates else (first, name)
        values = _format_median_range(amount / seconds if amount else seconds for seconds in durations)
        speedups = _format_median_range(map(truediv, times[baseline], times[candidate]))
        print(f"  {name:46}{values:32}{speedups}", flush=True)
    return fastest


def _format_median_range(values: Iterable[float]) -> str:
    ordered = sorted(values)
    middle, low, high = (
        f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
        for value in (median(ordered), ordered[0], ordered[-1])
    )
    return f"{middle} ({low} to {high})"
