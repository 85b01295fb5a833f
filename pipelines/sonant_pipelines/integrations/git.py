"""The state of the project's git repository."""

import shutil
import subprocess

from sonant_pipelines.project import layout


def get_commit_tags() -> dict[str, str]:
    """MLflow tags. `git.commit` is `none` if there is no commit or git is not installed."""
    if not (head := _run_git("rev-parse", "--verify", "--quiet", "HEAD")):
        return {"git.commit": "none"}
    modified = _run_git("status", "--porcelain", "--", str(layout.PARAMS), str(layout.PIPELINE))
    return {"git.commit": head, "git.params_committed": "false" if modified else "true"}


def _run_git(*arguments: str) -> str:
    if not shutil.which("git"):
        return ""
    return subprocess.run(["git", *arguments], capture_output=True, text=True).stdout.strip()
