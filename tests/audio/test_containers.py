import io
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

from sonant.audio.decoding import decode_audio, iter_waveform_blocks
from sonant.corpus.inspection import inspect_source
from sonant.corpus.settings import IngestSettings, Source
from sonant.errors import SonantError
from sonant.inference.inputs import find_audio_files

RATE = 48_000


def make_tone(frequency=440, seconds=1.0, rate=RATE):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(round(rate * seconds)) / rate, dtype=np.float32)


def mux_tracks(format, codec, tracks, video_start_s=0, default_track=None):
    """Each audio track is a list of (timestamp in seconds, samples). `video_start_s=None` omits the video."""
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        streams = [container.add_stream(codec, RATE, layout="mono") for _ in tracks]
        if default_track is not None:
            streams[default_track].disposition = av.stream.Disposition.default
        if video_start_s is not None:
            video_codec = {"flv": "flv", "mpeg": "mpeg1video"}.get(format, "mpeg4")
            video = container.add_stream(video_codec, 25, width=16, height=16)
            for index in range(100):
                frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
                frame.pts = round(25 * video_start_s) + index
                container.mux(video.encode(frame))
            container.mux(video.encode())
        for stream, segments in zip(streams, tracks, strict=True):
            for start_s, samples in segments:
                # Whole codec frames, so that the encoder does not merge samples across a gap.
                size = 1152 if codec == "mp2" else 1024
                for offset in range(0, len(samples) - size + 1, size):
                    frame = av.AudioFrame.from_ndarray(samples[None, offset : offset + size], "fltp", "mono")
                    frame.sample_rate, frame.time_base = RATE, Fraction(1, RATE)
                    frame.pts = round(start_s * RATE) + offset
                    container.mux(stream.encode(frame))
            container.mux(stream.encode())
    return file.getvalue()


def decode_waveform(payload):
    return np.concatenate(list(iter_waveform_blocks(payload)))


def find_onsets_s(samples):
    """The times at which the signal follows at least 0.2 s of silence, or the start."""
    loud = np.flatnonzero(np.abs(samples) > 0.1)
    return list(loud[np.diff(loud, prepend=-16_000) > 3200] / 16_000)


def find_frequency(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples)


TIMESTAMPED = [("mp4", "aac"), ("matroska", "aac"), ("mpegts", "mp2"), ("mpeg", "mp2"), ("flv", "aac")]


@pytest.mark.parametrize(("format", "codec"), TIMESTAMPED)
@pytest.mark.parametrize("start_s", [0, 2])
def test_late_audio_is_on_the_container_clock(format, codec, start_s):
    samples = decode_waveform(mux_tracks(format, codec, [[(start_s, make_tone())]]))
    assert find_onsets_s(samples) == pytest.approx([start_s], abs=0.025)


@pytest.mark.parametrize(("format", "codec"), TIMESTAMPED[:3])
def test_clock_starts_at_the_earliest_stream(format, codec):
    samples = decode_waveform(mux_tracks(format, codec, [[(101, make_tone())]], video_start_s=100))
    assert find_onsets_s(samples) == pytest.approx([1], abs=0.025)


@pytest.mark.parametrize(("format", "codec"), TIMESTAMPED[:3])
@pytest.mark.parametrize("video_start_s", [0, None])
def test_timestamp_gap_becomes_silence(format, codec, video_start_s):
    data = mux_tracks(format, codec, [[(0, make_tone()), (3, make_tone())]], video_start_s)
    assert find_onsets_s(decode_waveform(data)) == pytest.approx([0, 3], abs=0.03)


def test_cue_of_late_audio_is_inside_its_recording(tmp_path):
    (tmp_path / "late.mp4").write_bytes(mux_tracks("mp4", "aac", [[(2, make_tone())]]))
    (tmp_path / "late.srt").write_text("1\n00:00:02,000 --> 00:00:02,900\nhello\n")
    report = inspect_source(Source(path=tmp_path), IngestSettings())
    assert [(row["start_s"], row["text"]) for row in report["utterances"]] == [(2, "hello")]


