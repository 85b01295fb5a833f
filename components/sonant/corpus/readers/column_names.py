"""Maps the column names of CSV, spreadsheet, JSON and Parquet manifests to manifest fields."""

import re
from collections.abc import Iterable, Mapping

from sonant.corpus.settings import Column

TIME_FIELDS: tuple[Column, ...] = ("start", "end", "duration")

_TEXT_PATH_NAMES = " ".join(
    f"{text}_{path}"
    for text in ("text", "txt", "transcript", "transcription", "lab")
    for path in ("path", "file", "filepath", "filename")
)

# The accepted names of each field, in order of precedence.
_ALIASES: dict[Column, str] = {
    "audio": "audio_filepath audio audio_path audio_file audio_filename path wav wav_path "
    "wav_filename wav_file file_name filename file_path filepath file",
    "text": "tgt_text text sentence transcript transcription txt wrd words normalized_text raw_text "
    + _TEXT_PATH_NAMES,
    "id": "id utt_id utterance_id uttid utt key",
    "speaker": "speaker speaker_id client_id spk spk_id speaker_name spkr spkr_id talker talker_id",
    "channel": "channel_selector channel channel_id channel_index channel_idx channel_number channel_no "
    "channel_name channel_label channel_tag audio_channel chan ch side",
    "split": "split subset set partition data_split dataset_split split_name",
    "lang": "tgt_lang target_lang lang language locale tgt_language target_language lang_code language_code "
    "lang_name language_name lang_tag language_tag lng iso_639_3 iso_639_1 lang_id language_id",
    "source_text": "src_text source_text",
    "source_lang": "src_lang source_lang src_language source_language",
}

_UNITS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "us|usecs?|micros|microseconds?",
    "min": "mins?|minutes?",
    "samples": "samples?",
    "frames": "frames?",
}
_UNIT = f"(?:{'|'.join(_UNITS.values())})"
_TIME_ROLES: dict[Column, str] = {
    "start": "start|begin|beg|onset|offset|from|t0|[tx]min",
    "end": "end|stop|finish|until|to|t1|[tx]max",
    "duration": "duration|dur|length|len|(?:num|n)(?=samples|frames)",
}
_TIME_NAMES = {
    field: re.compile(
        rf"(?:seg|segment|utt|utterance|audio|wav|clip|cue|turn)?(?:time|timestamp|ts?|(?P<prefix>{_UNIT}))?"
        rf"(?P<role>{role})(?:time|timestamp|ts|offset|pos)?(?:(?:in)?(?P<suffix>{_UNIT})(?:index|idx)?)?"
    )
    for field, role in _TIME_ROLES.items()
}

_TIME_RANGE_NAME = re.compile(
    r"(?=.)(?:audio|clip|seg|segment|speech|utt|utterance)?(?:time(?:stamp|code)?)?"
    rf"(?:span|range|interval|segment)?s?{_UNIT}?(?<!^audio)"
)


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def find_columns(names: Iterable[str], overrides: Mapping[Column, str]) -> dict[Column, list[str]]:
    """Maps each field to its matching `names`, best first, ignoring case, spaces and punctuation."""
    present = {normalize_name(name): name for name in reversed(list(names))}
    reserved = set(map(normalize_name, overrides.values()))
    candidates = {field: aliases.replace("_", "").split() for field, aliases in _ALIASES.items()}
    for field, pattern in _TIME_NAMES.items():
        # A count of samples or frames is the last resort, and `from` and `to` are the least specific.
        matches = [match for name in reversed(present) if (match := pattern.fullmatch(name))]
        matches.sort(key=lambda match: match["role"] in ("num", "n", "length", "len", "from", "to"))
        candidates[field] = [match[0] for match in matches]
    if any("onset" in name for name in candidates["start"]):  # `offset` then means the end
        candidates["end"] += [name for name in candidates["start"] if "offset" in name]
        candidates["start"] = [name for name in candidates["start"] if "offset" not in name]
    found = {
        field: [present[name] for name in aliases if name in present and name not in reserved]
        for field, aliases in candidates.items()
    }
    for field, name in overrides.items():
        found[field] = [present[key]] if (key := normalize_name(name)) in present else []
    return {field: matches for field, matches in found.items() if matches}


def get_time_unit(name: str) -> str | None:
    """The unit in the name of a time column: a key of `_UNITS`."""
    key = normalize_name(name)
    if key == "frameoffset":  # torchaudio's frames are samples
        return "samples"
    match = next(filter(None, (pattern.fullmatch(key) for pattern in _TIME_NAMES.values())), None)
    words = [match["suffix"] or match["prefix"] or ""] if match else split_name(name)
    return next((unit for word in words for unit in _UNITS if re.fullmatch(_UNITS[unit], word)), None)


def is_text_path_name(name: str) -> bool:
    return normalize_name(name) in _TEXT_PATH_NAMES.replace("_", "").split()


def is_time_range_name(name: str) -> bool:
    """Whether the column may hold a start and an end together, or a list of segments."""
    return bool(_TIME_RANGE_NAME.fullmatch(normalize_name(name)))


def split_name(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
