"""Runs the parts of the GPU check as processes with time limits, and writes one table. `run.sh` starts it."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]
MEASURE = [sys.executable, str(Path(__file__).with_name("measure.py"))]
PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-v",
    "--tb=short",
    "--show-capture=stderr",
    f"--rootdir={ROOT}",
    str(ROOT / "tests"),
]

# Parts of one phase run concurrently. Rates are measured alone. Deadlines are seconds from the start.
PHASES = [
    (
        210,
        {
            "tests": [*PYTEST, "-k", "not compiled"],
            "compiled tests": [*PYTEST, "-k", "compiled"],
            "an4": [*MEASURE, "an4"],
        },
    ),
    (370, {"wav2vec2": [*MEASURE, "wav2vec2"]}),
    (465, {"data2vec": [*MEASURE, "data2vec"]}),
]
ROW_PREFIX = "row: "


def wait_for_part(process: subprocess.Popen, deadline: float | None) -> str:
    try:
        return "FAILED" if process.wait(deadline and max(0, deadline - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "TIMED OUT"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu uses tiny networks")
    parser.add_argument("--output", type=Path, default=ROOT / "results", help="for the table and the logs")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"SONANT_TEST_DEVICE": options.device}
    started_at, rows, statuses = time.monotonic(), ["| Check | Result |", "|---|---|"], []
    for deadline_s, commands in PHASES:
        logs, processes = {name: options.output / f"{name}.log" for name in commands}, {}
        try:
            for name, command in commands.items():
                with logs[name].open("w") as log:
                    processes[name] = subprocess.Popen(
                        command, stdout=log, stderr=log, env=environment, start_new_session=True
                    )
            for name, process in processes.items():
                statuses.append(
                    wait_for_part(process, started_at + deadline_s if options.device == "cuda" else None)
                )
                lines = logs[name].read_text().splitlines()
                summary = (
                    f": {lines[-1].strip('= ')}" if lines and not lines[-1].startswith(ROW_PREFIX) else ""
                )
                rows += [line.removeprefix(ROW_PREFIX) for line in lines if line.startswith(ROW_PREFIX)]
                rows.append(f"| {name} | {statuses[-1]}{summary[:150]} |")
                print(f"{name}: {statuses[-1]}", *([] if statuses[-1] == "passed" else lines[-20:]), sep="\n")
        finally:
            for process in processes.values():
                process.kill()
    table = "\n".join([*rows, f"| Wall time | {time.monotonic() - started_at:.0f} s |", ""])
    (options.output / "table.md").write_text(table)
    print(table)
    sys.exit(set(statuses) != {"passed"})


if __name__ == "__main__":
    main()
