"""Failure handling on two Ray nodes in network namespaces, with a shared disk and token auth."""

import os
import re
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from processes import (
    STRACE_COMMAND,
    filter_running,
    find_non_loopback_calls,
    get_child_processes,
    kill_processes,
    read_until,
    wait_until,
)

HEAD_IP, WORKER_IP = "10.77.0.1", "10.77.0.2"


class Node:
    def __init__(self, host, ip, *options):
        log, self.host = host.home / f"{ip}.log", host
        with log.open("w") as file:
            command = ["sonant", "node", f"--ip={ip}", *options, "--", "--num-cpus=1"]
            self.process = host.start(
                *get_strace_prefix(host, ip), *command, stdout=file, stderr=subprocess.STDOUT
            )
        wait_until(lambda: "Ray runtime started" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def get_processes(self):
        return (
            [psutil.Process(self.process.pid), *get_child_processes(self.process.pid)]
            if self.process.poll() is None
            else []
        )

    def get_train_workers(self):
        return [
            child
            for child in filter_running(self.get_processes())
            if "RayTrainWorker" in " ".join(child.cmdline())
        ]


def get_strace_prefix(host, name):
    return [*STRACE_COMMAND, host.home / f"{name}.trace"] if shutil.which("strace") else []


def get_external_hosts(project):
    """Addresses in the traces other than the nodes' own. Ray listens on every interface of a node."""
    calls = [call for trace in project.home.glob("*.trace") for call in find_non_loopback_calls(trace)]
    return {host.removeprefix("::ffff:") for _, _, host in calls} - {HEAD_IP, WORKER_IP, "0.0.0.0", "::"}


@pytest.fixture(scope="module")
def nodes(tiny_project):
    env = f"RAY_AUTH_TOKEN={secrets.token_hex(32)}", f"RAY_ADDRESS={HEAD_IP}:6379"
    with ExitStack() as stack:
        first, _ = stack.enter_context(tiny_project.enter_host(*env))
        second, pid = stack.enter_context(first.enter_host(*env))
        first.run("ip", "link", "add", "veth0", "type", "veth", "peer", "name", "veth0", "netns", pid)
        for host, ip in (first, HEAD_IP), (second, WORKER_IP):
            host.run("sh", "-c", f"ip address add {ip}/24 dev veth0 && ip link set veth0 up")
        nodes = []
        stack.callback(lambda: [kill_processes(node.get_processes()) for node in nodes])
        nodes.append(Node(first, HEAD_IP))
        nodes.append(Node(second, WORKER_IP, f"--join={HEAD_IP}:6379"))
        yield nodes


def test_node_requires_auth_token(tiny_project):
    assert "set RAY_AUTH_TOKEN" in tiny_project.run("sonant", "node", "--ip=127.0.0.1", check=False).stderr


def test_wrong_auth_token_is_rejected(nodes):
    project = nodes[0].host
    project.run("sonant", "stage", "scan")
    result = project.run("env", f"RAY_AUTH_TOKEN={'0' * 64}", "sonant", "stage", "ingest", check=False)
    assert re.search("error: cannot join the Ray cluster.*token", result.stderr, re.S), result.stderr


def test_ingest_uses_both_nodes_and_no_external_host(nodes):
    project = nodes[0].host
    assert (
        "on 2 node(s)"
        in project.run(*get_strace_prefix(project, "ingest"), "sonant", "stage", "ingest").stderr
    )
    assert not get_external_hosts(project)


@pytest.mark.drill
def test_two_node_run_survives_worker_loss_node_loss_and_resizing(nodes):
    project = nodes[0].host
    project.update_params(
        pretrain={"steps": 4}, finetune={"steps": 200}, compute={"workers": 2, "checkpoint_every_s": 0.2}
    )
    process = project.start_merged(*get_strace_prefix(project, "driver"), "dvc", "repro")
    read_until(process, "step 20 of 200")
    assert [len(node.get_train_workers()) for node in nodes] == [1, 1]

    kill_processes(nodes[1].get_train_workers())
    read_until(process, "resuming after step")
    read_until(process, "step 80 of 200")

    kill_processes(nodes[1].get_processes())
    read_until(process, "waiting for nodes")
    nodes[1] = Node(nodes[1].host, WORKER_IP, f"--join={HEAD_IP}:6379")
    read_until(process, "resuming after step")
    output = read_until(process, "is now models:/sonant@challenger")
    assert process.wait() == 0
    assert "Ray ran 2 task(s) on 2 node(s)" in output.partition("Running stage 'evaluate'")[2]
    assert "Ray ran 2 task(s) on 2 node(s)" in project.run("sonant", "promote").stderr

    project.update_params(finetune={"steps": 100})
    process = project.start_merged("dvc", "repro")
    read_until(process, "step 30 of 100")
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not any(node.get_train_workers() for node in nodes))
    project.update_params(compute={"workers": 1})
    local_stderr = project.run("env", "--unset=RAY_ADDRESS", "dvc", "repro").stderr
    assert "resuming after step" in local_stderr
    assert "Version 2" in local_stderr
    assert not get_external_hosts(project)
