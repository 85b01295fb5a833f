"""The transcription baseline: the transformers pipeline, in default and tuned configurations.

python benchmarks/transformers_pipeline.py MODEL CONFIGURATION DEVICE FILE...
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import soundfile
import torch
import transformers

CONFIGURATIONS = {
    "defaults": {},
    "float32, one utterance per core": {"threaded": True, "dtype": "float32"},
    "torch's int8, one utterance per core": {"threaded": True, "int8": True, "dtype": "float32"},
    "bfloat16, one utterance per core": {"threaded": True, "dtype": "bfloat16"},
    "bfloat16, eager, one utterance per core": {"threaded": True, "dtype": "bfloat16", "attention": "eager"},
    "bfloat16, sorted batches of 2": {"dtype": "bfloat16", "batch_size": 2},
    "bfloat16, sorted batches of 16": {"dtype": "bfloat16", "batch_size": 16},
}


def load_pipeline(
    model: str,
    device: str,
    threaded: bool = False,
    int8: bool = False,
    attention: str | None = None,
    greedy: bool = False,
    **settings: object,
) -> Callable[[list[Path]], list[str]]:
    """Audio is decoded with soundfile, which is faster than the pipeline's ffmpeg subprocess."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    settings["model_kwargs"] = {"attn_implementation": attention}
    pipe = transformers.pipeline("automatic-speech-recognition", model, device=device, **settings)
    is_whisper = pipe.model.config.model_type == "whisper"
    # For Whisper, the pipeline defaults to 5 beams, and `generate` to 1.
    run_pipeline = partial(pipe, generate_kwargs={"num_beams": 1}) if is_whisper and greedy else pipe
    if int8:
        torch.ao.quantization.quantize_dynamic(pipe.model, {torch.nn.Linear}, inplace=True)

    def transcribe(files: list[Path]) -> list[str]:
        waveforms = {file: soundfile.read(file, dtype="float32")[0] for file in files}
        order, thread_count = sorted(files, key=lambda file: -len(waveforms[file])), torch.get_num_threads()
        # Whisper's pipeline rejects audio over 30 s unless it predicts timestamps.
        long_files = [file for file in order if is_whisper and len(waveforms[file]) > 30 * 16_000]
        results = [run_pipeline(waveforms[file], return_timestamps=True) for file in long_files]
        inputs = [waveforms[file] for file in order[len(long_files) :]]
        if threaded:
            with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=[1]) as pool:
                results += pool.map(run_pipeline, inputs)
            torch.set_num_threads(thread_count)
        else:
            results += run_pipeline(inputs)
        texts = dict(zip(order, results, strict=True))
        return [texts[file]["text"] for file in files]

    return transcribe


if __name__ == "__main__":
    model, config, device, *files = sys.argv[1:]
    print(*load_pipeline(model, device, **CONFIGURATIONS[config])(list(map(Path, files))), sep="\n")
