"""Child processes that cannot outlive their parent, even after SIGKILL.

The parent holds the write end of a supervisor process's stdin. On EOF, the supervisor sends SIGINT to its
process group, and SIGKILL after `SHUTDOWN_TIMEOUT_S`.
"""

import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

SHUTDOWN_TIMEOUT_S = 10


@contextmanager
def run_supervised(
    module: str, *arguments: object, env: Mapping[str, str] = {}, **options: Any
) -> Iterator[subprocess.Popen]:
    """Run `python -m module`. On exit from the context, terminate it and all its descendants."""
    python = [sys.executable, "-P", "-m"]
    # Installers such as pipx do not add the environment's scripts directory to PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    process = subprocess.Popen(
        [*python, __name__, *python, module, *map(str, arguments)],
        env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", **env},
        stdin=subprocess.PIPE,
        start_new_session=True,
        **options,
    )
    try:
        yield process
    finally:
        process.communicate()  # closes the pipe, and waits


def _supervise_command(command: list[str]) -> None:
    def terminate_on_eof() -> None:
        os.read(0, 1)
        stdin_closed.set()
        os.killpg(0, signal.SIGINT)
        time.sleep(SHUTDOWN_TIMEOUT_S)
        os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGINT, lambda *_: None)  # the child would inherit SIG_IGN
    stdin_closed, child = threading.Event(), subprocess.Popen(command, stdin=subprocess.DEVNULL)
    threading.Thread(target=terminate_on_eof, daemon=True).start()
    status = child.wait()
    if stdin_closed.is_set():
        os.killpg(0, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)  # the child's remaining descendants
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    _supervise_command(sys.argv[1:])
