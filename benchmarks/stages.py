"""Pipeline overhead: the wall time of each stage outside its training steps.

    sonant init PROJECT && python benchmarks/stages.py PROJECT [DVC_REPRO_ARGUMENTS...]

A stage's time runs until DVC starts the next, so it includes hashing and caching its outputs. Training time
is derived from progress messages, and includes checkpointing and validation.
"""

import re
import subprocess
import sys
import time
from collections import defaultdict
from itertools import pairwise

STAGE_PATTERN = re.compile(r"Running stage '(\w+)'")
STEP_PATTERN = re.compile(r"step (\d+) of \d+")


def estimate_training_s(progress: list[tuple[int, float]]) -> float:
    """Extrapolate from (step, time) pairs to include the steps before the first progress message."""
    if len(progress) < 2:
        return 0
    (first, start), (last, end) = progress[0], progress[-1]
    return (end - start) * last / (last - first)


def main(project: str, *arguments: str) -> None:
    starts, progress = [("DVC start-up", time.perf_counter())], defaultdict(list)
    command = [sys.executable, "-u", "-m", "dvc", "repro", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=project, text=True, **pipes) as dvc:
        for line in dvc.stdout:
            print(line, end="", file=sys.stderr)
            if stage := STAGE_PATTERN.match(line):
                starts.append((stage[1], time.perf_counter()))
            elif step := STEP_PATTERN.match(line):
                progress[starts[-1][0]].append((int(step[1]), time.perf_counter()))
    if dvc.returncode:
        sys.exit(dvc.returncode)
    starts.append(("", time.perf_counter()))
    rows = [
        (name, end - start, estimate_training_s(progress[name]))
        for (name, start), (_, end) in pairwise(starts)
    ]
    rows.append(("total", sum(row[1] for row in rows), sum(row[2] for row in rows)))
    print(f"{'seconds':12} {'steps':>7} {'overhead':>8}")
    for name, total_s, steps_s in rows:
        print(f"{name:12} {steps_s:7.1f} {total_s - steps_s:8.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
