"""Wall time and peak memory of each command and Python call, on a tiny and a large input.

    python benchmarks/commands.py PROJECT LIBRISPEECH TEXT_FILE WIKIPEDIA_HOMOGRAPHS CPP

Uses the model of the completed PROJECT, read-only. The large inputs are 1 h of audio and 30,000 lines of
text. Each measurement covers one new process, including start-up.
"""

import contextlib
import itertools
import os
import random
import re
import shlex
import sys
import tempfile
from pathlib import Path

import soundfile
import typer
from librispeech import MODEL, read_transcripts
from timing import SONANT, run_process

SIZES = {"tiny": {"lines": 1, "audio_s": 1}, "large": {"lines": 30_000, "audio_s": 3600}}
LOAD = "import sonant, soundfile; model = sonant.Recognizer.load('model'); "
PYTHON_CALLS = {
    "G2P()(line)": "import sonant; g2p = sonant.G2P(); [g2p(line) for line in open('en.txt')]",
    "G2P().convert(lines)": "import sonant; sonant.G2P().convert(open('en.txt').read().splitlines())",
    "Recognizer.transcribe(directory)": LOAD + "model.transcribe('utterances')",
    "Recognizer.transcribe(samples)": LOAD + "model.transcribe(soundfile.read('long.flac', dtype='f4')[0])",
}
# Run in order, once in each input size's directory; some read the output of earlier ones.
SIZE_DEPENDENT = [
    "init project --data utterances",
    "inspect utterances",
    "inspect en.txt",
    "g2p < en.txt",
    "g2p --json < en.txt",
    "g2p --lang zh < zh.txt",
    "heteronyms evaluate homographs",
    "heteronyms predict homographs",
    "heteronyms train homographs --out heteronyms",
    "score ref.txt hyp.txt",
    "score ref-zh.txt hyp-zh.txt",
    "transcribe --model model utterances",
    "transcribe --model model --format srt long.flac",
    "transcribe --model ../tiny/export utterances",
]
# These are independent of input size, except the hub model, which transcribe.py measures.
FIXED_COST = ["--help", "init demo", "export --model model", f"transcribe --model {MODEL} utterances"]
# Runs in a small intermediate process, because on Linux a child inherits its parent's peak RSS.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
print(f"{time.perf_counter() - start:7.2f} s {peak_mb:6,.0f} MB")
"""


def write_audio(librispeech: Path, audio_s: float) -> None:
    Path("utterances").mkdir()
    with (
        soundfile.SoundFile("long.flac", "w", 16_000, 1) as concatenated,
        Path("utterances/all.trans.txt").open("w") as texts,
    ):
        for file, text in read_transcripts(librispeech).items():
            Path("utterances", file.name).symlink_to(file)
            texts.write(f"{file.stem} {text}\n")
            concatenated.write(soundfile.read(file)[0].clip(-1, 1))
            if concatenated.frames > 16_000 * audio_s:
                break


def write_text(lines: list[str], count: int, lang: str, suffix: str, separator: str) -> None:
    """Write plain text, a reference file, and a hypothesis file with 10% of the words deleted."""
    lines, rng = list(itertools.islice(itertools.cycle(lines), count)), random.Random(0)
    tokenized = (line.split() if separator else line for line in lines)
    hypotheses = (separator.join(token for token in tokens if rng.random() > 0.1) for tokens in tokenized)
    Path(f"{lang}.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    for prefix, texts in {"ref": lines, "hyp": hypotheses}.items():
        numbered = (f"u{index} {text}\n" for index, text in enumerate(texts))
        Path(f"{prefix}{suffix}.txt").write_text("".join(numbered), "utf-8")


def write_homographs(wikipedia: Path, count: int) -> None:
    Path("homographs").mkdir()
    for table in sorted(wikipedia.glob("data/train/*.tsv"))[:count]:
        Path("homographs", table.name).symlink_to(table)


def measure_command(name: str, directory: Path) -> str:
    arguments, _, stdin_path = name.partition(" < ")
    command = (
        (sys.executable, "-c", PYTHON_CALLS[name])
        if name in PYTHON_CALLS
        else (SONANT, *shlex.split(arguments))
    )
    with contextlib.chdir(directory):
        return run_process(
            sys.executable, "-c", MEASURE_SCRIPT, *command, stdin=stdin_path or os.devnull
        ).rstrip()


def main(project: Path, librispeech: Path, text: Path, wikipedia: Path, cpp: Path, only: str = "") -> None:
    """--only is a regular expression that selects the commands."""
    project, librispeech, wikipedia = project.absolute(), librispeech.absolute(), wikipedia.absolute()
    english = text.read_text("utf-8").splitlines()
    mandarin = (cpp / "data" / "dev.sent").read_text("utf-8").replace("▁", "").splitlines()
    names = [name for name in (*FIXED_COST, *SIZE_DEPENDENT, *PYTHON_CALLS) if re.search(only, name)]
    with tempfile.TemporaryDirectory() as temp_dir:
        for size, limits in SIZES.items():
            Path(temp_dir, size).mkdir()
            with contextlib.chdir(Path(temp_dir, size)):
                Path("model").symlink_to(project / "artifacts" / "model")
                write_text(english, limits["lines"], "en", "", " ")
                write_text(mandarin, limits["lines"], "zh", "-zh", "")
                write_homographs(wikipedia, limits["lines"])
                if re.search("utterances|long|Recognizer", " ".join(names)):
                    write_audio(librispeech, limits["audio_s"])
        print(f"{'':56}{'tiny':>19}{'large':>22}")
        for name in names:
            sizes = ["tiny"] if name in FIXED_COST else SIZES
            results = (measure_command(name, Path(temp_dir, size)) for size in sizes)
            print(f"{name:56}" + "   ".join(results), flush=True)


if __name__ == "__main__":
    typer.run(main)
