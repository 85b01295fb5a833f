"""Synthesises the demo corpus. Needs Debian's espeak-ng; users of Sonant never run this.

python scripts/make_demo_corpus.py
"""

import io
import json
import random
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

from sonant.audio.constants import SAMPLE_RATE

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "pipelines/sonant_pipelines/project/demo"
BIT_RATE = 11_000

# espeak-ng voice variants. Subsets share no voice, and dev and test sentences occur in no other subset.
VOICES = {
    "test": "f4 m4 linda paul Denis steph2",
    "dev": "f5 m6 belinda Lee Hugo travis",
    "untranscribed": "adam Annie antonio boris Gene2 iven3 Marco shelby",
    "train": "m1 m2 m3 m5 m7 m8 f1 f2 f3 Alex Alicia Andrea Andy aunty benjamin caleb david Diogo ed edward "
    "Gene gustave Henrique iven john klatt klatt2 klatt3 max Michael michel miguel Mike pedro quincy rob "
    "robert steph zac anika",
}
SENTENCES_PER_VOICE = {"test": 15, "dev": 12, "untranscribed": 24, "train": 18}
TEXT_LINE_COUNT = 3000

GRAMMAR = {
    "sentence": [
        "{They} read the {text} every {day}.",
        "{She} had read the {text} twice.",
        "Please wind the {clock} {when}.",
        "The wind {blew} {when}.",
        "{They} live {near} the {place}.",
        "The live {show} starts at {digit}.",
        "Record the {show} {when}.",
        "{She} broke the record by {number}%.",
        "Close the {door} {when}.",
        "The {place} is close to the {place}.",
        "{She} paid ${number} for the {colour} {clock}.",
        "Send {number} {things} to room {digit}.",
        "Call {digit} {digit} {digit} {digit} {when}.",
        "{She} left the {colour} {things} {near} the {door}.",
    ],
    "They": ["They", "We", "You", "Children"],
    "She": ["She", "He", "My sister", "Your teacher"],
    "text": ["news", "letter", "story", "report"],
    "day": ["morning", "evening", "Monday", "Friday", "week"],
    "when": ["today", "at night", "on Monday", "on Friday", "this morning", "this evening", "again"],
    "clock": ["clock", "watch", "rope", "toy"],
    "blew": ["dropped", "changed", "returned"],
    "near": ["near", "behind", "opposite"],
    "place": ["station", "river", "market", "garden", "library"],
    "show": ["show", "music", "concert", "meeting"],
    "door": ["door", "window", "gate", "kitchen"],
    "colour": ["green", "yellow", "black", "small", "heavy"],
    "things": ["tickets", "apples", "boxes", "chairs"],
    "digit": [str(n) for n in range(1, 10)],
    "number": [str(n) for n in [*range(10, 13), *range(20, 100)]],
}
# Corrections for espeak-ng's mispronunciations. Double brackets enclose its phoneme symbols.
RESPELLINGS = {
    r"\$(\d+)": r"\1 dollars",
    r"Please wind": "Please [[w'aInd]]",
    r"(?<!The) live": " [[l'Iv]]",
    r"^Record": "[[rI#k'o@d]]",
    r"^Close": "[[kl'oUz]]",
}


def expand_symbol(symbol: str, rng: random.Random) -> str:
    return re.sub(r"\{(\w+)\}", lambda match: expand_symbol(match[1], rng), rng.choice(GRAMMAR[symbol]))


def generate_sentences(rng: random.Random, held_out: set[str]) -> Iterator[str]:
    while True:
        if (sentence := expand_symbol("sentence", rng)) not in held_out:
            yield sentence


def synthesize_speech(sentence: str, voice: str, rng: random.Random) -> np.ndarray:
    for pattern, replacement in RESPELLINGS.items():
        sentence = re.sub(pattern, replacement, sentence)
    accent = rng.choice(["en-us", "en-gb"])
    words_per_minute, pitch = rng.randint(165, 205), rng.randint(30, 70)
    command = f"espeak-ng -v {accent}+{voice} -s {words_per_minute} -p {pitch} --stdout".split()
    wav = subprocess.run(command, input=sentence.encode(), capture_output=True, check=True).stdout
    samples, sample_rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    samples = np.pad(np.trim_zeros(samples), sample_rate // 12)
    return soxr.resample(samples, sample_rate, SAMPLE_RATE) * rng.uniform(0.3, 0.8) / np.abs(samples).max()


def write_opus(path: Path, samples: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", "ogg", options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream("libopus", SAMPLE_RATE, layout="mono", bit_rate=BIT_RATE)
        frame = av.AudioFrame.from_ndarray(samples[None].astype("float32"), "flt", "mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode()])


def write_subset(subset: str, source: Iterator[str], rng: random.Random) -> set[str]:
    """Synthesise one subset of the corpus, and return its sentences."""
    entries = []
    for voice in VOICES[subset].split():
        for index in range(SENTENCES_PER_VOICE[subset]):
            sentence, path = next(source), f"{subset}/{voice.lower()}-{index:02}.opus"
            samples = synthesize_speech(sentence, voice, rng)
            write_opus(OUTPUT_DIRECTORY / path, samples)
            duration_s = round(len(samples) / SAMPLE_RATE, 3)
            entries.append(
                {"audio_filepath": path, "duration": duration_s, "text": sentence, "speaker": voice}
            )
    if subset != "untranscribed":
        (OUTPUT_DIRECTORY / f"{subset}.jsonl").write_text(
            "".join(json.dumps(entry) + "\n" for entry in entries)
        )
    return {str(entry["text"]) for entry in entries}


def main() -> None:
    rng, held_out = random.Random(0), set()
    for subset in VOICES:
        shutil.rmtree(OUTPUT_DIRECTORY / subset, ignore_errors=True)
        sentences = write_subset(subset, generate_sentences(rng, held_out), rng)
        if subset in ("test", "dev"):
            held_out |= sentences
    source = generate_sentences(rng, held_out)
    lines = sorted({next(source) for _ in range(TEXT_LINE_COUNT)})
    (OUTPUT_DIRECTORY / "text.txt").write_text("".join(line + "\n" for line in lines))


if __name__ == "__main__":
    main()
