import threading
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import openai
import pytest

import tones
from processes import wait_until
from sonant import Recognizer
from sonant.serving.app import create_server
from sonant.serving.service import ModelSource, TranscriptionService
from sonant.serving.settings import ServerSettings


@pytest.fixture
def start_server(tmp_path):
    """Starts uvicorn on a free loopback port. The alias is `registry.version`; "broken" fails to load."""
    (warm_up_path := tmp_path / "warm-up.wav").write_bytes(tones.encode_wav("abc"))

    def load_version(version):
        return Recognizer.load(tmp_path) if version == "broken" else Recognizer(tones.make_engine())

    def start(**settings):
        registry = SimpleNamespace(version="1")
        source = ModelSource("tones", lambda: registry.version, load_version, warm_up_path)
        service = TranscriptionService(source, ServerSettings(port=0, **settings))
        server, backend = create_server(service), service.model.recognizer.ctc.backend
        (thread := threading.Thread(target=server.run)).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        stack.callback(backend.gate.set)
        wait_until(lambda: server.started, 30)
        backend.batches.clear()
        port = server.servers[0].sockets[0].getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        http = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))
        client = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0))
        return SimpleNamespace(
            service=service,
            registry=registry,
            backend=backend,
            port=port,
            stream_url=f"ws://127.0.0.1:{port}/v1/audio/stream",
            http=http,
            openai=client,
            post_audio=lambda audio, **fields: http.post(
                "/v1/audio/transcriptions", files={"file": audio}, data=fields
            ),
            get_metric=service.metrics.registry.get_sample_value,
        )

    with ExitStack() as stack:
        yield start


@pytest.fixture
def server(start_server):
    return start_server()
