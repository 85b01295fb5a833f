"""Shutdown of long-running commands on a signal or on the death of the parent process."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil


def install_interrupt_handlers() -> None:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, so that cleanup code runs."""
    for signum in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(signum) == signal.SIG_DFL:  # not under nohup
            signal.signal(signum, signal.default_int_handler)


def start_dvc_watchdog() -> None:
    """Kill this process if DVC dies: an orphaned stage would race the next run for its outputs."""
    if "DVC_STAGE" not in os.environ:
        return
    dvc = next(parent for parent in psutil.Process().parents() if not parent.name().endswith("sh"))

    def kill_when_orphaned() -> None:
        with suppress(psutil.NoSuchProcess):
            while dvc.is_running() and dvc.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=kill_when_orphaned, daemon=True).start()
