"""The `champion` alias of a registered model, with its decision log and rollback history."""

import json
from datetime import UTC, datetime
from types import ModuleType

from sonant.errors import SonantError
from sonant_pipelines.integrations.mlflow.registry import (
    CHAMPION,
    MODEL_HASH_TAG,
    has_registry,
    list_versions,
)
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow

FORMER_CHAMPIONS_TAG = "sonant.former_champions"

ROLLED_BACK_TAG = "sonant.rolled_back"

# MLflow limits a tag value to 5,000 characters.
MAX_FORMER_CHAMPIONS = 500


def find_champion(name: str) -> int | None:
    """The champion's version, or None if there is no registry, no such model or no champion."""
    if not has_registry():
        return None
    with connect_mlflow() as mlflow:
        is_registered = mlflow.MlflowClient().search_registered_models(f"name = '{name}'")
        return RegisteredModel(mlflow, name).get_alias_version() if is_registered else None


class RegisteredModel:
    def __init__(self, mlflow: ModuleType, name: str) -> None:
        self.name, self._client = name, mlflow.MlflowClient()
        if not self._client.search_registered_models(f"name = '{name}'"):
            raise SonantError(f"no model named {name} is registered yet. Run the pipeline first.")

    def get_alias_version(self, alias: str = CHAMPION) -> int | None:
        version = self._client.get_registered_model(self.name).aliases.get(alias)
        return version and int(version)

    def get_version_tags(self, version: int) -> dict[str, str]:
        return self._client.get_model_version(self.name, str(version)).tags

    def set_version_tag(self, version: int, key: str, value: str) -> None:
        self._client.set_model_version_tag(self.name, str(version), key, value)

    def record_decision(self, version: int, decision: str) -> None:
        """Write one tag per decision, so that the MLflow UI shows the version's full history."""
        self.set_version_tag(version, f"sonant.decision.{datetime.now(UTC):%Y-%m-%dT%H.%M.%SZ}", decision)

    def is_rolled_back(self, version: int) -> bool:
        """Also true if the same model was rolled back as another version, which has since been deleted."""
        model_tags = self._client.get_registered_model(self.name).tags
        return (
            ROLLED_BACK_TAG in self.get_version_tags(version) or self._get_rollback_key(version) in model_tags
        )

    def set_champion(self, version: int) -> None:
        if champion := self.get_alias_version():
            self._set_former_champions([*self._get_former_champions(), champion])
        if ROLLED_BACK_TAG in self.get_version_tags(version):
            self._client.delete_model_version_tag(self.name, str(version), ROLLED_BACK_TAG)
        if self.is_rolled_back(version):
            self._client.delete_registered_model_tag(self.name, self._get_rollback_key(version))
        self._client.set_registered_model_alias(self.name, CHAMPION, str(version))

    def rollback_champion(self) -> str:
        """Restore the previous champion and return a message describing the change."""
        if not (champion := self.get_alias_version()):
            raise SonantError(f"{self.name} has no champion to roll back")
        # An interrupted `set_champion` can leave the champion in the list of former champions.
        others = set(list_versions(self._client, self.name)) - {champion}
        former = [version for version in self._get_former_champions() if version in others]
        if not former:
            raise SonantError(f"version {champion} of {self.name} has no earlier champion to restore")
        message = (
            f"Rolled back from version {champion} of {self.name}. Version {former[-1]} is champion again."
        )
        self.set_version_tag(champion, ROLLED_BACK_TAG, "true")
        self._client.set_registered_model_tag(self.name, self._get_rollback_key(champion), "true")
        self._client.set_registered_model_alias(self.name, CHAMPION, str(former[-1]))
        self._set_former_champions(former[:-1])
        for version in champion, former[-1]:
            self.record_decision(version, message)
        return message

    def _get_rollback_key(self, version: int) -> str:
        return f"{ROLLED_BACK_TAG}.{self.get_version_tags(version).get(MODEL_HASH_TAG, version)}"

    def _get_former_champions(self) -> list[int]:
        return json.loads(self._client.get_registered_model(self.name).tags.get(FORMER_CHAMPIONS_TAG, "[]"))

    def _set_former_champions(self, versions: list[int]) -> None:
        self._client.set_registered_model_tag(
            self.name, FORMER_CHAMPIONS_TAG, json.dumps(versions[-MAX_FORMER_CHAMPIONS:])
        )
