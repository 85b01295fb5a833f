"""Accuracy, kept audio, memory and search speed of forced alignment, on joined LibriSpeech utterances.

python benchmarks/alignment.py accuracy DEV TEXT   # 5% of the sentences dropped, 5% from TEXT added
python benchmarks/alignment.py kept TRAIN          # the align and ingest stages on one file per chapter
python benchmarks/alignment.py memory DEV          # `sonant align` at one and ten times the length
python benchmarks/alignment.py speed DEV           # the search, against torchaudio's forced_align
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import chdir
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import soundfile
from librispeech import MODEL, read_transcripts
from timing import SONANT, Timer, compare_timings

from sonant.alignment.aligner import Aligner, align_emissions
from sonant.alignment.emissions import compress_emissions
from sonant.alignment.results import iter_aligned_sentences
from sonant.alignment.targets import TargetEncoder
from sonant.alignment.viterbi import find_best_path
from sonant.audio.constants import FRAMES_PER_S, SAMPLE_RATE
from sonant.audio.decoding import iter_waveform_blocks
from sonant.features.extraction import iter_feature_blocks
from sonant.text.normalizer import normalize
from sonant.text.vocabulary import Vocabulary
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages import align, ingest

EDIT_FRACTION, TOLERANCE_S = 0.05, 0.3

Span = tuple[str, float, float]
"""A transcript, and the start and end of its audio in the joined recording."""

Chunks = list[tuple[int, np.ndarray]]


def join_utterances(utterances: Iterable[tuple[Path, str]], path: Path) -> list[Span]:
    """Write the audio to `path`, and one transcript per line beside it."""
    spans = []
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1) as file:
        for audio, text in utterances:
            start_s = file.frames / SAMPLE_RATE
            file.write(np.concatenate(list(iter_waveform_blocks(audio))))
            spans.append((text, start_s, file.frames / SAMPLE_RATE))
    path.with_suffix(".txt").write_text("".join(f"{text}\n" for text, _, _ in spans))
    return spans


def measure_accuracy(
    chunks: Chunks, tokens: Vocabulary, shift_s: float, spans: list[Span], foreign: list[str], seeds: range
) -> None:
    encoder, edit_count = TargetEncoder(tokens, "en"), round(EDIT_FRACTION * len(spans))
    emissions = compress_emissions(chunks, encoder.token_labels, shift_s)
    correct_count = accepted_count = 0
    for seed in seeds:
        generator = random.Random(seed)
        dropped = generator.sample(range(len(spans)), edit_count)
        lines = [span for index, span in enumerate(spans) if index not in dropped]
        for text in generator.sample(foreign, edit_count):
            lines.insert(generator.randrange(len(lines) + 1), (text, np.nan, np.nan))
        alignment = align_emissions(emissions, encoder.encode([text for text, _, _ in lines]))
        for (_, start_s, end_s), found in zip(lines, iter_aligned_sentences(alignment), strict=True):
            if found.start_s is not None:
                accepted_count += bool(np.isnan(start_s))
                correct_count += start_s - TOLERANCE_S <= found.start_s and found.end_s <= end_s + TOLERANCE_S
    spoken_count = (len(spans) - edit_count) * len(seeds)
    print(f"{len(spans)} sentences, {spans[-1][2] / 60:.1f} min, {len(seeds)} seeds")
    print(f"Within {TOLERANCE_S} s: {correct_count} of {spoken_count} ({correct_count / spoken_count:.1%})")
    print(f"Foreign, accepted: {accepted_count} of {edit_count * len(seeds)}")


def measure_speed(chunks: Chunks, tokens: Vocabulary, shift_s: float, spans: list[Span], rounds: int) -> None:
    """Both sides get dense emissions and encoded text. torchaudio's memory is quadratic in the duration."""
    import torch
    from torchaudio.functional import forced_align

    def make_cpu_timer(function: Callable[[], object]) -> Timer:
        def time_call() -> float:
            start = time.process_time()
            function()
            return time.process_time() - start

        return time_call

    def compare_prefix(prefix: list[Span]) -> None:
        texts, end_s = [text for text, _, _ in prefix], prefix[-1][2]
        dense = np.concatenate([chunk[: max(round(end_s / shift_s) - start, 0)] for start, chunk in chunks])
        targets, ids = encoder.encode(texts), torch.tensor([tokens.encode(normalize(" ".join(texts)))])
        sonant = make_cpu_timer(
            lambda: find_best_path(compress_emissions([(0, dense)], encoder.token_labels, shift_s), targets)
        )
        baseline = make_cpu_timer(
            lambda: forced_align(torch.from_numpy(dense)[None], ids, blank=tokens.blank_id)
        )
        compare_timings(
            f"{end_s:.0f} s of audio, CPU time", {"Sonant": sonant}, {"torchaudio": baseline}, rounds
        )

    encoder = TargetEncoder(tokens, "en")
    for max_duration_s in 15, 60, 300:
        compare_prefix([span for span in spans if span[2] <= max_duration_s] or spans[:1])


def measure_kept_audio(transcripts: dict[Path, str], model: str, chapter_count: int | None) -> None:
    """Ingest prints the fraction. Chapters under 60 s need no alignment, and are not counted in it."""
    (directory := Path("chapters")).mkdir()
    chapters = groupby(transcripts.items(), lambda item: item[0].stem.rpartition("-")[0])
    for name, utterances in islice(chapters, chapter_count):
        join_utterances(utterances, directory / f"{name}.flac")
    params = Params(ingest={"sources": [{"path": directory}], "align_model": model})
    align.run(params)
    ingest.run(params)


def measure_memory(utterances: list[tuple[Path, str]], model: str) -> None:
    for repeat_count in 1, 10:
        duration_s = join_utterances(utterances * repeat_count, Path("joined.flac"))[-1][2]
        command = [SONANT, "align", "joined.flac", "joined.txt", "--model", model]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("sonant align failed")
        peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        print(f"{duration_s / 60:.1f} min: peak RSS {peak_mb:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["accuracy", "kept", "memory", "speed"])
    parser.add_argument("librispeech", type=lambda name: Path(name).absolute())
    parser.add_argument("text", type=Path, nargs="?", help="foreign sentences, one per line")
    parser.add_argument("--model", default=MODEL, help="a hub name or an absolute path")
    parser.add_argument("--limit", type=int, help="the number of utterances, or of chapters for `kept`")
    parser.add_argument("--rounds", type=int, default=5, help="timing rounds, or seeds from 100")
    arguments = parser.parse_args()
    if arguments.mode == "accuracy" and not arguments.text:
        parser.error("accuracy requires TEXT")
    foreign = list(filter(None, arguments.text.read_text().splitlines())) if arguments.text else []
    transcripts = read_transcripts(arguments.librispeech)
    utterances = list(transcripts.items())[: arguments.limit]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if arguments.mode == "kept":
            return measure_kept_audio(transcripts, arguments.model, arguments.limit)
        if arguments.mode == "memory":
            return measure_memory(utterances, arguments.model)
        spans, aligner = join_utterances(utterances, Path("joined.flac")), Aligner.load(arguments.model)
        chunks = list(aligner.iter_emissions(iter_feature_blocks("joined.flac", aligner.engine.spec)))
    inputs = chunks, aligner.engine.strategy.tokens, aligner.engine.backend.stride / FRAMES_PER_S, spans
    if arguments.mode == "accuracy":
        return measure_accuracy(*inputs, foreign, range(100, 100 + arguments.rounds))
    return measure_speed(*inputs, arguments.rounds)


if __name__ == "__main__":
    main()
