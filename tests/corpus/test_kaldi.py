import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from sonant.audio.kaldi_ark import read_ark_entry
from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers.kaldi_pipes import resolve_pipe_command
from sonant.errors import SonantError
from sonant.features.extraction import load_features, read_features
from sonant.features.settings import FeatureSpec


def test_segments_are_clamped_open_ended_or_rejected(write_audio, write_file, inspect_corpus):
    write_audio("rec.wav", 2.995)
    write_file("data/wav.scp", "rec rec.wav\nidle rec.wav\n")
    write_file(
        "data/segments", "a rec 1.0 3.0\nb rec 1.0 -1\nc rec 4.0 5.0\nd rec 2 1\ne gone 0 1\nf rec x 1\ng\n"
    )
    write_file("data/text", "a one\nb two\nc three\nd x\ne x\nf x\ng x\nh orphan\n")
    write_file("data/utt2spk", "a anna\nb ben\n")
    report = inspect_corpus("data")
    assert report.get_column("duration_s") == {"a": 1.995, "b": 1.995}
    assert report.get_column("speaker") == {"a": "anna", "b": "ben"}
    assert {id: reason.partition(":")[0] for id, reason in report.rejected.items()} == {
        "c": "segment outside its recording",
        "d": "segment ends before it starts",
        "e": "missing audio",
        "f": "not a time in seconds",
        "g": "malformed segment",
        "h": "missing audio",
        "idle": "recording has no segments",
    }


@pytest.mark.parametrize("source_path", ["data", "data/wav.scp", "data/text"])
def test_windows_files_and_spaces_in_paths(write_audio, write_file, inspect_corpus, source_path):
    write_audio("my clips/é 1.wav")
    write_audio("my clips/2.wav")
    write_file("data/wav.scp", "\ufeff007\tmy clips\\é 1.wav\r\n\r\nbare my clips/2.wav\r\n")
    write_file("data/text", "\ufeff007 null \r\n")
    report = inspect_corpus(source_path)
    assert report.get_column("text") == {"007": "null"}
    assert report.rejected == {"bare": "no transcript has this id"}


@pytest.mark.parametrize(("suffix", "tagged"), [("wav", False), ("wav", True), ("flac", True)])
def test_audio_in_ark_archive(write_audio, write_file, run_ingest, suffix, tagged):
    archive, scp = b"", ""
    for index in range(4):
        write_audio(file := Path(f"{index}.{suffix}"))
        archive += f"u{index} ".encode()
        scp += f"u{index} data/wav.ark:{len(archive)}\n"
        archive += (b"AUDIO\2" + file.stat().st_size.to_bytes(2, "little")) * tagged + file.read_bytes()
    write_file("data/wav.ark", archive)
    write_file("data/wav.scp", scp)
    write_file("data/text", "".join(f"u{index} hello\n" for index in range(4)))
    assert np.array_equal(run_ingest("data").get_features("u2"), load_features(f"2.{suffix}", FeatureSpec()))


def copy_matrix_archive():
    """Copies an archive written by kaldi-native-io, and returns the offset of each matrix format."""
    archive = Path(shutil.copy(Path(__file__).with_name("matrices.ark"), ".")).read_bytes()
    formats = ("float", "double", "text", "quartiles", "two_bytes", "one_byte")
    return {format: archive.index(f"{format} ".encode()) + len(format) + 1 for format in formats}


MATRIX = np.sin(np.arange(30 * 4).reshape(30, 4)) * [1, 2, 3, 4] + [0, 5, -5, 10]


def test_matrices_match_within_storage_precision():
    tolerances = {"quartiles": 0.03, "two_bytes": 3e-4, "one_byte": 0.05}
    for format, offset in copy_matrix_archive().items():
        matrix = read_features(read_ark_entry(Path("matrices.ark"), offset))
        np.testing.assert_allclose(
            matrix, MATRIX, rtol=1e-3, atol=tolerances.get(format, 1e-5), err_msg=format
        )


def test_truncated_matrix_is_rejected():
    for offset in copy_matrix_archive().values():
        for byte_count in (4, 12, 100):
            Path("cut.ark").write_bytes(Path("matrices.ark").read_bytes()[: offset + byte_count])
            with pytest.raises(SonantError, match=r"cut\.ark"):
                read_ark_entry(Path("cut.ark"), offset)