def test_overlapping_timestamps_do_not_accumulate_drift():
    segments = [(index * 0.2, make_tone(seconds=10_240 / RATE) * (index >= 30)) for index in range(35)]
    samples = decode_waveform(mux_tracks("matroska", "pcm_s16le", [segments]))
    assert find_onsets_s(samples) == pytest.approx([6], abs=0.11)


@pytest.mark.parametrize("second_start_s", [0, 500])
def test_transport_stream_clock_reset_is_not_a_gap(second_start_s):
    data = b"".join(mux_tracks("mpegts", "mp2", [[(s, make_tone())]], s) for s in (0, second_start_s))
    assert len(decode_waveform(data)) / 16_000 == pytest.approx(2, abs=0.1)


def test_audio_only_file_starts_at_its_first_sample():
    early, late = (mux_tracks("matroska", "flac", [[(start_s, make_tone())]], None) for start_s in (0, 3))
    np.testing.assert_array_equal(decode_waveform(early), decode_waveform(late))


def test_gap_beyond_the_limit_is_refused():
    data = mux_tracks("matroska", "pcm_s16le", [[(0, make_tone()), (30_000, make_tone())]], None)
    with pytest.raises(SonantError, match="limit of 6 h"):
        decode_waveform(data)


@pytest.mark.parametrize(("default_track", "frequency"), [(None, 440), (0, 440), (1, 880)])
def test_default_track_is_decoded(default_track, frequency):
    tracks = [[(0, make_tone(440))], [(0, make_tone(880))]]
    samples = decode_waveform(mux_tracks("matroska", "flac", tracks, default_track=default_track))
    assert find_frequency(samples) == pytest.approx(frequency, abs=2)


def encode_tone(frequency, rate, gains, format, subtype=None):
    file = io.BytesIO()
    soundfile.write(file, np.outer(make_tone(frequency, 2, rate), gains), rate, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((44_100, [1], "MP3"), (48_000, [1], "MP3")),
        ((44_100, [1], "MP3"), (44_100, [1, -1], "MP3")),
        ((48_000, [1, 1], "MP3"), (22_050, [1], "MP3")),
        ((44_100, [1], "OGG"), (22_050, [1, 1], "OGG")),
        ((44_100, [1, 1], "OGG"), (16_000, [1], "OGG", "OPUS")),
        ((16_000, [1], "WAV"), (44_100, [1, 1], "WAV")),
        ((16_000, [1], "FLAC"), (8000, [1], "FLAC")),
    ],
)
def test_format_may_change_mid_stream(tmp_path, first, second):
    (path := tmp_path / "joined").write_bytes(encode_tone(440, *first) + encode_tone(880, *second))
    samples = decode_waveform(path)
    np.testing.assert_array_equal(samples, decode_waveform(path.read_bytes()))
    assert decode_audio(path).sample_rate == first[0]
    assert len(samples) / 16_000 == pytest.approx(4, abs=0.2)
    for part, frequency in (samples[8000:24_000], 440), (samples[40_000:56_000], 880):
        assert find_frequency(part) == frequency
        assert part.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


def test_chained_ogg_links_may_share_a_serial_number():
    assert len(decode_waveform(encode_tone(440, 16_000, [1], "OGG") * 2)) == 64_000


def test_videos_in_a_directory_are_read_and_other_files_are_counted(tmp_path, capsys):
    for name, format in {"a.avi": "avi", "b.MTS": "mpegts", "c.mpg": "mpeg"}.items():
        (tmp_path / name).write_bytes(mux_tracks(format, "mp2", [[(0, make_tone())]]))
    for name in "a.jpg", "b.jpg", "c.xyz":
        (tmp_path / name).touch()
    frequencies = [find_frequency(decode_waveform(path)) for path in find_audio_files(tmp_path)]
    assert frequencies == pytest.approx([440] * 3, abs=2)
    assert f"Skipped 3 non-audio file(s) in {tmp_path}: .jpg ×2, .xyz ×1" in capsys.readouterr().err
