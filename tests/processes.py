"""Helpers to inspect, await and kill the processes that a test started."""

import ipaddress
import re
import time
from contextlib import suppress

import psutil

STRACE_COMMAND = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-s0", "-o"]
_ADDRESS = re.compile(r'(connect|bind|sendto)\(.*_port=htons\((\d+)\).*?"([\da-f.:]+)"')


def read_until(process, text):
    """Returns stdout up to and including the first line that contains `text`."""
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError(f"no {text!r} in:\n{''.join(lines)}")


def wait_until(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_s} s"
        time.sleep(0.25)
    return result


def get_child_processes(pid):
    return psutil.Process(pid).children(recursive=True)


def filter_running(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != "zombie"

    return list(filter(is_running, processes))


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def find_non_loopback_calls(trace):
    """Parses strace output. DNS queries count as non-loopback."""
    calls = set(_ADDRESS.findall(trace.read_text()))
    assert {"connect", "bind"} <= {call for call, _, _ in calls}
    return [
        (call, port, host)
        for call, port, host in calls
        if port == "53" or not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    ]
