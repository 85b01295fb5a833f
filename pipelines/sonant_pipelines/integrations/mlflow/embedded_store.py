"""The default MLflow store: a SQLite database and an artifact directory, relocatable with the project."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from sonant_pipelines.project import layout

# Table -> column in which MLflow stores absolute artifact URIs.
ARTIFACT_URI_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def get_database_path() -> Path:
    """`dvc exp run --temp` runs in a temporary copy and sets DVC_ROOT to the real project."""
    return Path(os.environ.get("DVC_ROOT", ".")).absolute() / layout.TRACKING_DATABASE


def make_database_uri(path: Path) -> str:
    """`path` must be absolute, since MLflow caches its stores by URI."""
    from sqlalchemy import URL

    return str(URL.create("sqlite", database=str(path)))


def get_artifact_root() -> str:
    return get_database_path().with_name(layout.TRACKING_ARTIFACTS.name).resolve().as_uri()


def initialize_store() -> None:
    """Create the database atomically: MLflow cannot open a partially initialised one."""
    database = get_database_path()
    if not database.exists():
        from mlflow import MlflowClient

        temp_path = database.with_name(f"{database.name}.draft-{os.getpid()}")
        try:
            MlflowClient(make_database_uri(temp_path)).search_experiments()  # creates the tables
            if not database.exists():
                temp_path.rename(database)
        finally:
            temp_path.unlink(missing_ok=True)
    _relocate_artifact_uris()


def _relocate_artifact_uris() -> None:
    """Rewrite the artifact URIs if the project was moved or copied.

    This edits MLflow's tables, because it stores absolute URIs and has no API or command that changes them.
    """
    with closing(sqlite3.connect(get_database_path())) as connection, connection:
        pattern = f"file://%/{layout.TRACKING_ARTIFACTS}/%"
        rows = connection.execute(
            "SELECT artifact_location FROM experiments WHERE artifact_location LIKE ?", [pattern]
        )
        for old_root in {location.rpartition("/")[0] for (location,) in rows} - {get_artifact_root()}:
            for table, column in ARTIFACT_URI_COLUMNS.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old_root, get_artifact_root()]
                )
