"""`sonant transcribe`."""

import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from typer import Argument, Exit, Option

from sonant.errors import SonantError
from sonant_pipelines.commands.options import DeviceOption, PrecisionOption

if TYPE_CHECKING:
    from sonant.decoding.results import Transcript


OutputFormat = Literal["txt", "jsonl", "srt", "vtt"]

MODEL_HELP = "Model directory, export, models:/NAME@ALIAS, or Hugging Face model ID."


class _Input(NamedTuple):
    name: str
    channel: int | None
    suffix: str  # appended to the stem in ids and file names, with `--channel each`


def transcribe(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Audio files, directories, or - for standard input.")
    ],
    model: Annotated[str, Option(help=MODEL_HELP)],
    format: Annotated[OutputFormat, Option(help="jsonl adds word times and confidences.")] = "txt",
    readable: Annotated[
        bool, Option("--readable", help="Add case, punctuation and written numbers.")
    ] = False,
    ids: Annotated[
        bool, Option("--ids", help="Prefix each txt line with the file stem, for `sonant score`.")
    ] = False,
    out: Annotated[
        Path | None, Option(help="Output directory, one file per recording. Never overwrites.")
    ] = None,
    channel: Annotated[
        str | None,
        Option(metavar="N|each", help="A channel, numbered from 0, or each in turn. Default: a downmix."),
    ] = None,
    phrases: Annotated[Path | None, Option(help="Context-biasing phrases, one per line.")] = None,
    method: Annotated[
        Literal["greedy", "beam", "rescore", "attention"] | None,
        Option(help="Decoding method. Default: the model's tuned method."),
    ] = None,
    language: Annotated[
        str | None, Option(help="Whisper's language, or a translation model's target language.")
    ] = None,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
) -> None:
    """Transcribe recordings. Unreadable ones are reported and skipped."""
    from sonant.inference.inputs import list_channels, list_recordings
    from sonant.inference.recognizer import Recognizer
    from sonant.utils.console import create_progress_bar, log_message
    from sonant.utils.text_files import read_stripped_lines

    selector: Any = int(channel) if channel and channel.isdecimal() else channel
    names = [str(name) for name in list_recordings(files)]
    with ExitStack() as stack:
        stdin_path = stack.enter_context(_spool_stdin()) if "-" in names else "-"
        sources = [stdin_path if name == "-" else name for name in names]
        inputs = [
            _Input(name, index, f".ch{index}" if selector == "each" else "")
            for name, source in zip(names, sources, strict=True)
            for index in list_channels(source, selector)
        ]
        # Standard output can hold only one transcript's subtitles.
        to_files = out or (len(inputs) > 1 and format in ("srt", "vtt"))
        paths = _make_output_paths(inputs, out or Path(), format) if to_files else {}
        utterance_ids = _make_utterance_ids(inputs) if ids and format == "txt" else {}
        bias_phrases = [line for _, line in read_stripped_lines(phrases)] if phrases else []
        recognizer = Recognizer.load(
            model, device, precision=precision, phrases=bias_phrases, method=method, language=language
        )
        results = recognizer.transcribe_each(sources, channel=selector, readable=readable)
        bar = stack.enter_context(create_progress_bar()) if paths else None
        tracked_inputs = bar.track(inputs, description="Transcribing") if bar else inputs
        failed = False
        for item, (_, result) in zip(tracked_inputs, results, strict=True):
            if isinstance(result, SonantError):
                result = SonantError(str(result).replace(stdin_path, "-"))
                log_message(f"error: {result}")
                failed = True
            # Surrogates from non-UTF-8 file names become escapes that are valid JSON.
            text = _format_result(item, result, format, utterance_ids.get(item, ""))
            content = text.encode(errors="backslashreplace")
            if not paths:
                sys.stdout.buffer.write(content)
                sys.stdout.buffer.flush()
            elif not isinstance(result, SonantError):
                paths[item].parent.mkdir(parents=True, exist_ok=True)
                with paths[item].open("xb") as file:
                    file.write(content)
                log_message(f"Wrote {paths[item]}")
    raise Exit(int(failed))


@contextmanager
def _spool_stdin() -> Iterator[str]:
    """Copy stdin to a temporary file, since audio decoders seek."""
    with tempfile.NamedTemporaryFile() as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
        file.flush()
        yield file.name


def _format_result(
    item: _Input, result: "Transcript | SonantError", format: OutputFormat, utterance_id: str
) -> str:
    from sonant.decoding.results import Transcript
    from sonant.decoding.subtitles import srt, vtt

    transcript, error = (
        (Transcript.from_words([]), str(result)) if isinstance(result, SonantError) else (result, "")
    )
    if format == "jsonl":
        record = {"audio": item.name} | asdict(transcript) | {"channel": item.channel, "error": error or None}
        present = {key: value for key, value in record.items() if value is not None}
        return json.dumps(present, ensure_ascii=False) + "\n"
    if format == "txt":
        return f"{utterance_id} {transcript.text}".strip() + "\n"
    return "" if error else (srt if format == "srt" else vtt)(transcript.words)


def _make_unique_stems(names: list[str]) -> dict[str, Path]:
    """File stems, with parent directories and suffixes where needed to disambiguate."""
    sources = {name: Path(os.path.abspath("stdin" if name == "-" else name)) for name in names}  # noqa: PTH100
    root = os.path.commonpath([source.parent for source in sources.values()])
    stem_counts = Counter(source.parent / source.stem for source in sources.values())
    unique_stems = {}
    for name, source in sources.items():
        stem = source.stem if stem_counts[source.parent / source.stem] == 1 else source.name
        unique_stems[name] = source.parent.relative_to(root) / stem
    return unique_stems


def _make_utterance_ids(inputs: list[_Input]) -> dict[_Input, str]:
    """The file stem, or the disambiguated path if stems collide."""
    unique_stems = _make_unique_stems([item.name for item in inputs])
    stem_counts = Counter(Path(name).stem for name in unique_stems)
    ids = {}
    for item in inputs:
        stem = Path(item.name).stem
        stem = stem if stem_counts[stem] == 1 else unique_stems[item.name].as_posix()
        ids[item] = "_".join(stem.split()) + item.suffix
    if duplicates := [id for id, count in Counter(map(ids.get, inputs)).items() if count > 1]:
        raise SonantError(f"two of the recordings would both have the id {duplicates[0]}")
    return ids


def _make_output_paths(inputs: list[_Input], out: Path, format: OutputFormat) -> dict[_Input, Path]:
    stems = _make_unique_stems([item.name for item in inputs])
    paths = {item: out / f"{stems[item.name]}{item.suffix}.{format}" for item in inputs}
    if duplicates := [path for path, count in Counter(map(paths.get, inputs)).items() if count > 1]:
        raise SonantError(f"two of the recordings would both be written to {duplicates[0]}")
    if existing := [path for path in paths.values() if os.path.lexists(path)]:
        raise SonantError(f"{existing[0]} exists, and is never overwritten. Move it, or change --out.")
    out.mkdir(parents=True, exist_ok=True)
    return paths
