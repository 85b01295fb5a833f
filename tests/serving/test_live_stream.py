import json

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import tones
from processes import wait_until

END = '{"type": "end"}'


def encode_pcm(text, rate=16000):
    return (tones.synthesize(text, rate) * 32767).astype("<i2").tobytes()


def receive_event(socket):
    return json.loads(socket.recv(30))


def test_partial_and_final_results_arrive_while_audio_is_sent(server):
    with connect(f"{server.stream_url}?sample_rate=8000&keywords[]=abce", proxy=None) as socket:
        assert socket.response.headers["X-Model-Version"] == receive_event(socket)["model_version"] == "1"
        audio = encode_pcm("abcd cab ", 8000)
        socket.send(audio[:1001])  # splits a sample
        socket.send(audio[1001:])
        assert receive_event(socket).items() >= {"type": "partial", "text": "abce cab"}.items()
        socket.send(encode_pcm(".", 8000))
        assert receive_event(socket).items() >= {"type": "final", "text": "abce cab"}.items()
        socket.send(encode_pcm("b", 8000))
        socket.send(END)
        *_, final, done = map(json.loads, socket)
    assert [(word["word"], word["start"]) for word in final["words"]] == [
        ("b", pytest.approx(2.62, abs=0.02))
    ]
    assert done == {"type": "done", "duration": 2.74}


def test_audio_sent_faster_than_real_time_is_complete(server):
    audio = encode_pcm(text := tones.make_text(500))
    with connect(server.stream_url, proxy=None, max_queue=None) as socket:
        for start in range(0, len(audio), 100_000):
            socket.send(audio[start : start + 100_000])
        socket.send(END)
        events = list(map(json.loads, socket))
    assert " ".join(event["text"] for event in events if event["type"] == "final") == text


def test_errors_are_reported_before_closing(start_server):
    server = start_server(max_duration_s=1, idle_timeout_s=0.5)
    for query, messages, expected in [
        ("?sample_rate=1", [], "sample_rate: "),
        ("?language=fr", [], "language: "),
        ("", ["hello"], "must be binary PCM"),
        ("", [encode_pcm("..")], "limit of 1 s"),
        ("", [], "no audio arrived"),
    ]:
        with connect(server.stream_url + query, proxy=None) as socket:
            for message in messages:
                socket.send(message)
            while (event := receive_event(socket))["type"] != "error":
                pass
        assert expected in event["error"]["message"]


def test_stream_requires_key_and_holds_a_queue_slot_until_closed(start_server):
    server = start_server(api_key="secret", max_queue=1)
    with pytest.raises(InvalidStatus, match="401"):
        connect(server.stream_url, proxy=None)
    with connect(server.stream_url, proxy=None, subprotocols=["sonant", f"bearer.{b'secret'.hex()}"]):
        with pytest.raises(InvalidStatus, match="429"):
            connect(server.stream_url, proxy=None, additional_headers={"Authorization": "Bearer secret"})
        assert server.get_metric("sonant_active_requests") == 1
    wait_until(lambda: server.get_metric("sonant_active_requests") == 0, 30)
