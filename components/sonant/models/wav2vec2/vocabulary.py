"""Conversion of a Hugging Face `vocab.json` to a `Vocabulary`."""

from typing import NamedTuple

from sonant.errors import SonantError
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.text.languages import get_base_language
from sonant.text.vocabulary import SPECIAL_TOKENS, WORD_START, Vocabulary, VocabularySpec

_MAX_LISTED_LANGUAGES = 10


class HeadVocabulary(NamedTuple):
    tokens: Vocabulary
    """Without BOS and EOS. The blank is first."""
    rows: list[int]
    """Each token's row in the checkpoint's CTC head; -1 for an added <unk>."""
    bos_row: int | None


def select_language(files: CheckpointFiles, requested: str | None) -> str | None:
    """Return the key of `requested` in an MMS `vocab.json`, or None if that file has one flat vocabulary."""
    languages = [name for name, ids in files.read_json("vocab.json").items() if isinstance(ids, dict)]
    if not languages:
        return None
    requested = requested or files.read_json("tokenizer_config.json").get("target_lang")
    if requested in languages:
        return requested
    # Keys are ISO 639-3 codes, some with a suffix as in `srp-script_latin`.
    matches = [
        name
        for name in languages
        if not requested or get_base_language(name.partition("-")[0]) == get_base_language(requested)
    ]
    if len(matches) != 1:
        raise SonantError(
            f"{files.source} has {len(matches) or 'no'} adapters for the language {requested or '(unset)'}. "
            f"Set encoder.language or --language to a key of its vocab.json, such as "
            + ", ".join((matches or languages)[:_MAX_LISTED_LANGUAGES])
        )
    return matches[0]


def read_vocabulary(files: CheckpointFiles, language: str | None = None) -> HeadVocabulary | None:
    ids = files.read_json("vocab.json")
    if key := select_language(files, language):
        ids = ids[key]
    if not ids:
        return None
    if not all(isinstance(index, int) and index >= 0 for index in ids.values()):
        raise SonantError(f"vocab.json of {files.source} must map each token to a non-negative integer")
    tokenizer = files.read_json("tokenizer_config.json")

    def get_special(name: str, default: str) -> str:
        token = tokenizer.get(f"{name}_token") or default
        return token["content"] if isinstance(token, dict) else token

    blank = ids.get(get_special("pad", "<pad>"), files.read_json("config.json").get("pad_token_id") or 0)
    renamed = {
        get_special("unk", "<unk>"): SPECIAL_TOKENS["unknown"],
        get_special("word_delimiter", "|"): WORD_START,
    }
    excluded = {get_special("bos", "<s>"), get_special("eos", "</s>")}
    is_upper_case = "".join(token for token in ids if len(token) == 1).isupper()
    indices = {SPECIAL_TOKENS["blank"]: blank} | {
        renamed.get(token, token.lower() if is_upper_case else token).replace(" ", WORD_START): index
        for token, index in sorted(ids.items(), key=lambda item: item[1])
        if index != blank and token not in excluded
    }
    indices.setdefault(SPECIAL_TOKENS["unknown"], -1)
    is_char = WORD_START in indices or all(
        len(token) == 1 for token in indices.keys() - SPECIAL_TOKENS.values()
    )
    spec = VocabularySpec(kind="char" if is_char else "word", pieces=tuple(indices))
    return HeadVocabulary(Vocabulary(spec), list(indices.values()), ids.get(get_special("bos", "<s>")))
