"""Initialises a DVC repository and reads its stage graph and stage status."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from dvc.exceptions import DvcException, InitError
from dvc.repo import Repo
from dvc.repo.reproduce import plan_repro
from scmrepo.git import Git

from sonant.errors import SonantError


def init_repository(directory: Path) -> None:
    """Initialise DVC in `directory`, and git too unless a repository already tracks it."""
    logging.getLogger("dvc").setLevel(logging.WARNING)
    try:
        repo = (
            Repo(str(directory))
            if (directory / Repo.DVC_DIR).exists()
            else Repo.init(str(directory), subdir=True)
        )
    except InitError:
        Git.init(str(directory)).close()
        repo = Repo.init(str(directory))
    with repo, repo.config.edit() as config:
        config["core"].update(analytics=False, check_update=False)


class ReproPlan(NamedTuple):
    stages: dict[str, list[str]]
    """Each stage's direct upstream stages, in topological order."""
    data_targets: list[str]
    """The `.dvc` files. They come first in `stages`, since `scan` may read what they track."""
    has_remote: bool


def read_repro_plan() -> ReproPlan:
    with _open_repository() as repo:
        graph = repo.index.graph
        order = sorted(plan_repro(graph), key=lambda stage: not stage.is_data_source)
        return ReproPlan(
            {stage.addressing: [parent.addressing for parent in graph[stage]] for stage in order},
            [stage.addressing for stage in order if stage.is_data_source],
            "remote" in repo.config["core"],
        )


def is_stage_stale(stage: str) -> bool:
    """Whether `dvc status` reports a change in the stage or `.dvc` file, ignoring upstream stages."""
    with _open_repository() as repo:
        return bool(repo.status([stage], check_updates=False))


@contextmanager
def _open_repository() -> Iterator[Repo]:
    try:
        with Repo() as repo:
            yield repo
    except DvcException as error:
        raise SonantError(f"DVC: {error}") from error
