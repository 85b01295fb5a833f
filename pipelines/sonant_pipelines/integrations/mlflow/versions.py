"""Resolves a registry URI to a version number, for a server that follows an alias."""

import re

from sonant.errors import SonantError
from sonant_pipelines.integrations.mlflow.registry import list_versions, require_registry, require_version
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow


def resolve_version(model_uri: str) -> str:
    """Return the current version of `models:/NAME@ALIAS`, `models:/NAME/VERSION` or `models:/NAME/latest`."""
    if not (match := re.fullmatch(r"models:/([\w.-]+)(?:@([\w-]+)|/(latest|\d+))", model_uri)):
        raise SonantError(f"expected models:/NAME@ALIAS or models:/NAME/VERSION; got {model_uri}")
    name, reference = match[1], match[2] or match[3]
    if match[3] and reference != "latest":
        return str(int(reference))
    require_registry(model_uri)
    with connect_mlflow() as mlflow:
        client = mlflow.MlflowClient()
        if reference == "latest":
            version = max(list_versions(client, name), default=None)
        else:
            version = client.get_registered_model(name).aliases.get(reference)
    if not version:
        require_version(model_uri)  # its error lists the existing aliases and versions
        raise SonantError(f"there is no {model_uri}")
    return str(version)
