"""`sonant align`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from sonant.errors import SonantError
from sonant_pipelines.commands.options import DeviceOption, PrecisionOption
from sonant_pipelines.commands.transcribe import MODEL_HELP


def align(
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A recording of any length.")],
    transcript: Annotated[
        Path, Argument(metavar="TRANSCRIPT", help="UTF-8 text: a line per utterance, or paragraphs.")
    ],
    model: Annotated[str, Option(help=f"{MODEL_HELP} It must have a CTC head.")],
    format: Annotated[
        Literal["jsonl", "srt", "vtt", "textgrid"], Option(help="Only jsonl lists the unspoken text.")
    ] = "jsonl",
    lang: Annotated[
        str | None, Option(help="Language code or name of the transcript. Default: the model's.")
    ] = None,
    channel: Annotated[
        int | None, Option(min=0, metavar="N", help="A channel, numbered from 0. Default: a downmix.")
    ] = None,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
) -> None:
    """Print sentence and word times for a recording's untimed transcript."""
    from sonant.alignment.aligner import Aligner
    from sonant.alignment.formats import format_alignment
    from sonant.alignment.results import iter_aligned_sentences
    from sonant.alignment.sentences import read_transcript
    from sonant.audio.recording import Recording
    from sonant.features.extraction import iter_feature_blocks
    from sonant.text.languages import parse_language
    from sonant.utils.console import log_message

    # Invalid input is reported before the model is loaded.
    Recording(str(audio)).load_payload()
    if not any(map(str.isalnum, text := read_transcript(transcript))):
        raise SonantError(f"{transcript} has no words")
    aligner = Aligner.load(model, lang and parse_language(lang), device, precision)
    blocks = iter_feature_blocks(audio, aligner.engine.spec, channel=-1 if channel is None else channel)
    alignment, duration_s = aligner.align_recording(blocks, text)
    for part in format_alignment(iter_aligned_sentences(alignment), format, duration_s):
        sys.stdout.buffer.write(part.encode())
    sys.stdout.buffer.flush()
    spoken_count, word_count = alignment.is_spoken.sum(), len(alignment.is_spoken)
    hint = (
        "" if spoken_count else " Check that the transcript, and the model's language, match the recording."
    )
    log_message(f"Found {spoken_count:,} of the transcript's {word_count:,} words in {audio}.{hint}")
