"""Limits, authentication, disconnects and version changes."""

import http.client
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import tones
from processes import wait_until
from sonant.errors import SonantError
from sonant.serving.settings import ServerSettings
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow
from sonant_pipelines.integrations.mlflow.versions import resolve_version

AUDIO, LONG_AUDIO = tones.encode_wav("abc"), tones.encode_wav(tones.make_text(600))
ROUTE = "/v1/audio/transcriptions"


def send_upload(server, audio, omitted_bytes=0, **fields):
    """Return the connection without reading the response."""
    request = httpx.Request("POST", ROUTE, files={"file": audio}, data=fields)
    body, connection = request.read(), http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request(
        "POST", ROUTE, body[: len(body) - omitted_bytes], {**request.headers, "Connection": "close"}
    )
    return connection


def test_oversized_body_gets_413_with_or_without_declared_length(start_server):
    server = start_server(max_body_mb=1)
    assert send_upload(server, bytes(30_000_000)).getresponse().status == 413
    assert send_upload(server, bytes(2_000_000), omitted_bytes=2_000_000).getresponse().status == 413
    chunks, headers = (bytes(100_000) for _ in range(30)), {"Content-Type": "application/json"}
    response = server.http.post("/invocations", content=chunks, headers=headers)
    assert (response.status_code, "1 MB (--max-body-mb)" in response.text) == (413, True)
    assert server.post_audio(AUDIO).json() == {"text": "Abc."}


@pytest.mark.parametrize(("limit_s", "audio"), [(0.2, AUDIO), (200, LONG_AUDIO)], ids=["short", "long"])
def test_long_audio_gets_413_before_it_is_transcribed(start_server, limit_s, audio):
    server = start_server(max_duration_s=limit_s)
    response = server.post_audio(audio, stream="true")
    assert (response.status_code, f"{limit_s} s (--max-duration-s)" in response.text) == (413, True)
    assert len(server.backend.batches) <= 1


def test_full_queue_gets_429_until_stalled_upload_times_out(start_server):
    server = start_server(max_queue=1, idle_timeout_s=2)
    connection = send_upload(server, AUDIO, omitted_bytes=100)
    wait_until(lambda: server.get_metric("sonant_active_requests") == 1, 30)
    response = server.post_audio(AUDIO)
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    assert server.http.get("/health").is_success
    assert connection.getresponse().status == 408
    assert server.post_audio(AUDIO).is_success


@pytest.mark.parametrize("stream", ["false", "true"])
def test_disconnect_stops_inference(server, stream):
    server.backend.gate.clear()
    connection = send_upload(server, LONG_AUDIO, stream=stream)
    wait_until(lambda: len(server.service.queue), 30)
    connection.close()
    wait_until(lambda: not len(server.service.queue), 30)
    server.backend.gate.set()
    wait_until(lambda: server.get_metric("sonant_requests_total", {"route": ROUTE, "status": "499"}), 30)
    assert len(server.backend.batches) <= 2


def test_api_key_protects_all_routes_but_page_and_health(start_server):
    server = start_server(api_key="secret")
    assert server.openai.audio.transcriptions.create(model="any", file=AUDIO).text == "Abc."
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="other").models.list()
    statuses = [server.http.get(path).status_code for path in ("/", "/health", "/ping", "/metrics")]
    assert statuses == [200, 200, 200, 401]
    assert server.http.post("/invocations", json={}).status_code == 401


def test_without_api_key_only_loopback_is_served(server):
    for origin, status in {"http://localhost:3000": 200, "https://example.com": 403, "null": 403}.items():
        assert server.http.get("/v1/models", headers={"Origin": origin}).status_code == status
    for host in "0.0.0.0", "::", "", "example.com":
        with pytest.raises(SonantError, match="SONANT_API_KEY"):
            ServerSettings(host)
    assert ServerSettings("0.0.0.0", api_key="secret").host == "0.0.0.0"


def test_request_in_progress_keeps_its_version_and_failed_load_keeps_current_one(server, capsys):
    def switch_version(version):
        server.registry.version = version
        server.service.update_model()
        return server.post_audio(AUDIO).raise_for_status().headers["X-Model-Version"]

    server.backend.gate.clear()
    with ThreadPoolExecutor() as pool:
        earlier = pool.submit(server.post_audio, AUDIO)
        wait_until(lambda: server.backend.batches, 30)
        assert switch_version("2") == "2"
        server.backend.gate.set()
    assert (earlier.result().headers["X-Model-Version"], earlier.result().json()) == ("1", {"text": "Abc."})
    replaced = weakref.ref(server.service.model.recognizer.ctc.backend)
    assert [switch_version(version) for version in ("broken", "broken", "1")] == ["2", "2", "1"]
    assert capsys.readouterr().err.count("Version 2 continues to serve") == 1
    wait_until(lambda: replaced() is None, 10)


def test_registry_uri_resolves_to_current_version(tmp_path, monkeypatch, request):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    with connect_mlflow() as mlflow:
        request.addfinalizer(lambda: mlflow.set_tracking_uri(None))
        client = mlflow.MlflowClient()
        client.create_registered_model("asr")
        for _ in range(2):
            client.create_model_version("asr", str(tmp_path))
        client.set_registered_model_alias("asr", "champion", "1")
    assert [resolve_version(f"models:/asr{x}") for x in ("@champion", "/latest", "/1")] == ["1", "2", "1"]
    with pytest.raises(SonantError, match="asr has @champion, 1, 2"):
        resolve_version("models:/asr@challenger")


def test_each_project_in_one_process_has_its_own_registry(tmp_path, monkeypatch, request):
    projects = {tmp_path / "first": "1", tmp_path / "100%20 ?#é": "2"}
    for project, version in projects.items():
        project.mkdir()
        monkeypatch.chdir(project)
        with connect_mlflow() as mlflow:
            (client := mlflow.MlflowClient()).create_registered_model("asr")
            for _ in range(int(version)):
                client.create_model_version("asr", str(tmp_path))
    request.addfinalizer(lambda: mlflow.set_tracking_uri(None))
    for project, version in projects.items():
        monkeypatch.chdir(project)
        assert resolve_version("models:/asr/latest") == version
    assert sorted(tmp_path.iterdir()) == sorted(projects)
