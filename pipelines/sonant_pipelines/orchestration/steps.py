"""Flow steps. Each runs a subprocess, streams its output to `log`, and returns its outcome."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

from sonant.errors import SonantError
from sonant.utils.atomic_write import write_text_atomic
from sonant_pipelines.integrations.dvc.repository import is_stage_stale
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_paths, hash_text
from sonant_pipelines.project.run_lock import IN_FLOW_VARIABLE
from sonant_pipelines.runtime.supervisor import run_supervised

LogFunction = Callable[[str], None]


DONE, CACHED = "done", "cached"

# Hints that DVC prints after every stage. Its `--quiet` option would also hide errors.
_DVC_HINT_PATTERN = re.compile(
    r"To track the changes|To enable auto staging|Use `dvc push`|Updating lock|\s+(git add|dvc config) "
)

# DVC reports a stage's exit status only in this message: `StageCmdFailedError` has no attribute for it.
_KILLED_PATTERN = re.compile(r"ERROR: failed to reproduce .* exited with (-9|137)$")


class StageKilledError(SonantError):
    """The stage received SIGKILL, e.g. from the OOM killer. It can resume from its checkpoint."""


def reproduce_stage(stage: str, log: LogFunction) -> str:
    """`DONE` means that DVC ran the stage or restored its outputs from the run cache."""
    if not is_stage_stale(stage):
        log(f"{stage} is up to date.")
        return CACHED
    _run_command(f"the {stage} stage", log, "dvc", "repro", "--single-item", "--", stage)
    return DONE


def pull_data(targets: list[str], log: LogFunction) -> str:
    """Fetch outputs into DVC's cache, from which `dvc repro` restores them, and pull changed data."""
    try:
        _run_command("pulling", log, "dvc", "fetch")
        if not layout.WARM_START.exists() and layout.DVC_LOCK.exists():
            # The run cache excludes this stage, and running it again could pin another champion.
            _run_command("pulling", log, "dvc", "checkout", layout.Stage.warm_start)
    except SonantError as error:
        log(f"Continuing with local data: {error}")
    # A checkout also restores locally deleted files, so pull only targets that changed in git.
    for target in filter(_needs_pull, targets):
        try:
            _run_command("pulling", log, "dvc", "pull", "--", target)
        except SonantError as error:
            if "unsaved files" not in str(error):  # DVC has no exception type or exit status for this
                raise
            log(f"Not pulling {target}: its data has local changes.")
    return DONE


def update_data_target(target: str, log: LogFunction) -> str:
    """Update a `.dvc` file from its data, and stamp its hash for `_needs_pull`."""
    outcome = reproduce_stage(target, log)
    write_text_atomic(_get_stamp_path(target), hash_paths([Path(target)]))
    return outcome


def _needs_pull(target: str) -> bool:
    """Whether a `.dvc` file has changed since the last run, or its data is missing."""
    stamp, file = _get_stamp_path(target), Path(target)
    return not (file.with_suffix("").exists() and stamp.exists() and stamp.read_text() == hash_paths([file]))


def _get_stamp_path(target: str) -> Path:
    return layout.PULL_STAMPS / hash_text(target)


def push_outputs(log: LogFunction) -> str:
    _run_command("pushing", log, "dvc", "push")
    return DONE


def promote_registered_version(decision: dict[str, Any], log: LogFunction) -> str:
    """Promote this run's version explicitly: an experiment or a clone may have moved `challenger`.

    Updates `decision` with the output of `sonant promote --json`.
    """

    def log_reason(line: str) -> None:
        if line.startswith('{"promoted"'):
            decision.update(json.loads(line))
            line = decision["reason"]
        log(line)

    version = json.loads(layout.REGISTERED.read_bytes())["version"]
    _run_command("promoting", log_reason, "sonant_pipelines", "promote", "--json", f"--version={version}")
    return decision["reason"]


def _run_command(subject: str, log: LogFunction, *command: str) -> None:
    lines = []
    env = {IN_FLOW_VARIABLE: "1"}
    with run_supervised(*command, env=env, stdout=PIPE, stderr=STDOUT, errors="replace") as process:
        for line in filter(None, map(str.rstrip, process.stdout or ())):
            if not _DVC_HINT_PATTERN.match(line):
                lines.append(line)
                log(line)
        if not process.wait():
            return
    if any(map(_KILLED_PATTERN.match, lines)):
        raise StageKilledError(f"{subject} was killed, possibly out of memory")
    causes = (line[len("error: ") :] for line in lines if line.lower().startswith("error: "))
    raise SonantError(f"{subject} failed: {next(causes, 'see the log above')}")