def test_precomputed_features(write_audio, write_file, run_ingest):
    members = {format: f"matrices.ark:{offset}" for format, offset in copy_matrix_archive().items()}
    members["part"] = members["quartiles"] + "[10:29]"
    write_file("data/feats.scp", "".join(f"{id} {member}\n" for id, member in members.items()))
    write_file("data/text", "".join(f"{id} hello\n" for id in members))
    result = run_ingest("data")
    assert result.store.spec == FeatureSpec(kind="external", bins=4)
    np.testing.assert_allclose(result.get_features("two_bytes"), MATRIX, atol=0.01)
    assert np.array_equal(
        result.get_features("part"), load_features(members["quartiles"], result.store.spec)[10:30]
    )
    write_audio("speech.wav")
    with pytest.raises(SonantError, match="trained on precomputed features"):
        load_features("speech.wav", result.store.spec)


def test_mixing_audio_and_features_raises(make_corpus, write_file, run_ingest):
    np.save("a.npy", np.ones((50, 13)))
    with pytest.raises(SonantError, match="only one input type"):
        run_ingest(make_corpus(5), write_file("more.csv", "audio,text\na.npy,hello\n"))


class TouchOnUnpickle:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_commands_are_not_executed_and_pickles_are_not_loaded(write_file, inspect_corpus):
    write_file("data/a.ark", b"u PKL" + pickle.dumps(TouchOnUnpickle()))
    np.save("data/b.npy", np.array([TouchOnUnpickle()]), allow_pickle=True)
    write_file("data/feats.scp", "a a.ark:2\nb b.npy\nc touch ran |\nd | touch ran\n")
    report = inspect_corpus("data")
    assert not report.kept
    assert "pickle" in report.rejected["a"] and "pickle" in report.rejected["b"]
    assert (
        "unsupported pipe command" in report.rejected["c"]
        and "unsupported pipe command" in report.rejected["d"]
    )
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("command", "channel"),
    [
        ("flac -c -d -s 'a b.flac' |", -1),
        ("/usr/bin/flac -cds a\\ b.flac|", -1),
        ('cat "a b.flac" |', -1),
        ("tools/sph2pipe -f wav -p -c 2 'a b.flac' |", 1),
        ("sox 'a b.flac' -t wav -r 16000 -b 16 -c 1 - |", -1),
        ("sox -t flac 'a b.flac' -t wav - remix 1 rate 16k 2>/dev/null |", 0),
        ("sph2pipe -f wav -p -c 1 'a b.flac' | sox -R -t wav - -t wav - rate 16000 |", 0),
        ("ffmpeg -v error -i 'a b.flac' -f wav -ar 16000 -ab 16 -ac 1 - |", -1),
        ("ffmpeg -i 'a b.flac' -map_channel 0.0.1 -f wav pipe:1 |", 1),
    ],
)
def test_decode_only_commands_resolve_to_recording(write_audio, command, channel):
    write_audio("a b.flac")
    entry = resolve_pipe_command(ManifestEntry("here"), command, PathResolver(Path()))
    assert (Path(entry.recording.path), entry.recording.channel) == (Path("a b.flac"), channel)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("sox a.wav -t wav - speed 0.9 |", "speed 0.9"),
        ("sox -v 0.5 a.wav -t wav - |", "-v 0.5"),
        ("sox -r 8000 a.wav -t wav - |", "-r 8000"),
        ("sox a.wav a.wav -t wav - |", "a.wav"),
        ("sox a.wav -t wav -r 8000 - |", "audio to 8000 Hz"),
        ("sox -n -t wav - synth 1 sine 300 |", "synthesises"),
        ("sph2pipe -f wav -t 1:2 a.wav |", "-t 1:2"),
        ("flac -cd --skip=100 a.wav |", "--skip"),
        ("ffmpeg -ss 1 -i a.wav -f wav - |", "-ss 1"),
        ("cat a.wav; touch ran |", "needs a shell"),
        ("cat $(touch ran)a.wav |", "needs a shell"),
        ("cat a.wav | wav-reverberate - - |", "wav-reverberate"),
        ("cat 'a.wav |", "quotes"),
        ("|", "no input file"),
    ],
)
def test_unsupported_commands_are_rejected_with_cause(
    write_audio, write_file, inspect_corpus, command, cause
):
    write_audio("a.wav")
    write_file("data/wav.scp", f"u {command}\n")
    assert cause in inspect_corpus("data").rejected["u"]
    assert not Path("ran").exists()


@pytest.mark.skipif(not shutil.which("sox"), reason="needs SoX")
def test_parsed_command_matches_sox_output(write_audio, write_file, make_corpus, run_ingest):
    write_audio("a.wav", channels=2)
    write_file("data/wav.scp", "u sox a.wav -t wav - remix 2 |\n")
    piped = subprocess.check_output(["sox", "a.wav", "-t", "wav", "-", "remix", "2"])
    assert np.array_equal(
        run_ingest(make_corpus(5), "data").get_features("u"), load_features(piped, FeatureSpec())
    )
