import base64

import numpy as np
import openai
import pytest
import soundfile

import tones
from sonant import Recognizer
from sonant.decoding.subtitles import srt, vtt

TEXT, AUDIO = "abc de cab", tones.encode_wav("abc de. cab")
ENCODED = base64.b64encode(AUDIO).decode()


def transcribe(server, audio=AUDIO, readable=False, **parameters):
    create = server.openai.audio.transcriptions.create
    return create(model="whisper-1", file=audio, extra_body={"readable": readable}, **parameters)


def test_text_is_readable_by_default_where_the_model_can(server):
    assert server.post_audio(AUDIO).json() == {"text": "Abc de. Cab."}
    audio = tones.encode_wav(". ".join(tones.make_text(20, seed) for seed in range(8)))
    *deltas, done = transcribe(server, audio, readable=True, stream=True)
    assert len(deltas) > 2
    assert "".join(event.delta for event in deltas) == done.text == server.post_audio(audio).json()["text"]
    server.service.model.recognizer.formatter = None
    assert server.post_audio(AUDIO).json() == {"text": TEXT}
    assert server.post_audio(AUDIO, readable="true").json()["error"]["param"] == "readable"


def test_openai_client_gets_every_format(server):
    words = Recognizer(tones.make_engine()).transcribe(AUDIO).words
    assert transcribe(server, language="en-US", temperature=0, prompt="").text == TEXT
    for name, expected in {"text": TEXT + "\n", "srt": srt(words), "vtt": vtt(words)}.items():
        assert transcribe(server, response_format=name) == expected
    result = transcribe(server, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(result.model_dump())
    assert (result.text, result.language, result.duration) == (TEXT, "en", 2.74)
    assert [(x.word, x.start, x.end, x.confidence) for x in result.words] == [
        (x.word, x.start_s, x.end_s, x.confidence) for x in words
    ]
    assert [(x.text, x.start) for x in result.segments] == [("abc de", 0), ("cab", words[-1].start_s)]
    assert [model.id for model in server.openai.models.list()] == ["tones"]


def test_streamed_deltas_add_up_to_the_text(server):
    text = tones.make_text(200)
    *deltas, done = transcribe(server, tones.encode_wav(text), stream=True)
    assert len(deltas) > 2
    assert "".join(event.delta for event in deltas) == done.text == text
    assert done.type == "transcript.text.done"


def test_error_after_first_delta_raises_in_client(server, tmp_path):
    samples = np.append(tones.synthesize(tones.make_text(800)), np.nan)
    soundfile.write(tmp_path / "a.wav", samples, 16000, "FLOAT")
    events = transcribe(server, tmp_path / "a.wav", stream=True)
    assert next(events).delta
    with pytest.raises(openai.APIError, match="NaN"):
        list(events)


def test_keywords_bias_only_their_request(server):
    audio = tones.encode_wav("abcd")
    assert transcribe(server, audio, keywords=["abce"]).text == "abce"
    assert transcribe(server, audio).text == "abcd"


def test_silence_gives_empty_results(server):
    audio = tones.encode_wav("..")
    assert transcribe(server, audio, response_format="verbose_json").segments == []
    assert [event.text for event in transcribe(server, audio, stream=True)] == [""]


def test_invalid_audio_or_parameter_is_named_in_status_400(server):
    for name, parameters in [
        ("file", {"audio": b"not audio"}),
        ("file", {"audio": b"", "stream": True}),
        ("prompt", {"prompt": "hello"}),
        ("temperature", {"temperature": 0.5}),
        ("language", {"language": "fr"}),
        ("keywords", {"keywords": ["xyz"]}),
        ("include", {"include": ["logprobs"]}),
        ("response_format", {"response_format": "diarized_json"}),
        ("timestamp_granularities", {"timestamp_granularities": ["word"]}),
        ("stream", {"stream": True, "response_format": "srt"}),
    ]:
        with pytest.raises(openai.BadRequestError, match=f"{name}: ") as error:
            transcribe(server, **parameters)
        assert error.value.param == name
        assert "sonant-request" not in error.value.message
    assert server.http.post("/v1/audio/transcriptions", content=AUDIO).json()["error"]["param"] == "file"


def test_invocations_takes_mlflow_json_formats(server):
    for body in [
        {"dataframe_records": [{"audio": ENCODED}] * 2, "params": {}},
        {"dataframe_split": {"columns": ["id", "audio"], "data": [[1, ENCODED], [2, ENCODED]]}},
        {"instances": [{"audio": ENCODED}] * 2},
        {"inputs": {"audio": [ENCODED] * 2}},
    ]:
        assert server.http.post("/invocations", json=body).json() == {"predictions": [TEXT] * 2}
    assert server.http.get("/ping").text == "\n"


def test_invocations_errors_have_mlflow_format(server):
    for expected, body in [
        ("row 1: undecodable", {"dataframe_records": [{"audio": ENCODED}, {"audio": "AAAA"}]}),
        ("row 0: audio must be", {"dataframe_records": [{"audio": 1}]}),
        ("column named audio", {"dataframe_records": [{"sound": ENCODED}]}),
        ("one of the keys", [ENCODED]),
    ]:
        response = server.http.post("/invocations", json=body)
        assert (response.status_code, response.json()["error_code"]) == (400, "INVALID_PARAMETER_VALUE")
        assert expected in response.json()["message"]
    assert server.http.post("/invocations", content=AUDIO).status_code == 415
    assert server.http.post("/invocations", json={"inputs": [{}] * 100_000}).status_code == 413


def test_every_response_names_the_version_and_is_counted(server):
    responses = [server.post_audio(AUDIO), *map(server.http.get, ["/", "/health", "/missing", "/metrics"])]
    assert [x.status_code for x in responses] == [200, 200, 200, 404, 200]
    assert {x.headers["X-Model-Version"] for x in responses} == {"1"}
    assert 'sonant_requests_total{route="/v1/audio/transcriptions",status="200"} 1.0' in responses[-1].text
    assert server.get_metric("sonant_audio_seconds_total") == pytest.approx(2.74)
