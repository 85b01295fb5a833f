"""Chooses the pretrained checkpoint and the teachers of a new project, without network access."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sonant.errors import SonantError
from sonant.labeling.settings import FINETUNED_TEACHER
from sonant.text.languages import get_base_language

ENGLISH_START, MULTILINGUAL_START = "nvidia/parakeet-ctc-0.6b", "openai/whisper-small"

MULTILINGUAL_TEACHER, DISTILL_START = "openai/whisper-large-v3-turbo", "openai/whisper-base"

DOWNLOAD_GB = {ENGLISH_START: 2.4, MULTILINGUAL_START: 1.0, MULTILINGUAL_TEACHER: 1.6, DISTILL_START: 0.3}

# Languages in which Whisper's decoder is a better starting point than a new CTC head.
WHISPER_LANGUAGES = {
    *("ar", "bg", "ca", "cs", "da", "de", "el", "en", "es", "fi", "fil", "fr", "gl", "hi", "hr", "hu"),
    *("id", "it", "ja", "ko", "ms", "nb", "nl", "no", "pl", "pt", "ro", "ru", "sk", "sv", "th", "tl"),
    *("tr", "uk", "vi", "zh"),
}


class StartChoice(NamedTuple):
    encoder: dict[str, str]
    """The `encoder` section of `params.yaml`."""
    explanation: str


def select_start(lang: str, requested: str | None = None, is_student: bool = False) -> StartChoice:
    """Use `requested`, or the best checkpoint for `lang`. OpenAI's Whisper may need a new head for `lang`."""
    language = get_base_language(lang)
    default = DISTILL_START if is_student else ENGLISH_START if language == "en" else MULTILINGUAL_START
    encoder = {"start": (start := requested or default)}
    if start.startswith("openai/whisper-") and is_student:
        encoder["head"] = "ctc"
        reason = "its encoder is fast under a new CTC head (encoder.head: ctc)"
    elif start.startswith("openai/whisper-") and language not in WHISPER_LANGUAGES:
        encoder["head"] = "ctc"
        reason = f"Whisper does not write {lang} well, so its encoder gets a new CTC head (encoder.head: ctc)"
    elif requested:
        reason = "requested with --start"
    elif language == "en":
        reason = "it is the most accurate English CTC model that Sonant supports"
    else:
        reason = f"it already writes {lang}, with case and punctuation"
    return StartChoice(encoder, f"Starting from {start}: {reason}.{format_download_note([start])}")


def select_teachers(lang: str, has_transcripts: bool, is_student: bool, start: str | None) -> list[str]:
    """Return the default `pseudo_label.teachers`, in order of preference."""
    language = get_base_language(lang)
    published = ENGLISH_START if language == "en" else MULTILINGUAL_TEACHER
    if not has_transcripts:
        if language not in WHISPER_LANGUAGES:
            raise SonantError(f"no default teacher writes {lang} well. Provide --teacher, or --data.")
        return [published]
    # A start from a directory must not need the hub.
    is_weaker_start = (
        language == "en" and start not in (None, published) and not Path(str(start)).expanduser().is_dir()
    )
    is_candidate = language in WHISPER_LANGUAGES and (is_student or is_weaker_start)
    return [FINETUNED_TEACHER, *[published] * is_candidate]


def format_download_note(names: Sequence[str]) -> str:
    size_gb = sum(DOWNLOAD_GB.get(name, 0) for name in names)
    return f" The first run downloads {size_gb:.1f} GB." if size_gb else ""
