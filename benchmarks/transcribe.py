"""Transcription speed of Sonant and the transformers pipeline, on the same weights, files and hardware.

    python benchmarks/transcribe.py LIBRISPEECH_DIRECTORY [--model NAME] [--minutes 10] [--defaults-only]

First measures steady-state throughput in process, with the models loaded. Then times new processes end to
end, with the pipeline in its default and its fastest configuration. --defaults-only skips the
tuned configurations. Also prints each side's WER, and the words that Sonant writes for pink noise.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers_pipeline
import typer
from librispeech import MODEL, compute_wer, read_transcripts
from timing import SONANT, Timer, compare_timings, make_call_timer, make_process_timer

from sonant import Recognizer
from sonant.audio.constants import SAMPLE_RATE
from sonant.utils.device import has_fast_bfloat16, has_fast_int8, select_device


def select_configurations(device: torch.device) -> list[str]:
    """Return the pipeline configurations that could be the fastest on `device`."""
    excluded = ["float32"] if has_fast_bfloat16(device) else ["bfloat16"]
    excluded.append("per core" if device.type == "cuda" else "of 16")
    return [
        config
        for config in transformers_pipeline.CONFIGURATIONS
        if not any(word in config for word in excluded)
    ]


def make_pink_noise(duration_s: int) -> np.ndarray:
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=duration_s * SAMPLE_RATE))
    noise = np.fft.irfft(spectrum / np.sqrt(1 + np.arange(len(spectrum))))
    return (0.1 * noise / noise.std()).astype(np.float32)


def load_sonant(model: str, device: str, precision: str) -> Callable[[list[Path]], list[str]]:
    recognizer = Recognizer.load(model, device, precision=precision)
    print(f"40 s of pink noise ({precision}): {recognizer.transcribe(make_pink_noise(40)).text!r}")
    return lambda files: [transcript.text for transcript in recognizer.transcribe(files)]


def benchmark_in_process(
    model: str, device: str, configurations: list[str], texts: dict[Path, str], audio_s: float, rounds: int
) -> str:
    """Return the name of the pipeline's fastest configuration."""
    hardware, hypotheses = select_device(device), {}

    def make_timer(name: str, transcribe: Callable[[list[Path]], list[str]]) -> Timer:
        transcribe(list(texts)[:1])
        return make_call_timer(
            lambda: hypotheses.update({name: transcribe(list(texts))})
        )  # text output implies a GPU sync

    sonant_runs = {"Sonant": load_sonant(model, device, "auto")}
    if has_fast_bfloat16(hardware) and has_fast_int8(hardware):
        sonant_runs["Sonant, int8"] = load_sonant(model, device, "int8")
    load = partial(transformers_pipeline.load_pipeline, model, device)
    baseline_runs = {
        config: load(**transformers_pipeline.CONFIGURATIONS[config]) for config in configurations
    }
    groups = (
        {name: make_timer(name, run) for name, run in group.items()} for group in (sonant_runs, baseline_runs)
    )
    fastest = compare_timings("In Python, loaded", *groups, rounds, (audio_s, "RTFx"), warm_up=False)
    print(
        "  WER:",
        "; ".join(f"{name} {compute_wer(texts.values(), output):.2f}" for name, output in hypotheses.items()),
    )
    return fastest


def benchmark_commands(model: str, device: str, files: list[Path], fastest: str, rounds: int) -> None:
    baseline_runs = {
        config: make_process_timer(
            sys.executable, transformers_pipeline.__file__, model, config, device, *files
        )
        for config in ("defaults", fastest)
    }
    sonant_runs = {
        "sonant transcribe": make_process_timer(
            SONANT, "transcribe", "--model", model, "--device", device, *files
        )
    }
    compare_timings(
        f"As commands, on {len(files)} file(s)", sonant_runs, baseline_runs, rounds, warm_up=False
    )


def main(
    librispeech: Path,
    device: str = "cpu",
    model: str = MODEL,
    minutes: float = 4,
    rounds: int = 3,
    commands: bool = True,
    defaults_only: bool = False,
) -> None:
    texts = read_transcripts(librispeech)
    durations_s = {file: soundfile.info(file).duration for file in texts}
    files = list(texts)[:: max(1, round(sum(durations_s.values()) / 60 / minutes))]
    audio_s = sum(map(durations_s.get, files))
    print(f"{len(files)} files, {audio_s:.0f} s, on {device} with {torch.get_num_threads()} thread(s)")
    configurations = ["defaults"] if defaults_only else select_configurations(select_device(device))
    fastest = benchmark_in_process(
        model, device, configurations, {file: texts[file] for file in files}, audio_s, rounds
    )
    for subset in (files, [min(files, key=durations_s.get)]) if commands else ():
        benchmark_commands(model, device, subset, fastest, rounds)


if __name__ == "__main__":
    typer.run(main)
