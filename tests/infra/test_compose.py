import re
import shlex
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

from sonant_pipelines.runtime import telemetry

INFRA = Path(__file__).parents[2] / "infra"
SERVICES = YAML(typ="safe").load(INFRA / "compose.yaml")["services"]
INSTRUCTIONS = (INFRA / "Dockerfile").read_text().replace("\\\n", "").splitlines()


def get_arguments(instruction):
    return [shlex.split(line)[1:] for line in INSTRUCTIONS if line.startswith(f"{instruction} ")]


def test_compose_file_matches_schema():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    result = subprocess.run([*command, INFRA / "compose.yaml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert len(ports) == 4
    assert all(port.startswith("127.0.0.1:") for port in ports)
    assert not any("network_mode" in service for service in SERVICES.values())


def test_every_password_is_required_and_has_no_default():
    # The server refuses to start on its non-loopback address with an empty key.
    assert SERVICES["serve"]["environment"]["SONANT_API_KEY"] == "${SONANT_API_KEY:-}"
    assert "--host=0.0.0.0" in SERVICES["serve"]["command"]
    for service in (service for name, service in SERVICES.items() if name != "serve"):
        secrets = [
            value
            for name, value in service["environment"].items()
            if re.search("PASSWORD|SECRET|AUTH_STRING|SIGNING_KEY", name)
        ]
        assert secrets
        assert all(re.fullmatch(r"(sonant:)?\$\{\w+_PASSWORD:\?[^}]*}", value) for value in secrets)
    assert not re.search(r"://[^/\s]*:[^/\s]*@", str(SERVICES)), "a URL contains a password"


def test_cors_origins_and_allowed_hosts_are_local():
    prefect = SERVICES["prefect"]["environment"]
    assert prefect["PREFECT_SERVER_API_AUTH_STRING"]
    origins = prefect["PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS"].split(",")
    assert set(origins) == {"http://127.0.0.1:4200", "http://localhost:4200"}
    options = dict(word.split("=") for word in SERVICES["mlflow"]["command"] if "=" in word)
    hosts = {host.partition(":")[0] for host in options["--allowed-hosts"].split(",")}
    assert hosts == {"127.0.0.1", "localhost", "mlflow"}


def test_image_disables_telemetry():
    env = dict(pair.split("=", 1) for pairs in get_arguments("ENV") for pair in pairs)
    assert env.items() >= telemetry.OPT_OUT_ENVIRONMENT.items()
    assert "-master.telemetry=false" in SERVICES["s3"]["command"]


def test_copied_files_exist_and_match_dockerignore_allowlist():
    copied = {
        name for *names, _ in get_arguments("COPY") if not names[0].startswith("--from") for name in names
    }
    rules = (INFRA / "Dockerfile.dockerignore").read_text().splitlines()
    assert copied == {rule[1:] for rule in rules if rule.startswith("!")}
    assert all((INFRA.parent / name).exists() for name in copied)


def test_image_runs_as_non_root_user():
    assert get_arguments("USER") == [["1000:1000"]]
