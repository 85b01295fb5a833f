"""Trials of `sonant serve` on loopback. Each prints its figures, and exits with 1 if a bound is exceeded.

switch PROJECT      200 requests from 8 clients, across a promotion and a rollback
long PROJECT        memory, and the latency of 5 s requests, during a 2-hour recording and oversized bodies
throughput PROJECT  /invocations under 8 clients, against `mlflow models serve`
stream LIBRISPEECH  WER and latency of the WebSocket at real-time pace, against the upload route

PROJECT has a champion in its embedded registry. The trials run on a temporary copy of that registry.
"""

import argparse
import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from io import BytesIO
from itertools import groupby
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import psutil
import soundfile
from librispeech import MODEL, compute_wer, read_transcripts
from timing import SONANT, compare_timings, make_call_timer, run_process
from websockets.sync.client import connect

from sonant.audio.constants import SAMPLE_RATE
from sonant.audio.decoding import iter_waveform_blocks
from sonant_pipelines.integrations.mlflow.aliases import RegisteredModel
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow, get_tracking_uri
from sonant_pipelines.project.params import load_params
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from sonant_pipelines.runtime.supervisor import run_supervised

CLIENT_COUNT, REQUEST_COUNT, ROUTE = 8, 200, "/v1/audio/transcriptions"

MESSAGE_SAMPLES = SAMPLE_RATE // 10


def read_samples(*paths: Path) -> np.ndarray:
    samples = np.concatenate([block for path in paths for block in iter_waveform_blocks(path)])
    return (samples.clip(-1, 1) * 32767).astype("<i2")


def encode_wav(samples: np.ndarray) -> bytes:
    soundfile.write(file := BytesIO(), samples, SAMPLE_RATE, format="WAV")
    return file.getvalue()


SPEECH = read_samples(*sorted((DEMO_DIRECTORY / "dev").iterdir()))
SHORT_WAV = encode_wav(SPEECH[: 5 * SAMPLE_RATE])


