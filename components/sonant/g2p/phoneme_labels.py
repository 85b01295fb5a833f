"""Formats phoneme labels and builds the phoneme vocabulary."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_lowercase

from sonant.errors import SonantError
from sonant.g2p.words import ARPABET, CONSONANTS, STRESSED_VOWELS, VOWELS, Word
from sonant.text.settings import PhoneSettings
from sonant.text.tokenizers import read_token_list
from sonant.text.vocabulary import SPECIAL_TOKENS, Vocabulary, VocabularySpec, add_special_tokens

BOUNDARY = "|"
SILENCE = "<sil>"
PUNCTUATION = tuple(',.!?-:;/"()[]{}')

_UNSTRESSED = {vowel: vowel[:-1] for vowel in STRESSED_VOWELS}
_MAX_OOV_FRACTION = 0.2
_IPA_STRESS = "ˈˌ"
_ASCII_PUNCTUATION = {"。": ".", "、": ",", "—": "-"}


def format_phone_label(words: Sequence[Word], settings: PhoneSettings) -> str:
    """Returns a line's space-separated phones, the input format of the phoneme vocabulary."""
    groups = [" ".join(phones) for word in words if (phones := _get_label_phones(word, settings))]
    if not groups:
        return ""
    label = (f" {BOUNDARY} " if settings.word_boundaries else " ").join(groups)
    if settings.pad_with_spaces:
        label = f"{BOUNDARY} {label} {BOUNDARY}"
    return f"{SILENCE} {label} {SILENCE}" if settings.silence else label


def _get_label_phones(word: Word, settings: PhoneSettings) -> Sequence[str]:
    if word.source == "punctuation":
        mark = _ASCII_PUNCTUATION.get(word.text) or unicodedata.normalize("NFKC", word.text)
        return [mark] if settings.punctuation and mark in PUNCTUATION else []
    if word.source == "letters" and not settings.letters:
        return [SPECIAL_TOKENS["unknown"]]
    if settings.stress:
        return word.phones
    return [_UNSTRESSED.get(phone) or phone.lstrip(_IPA_STRESS) for phone in word.phones]


def build_phone_vocabulary(labels: Iterable[str], settings: PhoneSettings) -> Vocabulary:
    """Uses `settings.file` if set; otherwise the phones in `labels`, plus all of ARPAbet if any occurs."""
    separators = [
        *([BOUNDARY] if settings.word_boundaries or settings.pad_with_spaces else []),
        *([SILENCE] if settings.silence else []),
    ]
    extras = [
        *(f"{ascii_lowercase}'" if settings.letters else ""),
        *(PUNCTUATION if settings.punctuation else ()),
    ]
    phone_counts = Counter(phone for label in labels for phone in label.split())
    if settings.file:
        phones = [*read_token_list(settings.file), *separators, *extras]
        _check_coverage(phone_counts, {*phones, SPECIAL_TOKENS["unknown"]}, settings)
    else:
        has_english = not ARPABET.isdisjoint(phone_counts)
        arpabet = [*CONSONANTS, *(STRESSED_VOWELS if settings.stress else VOWELS)] if has_english else []
        phones = [*separators, *arpabet, *extras, *sorted(phone_counts)]
    stored_settings = settings.model_copy(update={"file": None})
    return Vocabulary(
        VocabularySpec(kind="phone", pieces=add_special_tokens(phones, settings), phones=stored_settings)
    )


def _check_coverage(phone_counts: Counter[str], inventory: set[str], settings: PhoneSettings) -> None:
    """Rejects a list for another phone set, which would silently map the labels to the unknown token."""
    missing = [phone for phone, _ in phone_counts.most_common() if phone not in inventory]
    if sum(phone_counts[phone] for phone in missing) > _MAX_OOV_FRACTION * phone_counts.total():
        raise SonantError(
            f"{settings.file} lacks common phones, such as {' '.join(missing[:5])}. "
            "If it differs only in stress marks, change label.phones.stress"
        )
