"""End-to-end check of the services in compose.yaml, without Docker: `python infra/check_services.py`.

Requires the PostgreSQL binaries, SeaweedFS's `weed` and `wget` in PATH, and the extras `s3` and `server`.
"""

import json
import secrets
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import boto3
import httpx
from local_stack import make_isolated_env, run_stack
from ruamel.yaml import YAML

from sonant_pipelines.project.scaffold import DEMO_DIRECTORY

MLFLOW_URL = "http://127.0.0.1:5000"
PREFECT_URL = "http://127.0.0.1:4200/api"
S3_URL = "http://127.0.0.1:8333"
PASSWORDS = {f"{name}_PASSWORD": secrets.token_hex(16) for name in ("POSTGRES", "PREFECT", "S3")}
CLIENT_ENV = {
    "MLFLOW_TRACKING_URI": MLFLOW_URL,
    "PREFECT_API_URL": PREFECT_URL,
    "PREFECT_API_AUTH_STRING": f"sonant:{PASSWORDS['PREFECT_PASSWORD']}",
}
UTTERANCE_COUNTS = {"train": 8, "dev": 7, "test": 2}
TINY_PARAMS = {"encoder": {"layers": 1, "width": 32}, "pretrain": {"steps": 4}, "finetune": {"steps": 50}}
TRAINING_STAGES = {"featurize", "pretrain", "finetune", "selftrain", "tune"}

client = httpx.Client(trust_env=False, timeout=60)


@dataclass(frozen=True)
class Shell:
    directory: Path
    home: Path

    def __call__(self, *command: str | Path) -> str:
        env = make_isolated_env(self.home) | CLIENT_ENV
        result = subprocess.run(command, cwd=self.directory, env=env, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{result.stdout}{result.stderr}\n{command[0]} {command[1]} failed")
        return result.stdout


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="sonant-") as name, run_stack(Path(name), PASSWORDS):
        directory = Path(name)
        check_access_control()
        first, second = (Shell(directory / name, directory / f"{name}-home") for name in ("first", "second"))
        make_project(first)
        check_first_run(first)
        replace(second, directory=directory)("git", "clone", first.directory, second.directory)
        check_clone(second, first)


def check_equal(description: str, actual: object, expected: object = True) -> None:
    if actual != expected:
        sys.exit(f"FAILED: {description}: expected {expected!r}, got {actual!r}")
    print(f"ok: {description}", flush=True)


def check_access_control() -> None:
    check_equal("S3 requires credentials", client.get(f"{S3_URL}/dvc").status_code, 403)
    check_equal(
        "Prefect requires authentication", client.post(f"{PREFECT_URL}/flows/filter").status_code, 401
    )
    response = client.get(f"{PREFECT_URL}/health", headers={"Origin": "http://example.com"})
    check_equal("Prefect rejects other origins", response.headers.get("Access-Control-Allow-Origin"), None)
    check_equal(
        "MLflow rejects other Host headers",
        client.get(MLFLOW_URL, headers={"Host": "example.com"}).status_code,
        403,
    )


def make_project(shell: Shell) -> None:
    data = shell.directory / "data"
    for split, count in UTTERANCE_COUNTS.items():
        lines = (DEMO_DIRECTORY / f"{split}.jsonl").read_text().splitlines()[:count]
        (data / split).mkdir(parents=True)
        (data / f"{split}.jsonl").write_text("\n".join(lines))
        for line in lines:
            shutil.copy(DEMO_DIRECTORY / json.loads(line)["audio_filepath"], data / split)
    shell(
        "sonant",
        "init",
        ".",
        "--recipe=small",
        "--data=data/train.jsonl",
        "--dev=data/dev.jsonl",
        "--test=data/test.jsonl",
    )
    yaml, file = YAML(), shell.directory / "params.yaml"
    params = yaml.load(file)
    for section, values in TINY_PARAMS.items():
        params[section].update(values)
    yaml.dump(params, file)
    shell("dvc", "add", "data")
    shell("dvc", "remote", "add", "--default", "storage", "s3://dvc/tiny")
    shell("dvc", "remote", "modify", "storage", "endpointurl", S3_URL)
    configure_s3_credentials(shell)


def configure_s3_credentials(shell: Shell) -> None:
    shell("dvc", "remote", "modify", "--local", "storage", "access_key_id", "sonant")
    shell("dvc", "remote", "modify", "--local", "storage", "secret_access_key", PASSWORDS["S3_PASSWORD"])


def check_first_run(shell: Shell) -> None:
    tasks = run_pipeline(shell)
    check_equal(
        "training, push and promote completed", tasks["Completed"] >= {*TRAINING_STAGES, "push", "promote"}
    )
    check_equal(
        "version 1 is registered, and is the champion",
        get_model_versions(),
        {"1": {"challenger", "champion"}},
    )
    check_equal("the project has no local MLflow store", list(shell.directory.glob("ml*")), [])
    check_equal(
        "MLflow's bucket has the weights",
        any(key.endswith(".safetensors") for key in list_object_keys("mlflow")),
    )
    check_equal("DVC's bucket has the outputs", bool(list_object_keys("dvc")))
    shell("git", "add", "--all")
    shell("git", "-c", "user.name=check", "-c", "user.email=check@localhost", "commit", "--message=Train")


def check_clone(shell: Shell, original: Shell) -> None:
    audio = min((original.directory / "data" / "test").iterdir())
    transcribe = ["sonant", "transcribe", "--format=jsonl", audio, "--model"]
    served = shell(*transcribe, "models:/sonant@champion")
    check_equal("champion output matches the local model", served, original(*transcribe, "artifacts/model"))
    configure_s3_credentials(shell)
    tasks = run_pipeline(shell)
    check_equal(
        "a clone restores all training stages from the cache", TRAINING_STAGES - tasks["Cached"], set()
    )
    weights = (clone.directory / "artifacts/model/model.safetensors" for clone in (shell, original))
    check_equal("the clone's weights are identical", len({file.read_bytes() for file in weights}), 1)
    check_equal("the clone registers no new version", get_model_versions(), {"1": {"challenger", "champion"}})


def run_pipeline(shell: Shell) -> dict[str, set[str]]:
    """Run the pipeline, and return its task names by state, as reported by the Prefect server."""
    shell("sonant", "run")
    (run,) = query_prefect("flow_runs", sort="START_TIME_DESC", limit=1)
    tasks = query_prefect("task_runs", flow_runs={"id": {"any_": [run["id"]]}})
    return {
        state: {t["name"] for t in tasks if t["state_name"] == state} for state in ("Completed", "Cached")
    }


def query_prefect(kind: str, **query: object) -> Any:
    auth = "sonant", PASSWORDS["PREFECT_PASSWORD"]
    return client.post(f"{PREFECT_URL}/{kind}/filter", json=query, auth=auth).raise_for_status().json()


def get_model_versions() -> dict[str, set[str]]:
    """Map each registered version to its aliases."""
    api = f"{MLFLOW_URL}/api/2.0/mlflow"
    aliases = client.get(f"{api}/registered-models/get?name=sonant").json()["registered_model"]["aliases"]
    numbers = (
        item["version"] for item in client.get(f"{api}/model-versions/search").json()["model_versions"]
    )
    return {number: {item["alias"] for item in aliases if item["version"] == number} for number in numbers}


def list_object_keys(bucket: str) -> list[str]:
    s3 = boto3.Session("sonant", PASSWORDS["S3_PASSWORD"], region_name="us-east-1").resource(
        "s3", endpoint_url=S3_URL
    )
    return [item.key for item in s3.Bucket(bucket).objects.all()]


if __name__ == "__main__":
    main()