@contextmanager
def run_server(*command: str, **env: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with (
        run_supervised(*command, f"--port={port}", env=env, stdout=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        while process.poll() is None:
            with suppress(httpx.ConnectError):
                client.get("/ping").raise_for_status()
                break
            time.sleep(0.5)
        else:
            sys.exit(f"the server exited with status {process.returncode}")
        yield client, psutil.Process(process.pid)


def check_bound(name: str, value: float, bound: float) -> bool:
    print(f"{name}: {value:.4g} (at most {bound:.4g}){'' if value <= bound else ' EXCEEDED'}", flush=True)
    return value <= bound


def measure_switch() -> list[bool]:
    """The clients continue past `REQUEST_COUNT` until both version changes are complete."""
    name, responses, finished = load_params().registry.name, [], threading.Event()
    with connect_mlflow() as mlflow:
        model, registry = RegisteredModel(mlflow, name), mlflow.MlflowClient()
        old = model.get_alias_version()
        new = int(
            registry.create_model_version(name, registry.get_model_version_download_uri(name, old)).version
        )

    def send_requests() -> None:
        while not finished.is_set() or len(responses) < REQUEST_COUNT:
            response = client.post(ROUTE, files={"file": SHORT_WAV})
            responses.append((response.status_code, int(response.headers["X-Model-Version"])))
            time.sleep(0.5)

    def wait_for_version(version: int | None) -> float:
        start = time.monotonic()
        while time.monotonic() < start + 60 and {x for _, x in responses[-2 * CLIENT_COUNT :]} != {version}:
            time.sleep(0.05)
        return time.monotonic() - start

    with run_server("sonant_pipelines", "serve") as (client, _), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        futures = [pool.submit(send_requests) for _ in range(CLIENT_COUNT)]
        try:
            wait_for_version(old)
            model.set_champion(new)
            promotion_s = wait_for_version(new)
            run_process(SONANT, "rollback")
            rollback_s = wait_for_version(old)
        finally:
            finished.set()
        for future in futures:
            future.result()
    print(f"{len(responses)} requests; versions {[key for key, _ in groupby(x for _, x in responses)]}")
    return [
        check_bound("Failed requests", sum(status != 200 for status, _ in responses), 0),
        check_bound("Seconds until all clients have the promoted version", promotion_s, 30),
        check_bound("Seconds until all clients have the restored version", rollback_s, 30),
    ]


def measure_peak_memory(process: psutil.Process, function: Callable[[], None]) -> int:
    """Return the peak RSS of `process` and its children, in bytes, while `function` runs."""
    processes, peak = [process, *process.children(recursive=True)], 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(function)
        while not (peak and future.done()):
            peak = max(peak, sum(member.memory_info().rss for member in processes))
            time.sleep(0.02)
        future.result()
    return peak


def measure_long_recording(hours: float, model_options: list[str]) -> list[bool]:
    soundfile.write(path := Path("long.wav"), np.resize(SPEECH, int(hours * 3600 * SAMPLE_RATE)), SAMPLE_RATE)
    latencies_s = []

    def upload_long_recording() -> None:
        with path.open("rb") as file, ThreadPoolExecutor(1) as pool:
            fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
            start, future = (
                time.monotonic(),
                pool.submit(client.post, ROUTE, files={"file": file}, data=fields),
            )
            while not future.done():
                latencies_s.append(time_short_request())
                time.sleep(0.5)
        elapsed_s, result = time.monotonic() - start, future.result().raise_for_status().json()
        print(f"{result['duration']} s of audio, {len(result['words'])} words, {elapsed_s:.0f} s")

    def send_large_bodies() -> None:
        prefix = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        for route, content_type, parts, expected in [
            (ROUTE, "multipart/form-data; boundary=b", [prefix, *[bytes(10**6)] * 1100], 413),
            ("/invocations", "application/json", [b'{"inputs": ["', *[b"A" * 10**6] * 300], 413),
            ("/invocations", "application/json", [b'{"inputs": ["', *[b"A" * 10**6] * 200, b'"]}'], 400),
        ]:
            response = client.post(route, content=iter(parts), headers={"Content-Type": content_type})
            assert response.status_code == expected, response.text

    with run_server("sonant_pipelines", "serve", *model_options) as (client, process):
        time_short_request = make_call_timer(
            lambda: client.post(ROUTE, files={"file": SHORT_WAV}).raise_for_status()
        )
        idle_bytes = measure_peak_memory(process, lambda: None)
        idle_s = median(time_short_request() for _ in range(9))
        peaks = [
            measure_peak_memory(process, function) for function in (upload_long_recording, send_large_bodies)
        ]
    print(f"Idle: {idle_bytes / 1e6:.0f} MB, {idle_s:.3f} s. Under load: median {median(latencies_s):.3f} s")
    return [
        check_bound("Slowest 5 s request, in seconds", max(latencies_s), 3 * idle_s + 1),
        check_bound("MB above idle with the long recording", (peaks[0] - idle_bytes) / 1e6, 500),
        check_bound("MB above idle with large bodies", (peaks[1] - idle_bytes) / 1e6, 500),
    ]


def measure_throughput(rounds: int) -> list[bool]:
    body = json.dumps({"dataframe_records": [{"audio": base64.b64encode(SHORT_WAV).decode()}]})
    with connect_mlflow():  # relocates the copied registry
        uri = f"models:/{load_params().registry.name}@champion"

    def send_requests(client: httpx.Client) -> None:
        def send_request(_: int) -> None:
            client.post(
                "/invocations", content=body, headers={"Content-Type": "application/json"}
            ).raise_for_status()

        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            list(pool.map(send_request, range(REQUEST_COUNT)))

    command = "mlflow", "models", "serve", f"--model-uri={uri}", "--env-manager=local"
    with (
        run_server("sonant_pipelines", "serve") as (client, _),
        run_server(*command, "--host=127.0.0.1", MLFLOW_TRACKING_URI=get_tracking_uri()) as (baseline, _),
    ):
        compare_timings(
            f"5 s requests from {CLIENT_COUNT} clients",
            {"sonant serve": make_call_timer(send_requests, client)},
            {"mlflow models serve": make_call_timer(send_requests, baseline)},
            rounds,
            (REQUEST_COUNT, "requests per second"),
        )
    return []


def stream_utterance(url: str, samples: np.ndarray) -> tuple[str, list[tuple[str, float]]]:
    """Return the final text, and each result's type and the seconds for which its oldest new audio waited."""
    texts, latencies_s, position_s = [], [], None

    def send_audio() -> None:
        for first in range(0, len(samples), MESSAGE_SAMPLES):
            time.sleep(max(0, start + (first + MESSAGE_SAMPLES) / SAMPLE_RATE - time.monotonic()))
            websocket.send(samples[first : first + MESSAGE_SAMPLES].tobytes())
        websocket.send('{"type": "end"}')

    with connect(url, proxy=None) as websocket:
        websocket.recv()
        start = time.monotonic()
        threading.Thread(target=send_audio).start()
        for event in map(json.loads, websocket):
            if event["type"] == "done":
                break
            if position_s is None and event["words"]:
                position_s = event["words"][0]["end"]
            latencies_s.append(
                (event["type"], time.monotonic() - start - (position_s or event["audio_time"]))
            )
            position_s = None if event["type"] == "final" else event["audio_time"]
            texts += [event["text"]] * (event["type"] == "final")
    return " ".join(texts), latencies_s


def measure_stream(directory: Path, model: str, every: int, minutes: float) -> list[bool]:
    references, offline, streamed, latencies_s, duration_s = [], [], [], [], 0.0
    with run_server("sonant_pipelines", "serve", f"--model={model}") as (client, _):
        url = str(client.base_url.copy_with(scheme="ws", path="/v1/audio/stream"))
        for path, reference in list(read_transcripts(directory).items())[::every]:
            samples = read_samples(path)
            if (duration_s := duration_s + len(samples) / SAMPLE_RATE) > minutes * 60:
                break
            body = {"inputs": [base64.b64encode(encode_wav(samples)).decode()]}
            offline += client.post("/invocations", json=body).json()["predictions"]
            text, utterance_latencies_s = stream_utterance(url, samples)
            references.append(reference)
            streamed.append(text)
            latencies_s += utterance_latencies_s
    offline_wer, word_count = compute_wer(references, offline), len(" ".join(references).split())
    print(f"{len(references)} utterances, {word_count} words. Offline WER: {offline_wer}")
    by_type = {name: [x for kind, x in latencies_s if kind == name] for name in ("partial", "final")}
    for name, values in by_type.items():
        print(f"{len(values)} {name} results: median {median(values):.2f} s, maximum {max(values):.2f} s")
    return [
        check_bound("Streaming WER", compute_wer(references, streamed), offline_wer + 1),
        check_bound(
            "95th percentile of partial latency, in seconds", np.percentile(by_type["partial"], 95), 1.5
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trial", choices=["switch", "long", "throughput", "stream"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", help=f"for long (default: the champion) and stream (default: {MODEL})")
    parser.add_argument("--hours", type=float, default=2, help="for long")
    parser.add_argument("--rounds", type=int, default=3, help="for throughput")
    parser.add_argument("--every", type=int, default=1, help="for stream: use every Nth utterance")
    parser.add_argument("--minutes", type=float, default=np.inf, help="for stream: the limit of audio")
    options = parser.parse_args()
    if options.trial == "stream":
        sys.exit(
            not all(measure_stream(options.directory, options.model or MODEL, options.every, options.minutes))
        )
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # never move a shared registry's alias
    trials = {
        "switch": measure_switch,
        "long": lambda: measure_long_recording(
            options.hours, [f"--model={options.model}"] * bool(options.model)
        ),
        "throughput": lambda: measure_throughput(options.rounds),
    }
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(options.directory / "mlruns", Path(copy, "mlruns"))
        for name in "params.yaml", "mlflow.db":
            shutil.copy(options.directory / name, copy)
        with chdir(copy):
            sys.exit(not all(trials[options.trial]()))


if __name__ == "__main__":
    main()
