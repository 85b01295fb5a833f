"""The WER impact of int8 quantization and long-form chunking, and the WER of transformers' greedy decoding.

    python benchmarks/transcribe_accuracy.py LIBRISPEECH [--keep DIRECTORY] [--only NAME...] [--every 1]

Per hour of speech, float32 takes about 12 CPU minutes and each other variant 2 to 5.
--keep caches each variant's hypotheses.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from librispeech import MODEL, compute_wer, read_transcripts
from transformers_pipeline import load_pipeline

from sonant import Recognizer
from sonant.export.exporter import export_model

VARIANTS = ("default", "joined", "int8", "onnx-int8", "float32", "transformers")
JOINED_DURATION_S = 1800


def select_first_half_hour(files: list[Path]) -> list[Path]:
    ends_s = np.cumsum([soundfile.info(file).duration for file in files])
    return files[: np.searchsorted(ends_s, JOINED_DURATION_S) + 1]


def transcribe_variant(name: str, model: str, files: list[Path], work_directory: Path) -> list[str]:
    if name == "transformers":
        return load_pipeline(model, "cpu", greedy=True, dtype="float32")(files)
    if name == "joined":
        with soundfile.SoundFile(work_directory / "joined.wav", "w", 16_000, 1) as joined:
            for file in select_first_half_hour(files):
                joined.write(soundfile.read(file)[0].clip(-1, 1))
        files = [work_directory / "joined.wav"]
    if name == "onnx-int8":
        if not (work_directory / "export").exists():
            export_model(model, work_directory / "export")
        model = str(work_directory / "export" / "model.int8.onnx")
    recognizer = Recognizer.load(model, "cpu", precision=name if name in ("int8", "float32") else "auto")
    return [transcript.text for transcript in recognizer.transcribe(files)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--every", type=int, default=1, help="take every nth utterance")
    arguments = parser.parse_args()
    texts = read_transcripts(arguments.directory)
    files = list(texts)[:: arguments.every]
    references, count = [texts[file] for file in files], len(select_first_half_hour(files))

    with tempfile.TemporaryDirectory() as scratch:
        work_directory = arguments.keep or Path(scratch)
        work_directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.only:
            if not (cache_file := work_directory / f"{name}-{arguments.every}.json").exists():
                cache_file.write_text(
                    json.dumps(transcribe_variant(name, arguments.model, files, work_directory))
                )
            hypotheses = json.loads(cache_file.read_text())
            if name == "joined":
                subset_wer = compute_wer([" ".join(references[:count])], hypotheses)
                print(f"joined       {subset_wer:.2f}% on the first {count}")
            else:
                subset_wer, total_wer = (
                    compute_wer(references[:count], hypotheses[:count]),
                    compute_wer(references, hypotheses),
                )
                print(
                    f"{name:<12} {subset_wer:.2f}% on the first {count}, {total_wer:.2f}% on all {len(files)}"
                )


if __name__ == "__main__":
    main()
