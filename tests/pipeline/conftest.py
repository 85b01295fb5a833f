import os
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest
from ruamel.yaml import YAML

UNSHARE_COMMAND = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]


@cache
def can_isolate():
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode
    )


@dataclass
class Project:
    """Runs commands in a project directory, in a loopback-only network namespace if available."""

    directory: Path
    home: Path
    isolated: bool
    prefix: tuple = ()
    """Command prefix from `enter_host`; replaces the per-command network namespace."""

    def start(self, *command, **options):
        # A minimal environment, so that variables set by the tests or CI do not mask Sonant's own defaults.
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
        env |= {name: value for name, value in os.environ.items() if name == "PYTHONPATH"}
        command = [*(self.prefix or (UNSHARE_COMMAND if self.isolated else [])), *map(str, command)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options
        return subprocess.Popen(command, cwd=self.directory, env=env, start_new_session=True, **options)

    def start_merged(self, *command):
        """Starts `command` with stderr redirected to stdout."""
        return self.start(*command, stderr=subprocess.STDOUT)

    @contextmanager
    def enter_host(self, *env):
        """Yields (project, pid) for a simulated host with its own network and mount namespaces."""
        if not self.isolated:
            pytest.skip("needs a network namespace")
        holder = self.start(
            "unshare", "--net", "--mount", "sh", "-c", "ip link set lo up && echo && exec sleep inf"
        )
        holder.stdout.readline()
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--mount", "--preserve-credentials"]
        try:
            yield replace(self, prefix=(*enter, "env", f"--chdir={self.directory}", *env)), holder.pid
        finally:
            holder.kill()
            holder.communicate()

    def commit(self):
        self.run("git", "config", "user.name", "test")
        self.run("git", "config", "user.email", "test@example.org")
        self.run("git", "add", ".")
        self.run("git", "commit", "--message", "A run")

    def run(self, *command, check=True):
        process = self.start(*command)
        stdout, stderr = process.communicate()
        assert not (check and process.returncode), stdout + stderr
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def query_mlflow(self, sql):
        """Queries the project's MLflow database."""
        with closing(sqlite3.connect(self.directory / "mlflow.db")) as database:
            return database.execute(sql).fetchall()

    def update_params(self, **sections):
        yaml, file = YAML(), self.directory / "params.yaml"
        params = yaml.load(file)
        for section, values in sections.items():
            params[section].update(values)
        yaml.dump(params, file)

    def repro(self, *targets):
        """Runs `dvc repro`; returns the names of the stages that ran."""
        lines = self.run("dvc", "repro", *targets).stdout.splitlines()
        return {line.split("'")[1] for line in lines if line.startswith("Running stage")}


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    def make_project(*options, name="my project"):
        project = Project(tmp_path_factory.mktemp(name), tmp_path_factory.mktemp("home"), can_isolate())
        project.run("sonant", "init", ".", *options)
        return project

    return make_project


@pytest.fixture(scope="session")
def new_tiny_project(new_project, prepared):
    def make_project():
        files = {"data": "train", "dev": "dev", "test": "test"}
        options = (f"--{role}={prepared / name}.jsonl" for role, name in files.items())
        project = new_project("--recipe=small", *options)
        project.update_params(
            encoder={"layers": 1, "width": 32}, pretrain={"steps": 4}, finetune={"steps": 50}
        )
        project.update_params(tune={"method": "greedy"})
        return project

    return make_project


@pytest.fixture(scope="module")
def tiny_project(new_tiny_project):
    return new_tiny_project()
