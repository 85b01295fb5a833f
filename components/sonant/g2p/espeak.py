"""IPA phones for other languages, from the espeak-ng program."""

import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from functools import cache
from textwrap import wrap

from sonant.errors import SonantError
from sonant.g2p.cache import PronunciationCache, WordEntry, make_letter_entry
from sonant.g2p.lexicon import Lexicon
from sonant.g2p.words import Phones, Word
from sonant.text.languages import get_base_language
from sonant.text.scanner import Token

_EXECUTABLE = "espeak-ng"

# espeak-ng crashes on very long words.
_MAX_WORD_LENGTH = 80
_LANGUAGE_SWITCH = re.compile(r"\([a-z-]+\)")
_VOICE_ALIAS = re.compile(r"\(([a-z-]+) \d+\)")


def find_voice(lang: str) -> str | None:
    """Returns None if espeak-ng is not installed or does not support `lang`."""
    names = (lang.lower().replace("_", "-"), get_base_language(lang))
    return next((name for name in names if name in _list_voices()), None)


@cache
def _list_voices() -> frozenset[str]:
    if not shutil.which(_EXECUTABLE):
        return frozenset()
    table = _run_espeak(["--voices"])
    names = {line.split()[1].lower() for line in table.splitlines()[1:]} | set(_VOICE_ALIAS.findall(table))
    # espeak-ng pronounces every Japanese kanji as the English words "Chinese letter".
    return frozenset(names - {"ja"})


def _run_espeak(arguments: list[str], text: str = "") -> str:
    result = subprocess.run([_EXECUTABLE, *arguments], input=text, capture_output=True, encoding="utf-8")
    if result.returncode:
        raise SonantError(f"{_EXECUTABLE} exited with code {result.returncode}: {result.stderr.strip()}")
    return result.stdout


class EspeakG2P:
    def __init__(self, voice: str, lexicon: Lexicon, lower: Callable[[str], str]) -> None:
        self._voice = voice
        self._lexicon = lexicon
        self._lower = lower
        self._cache = PronunciationCache(self._pronounce_isolated, lexicon)

    def __call__(self, lines: Sequence[str], tokens: Sequence[list[Token]]) -> list[list[Word]]:
        return self._cache.convert(tokens)

    def _pronounce_isolated(self, spellings: Sequence[str]) -> list[WordEntry]:
        words = [self._lower(text) for text in spellings]
        entries: dict[str, WordEntry] = {
            word: (word, phones, "lexicon") for word in words if (phones := self._lexicon.get(word))
        }
        parts = {word: wrap(word, _MAX_WORD_LENGTH) for word in words if word not in entries}
        part_phones = iter(self._phonemize([part for word in parts for part in parts[word]]))
        for word in parts:
            phones = tuple(phone for _ in parts[word] for phone in next(part_phones))
            entries[word] = (word, phones, "espeak") if phones else make_letter_entry(word)
        return [entries[word] for word in words]

    def _phonemize(self, words: Sequence[str]) -> list[Phones]:
        """Sends one word per line. Words have no punctuation, so none is parsed as `[[phonemes]]` input."""
        if not words:
            return []
        output = _run_espeak(
            ["-q", "-b", "1", "--ipa", "--sep= ", "-v", self._voice], "\n".join(words) + "\n"
        )
        lines = [output] if len(words) == 1 else output.splitlines()
        if len(lines) != len(words):
            # A long word can span several output lines. Bisection isolates it and keeps the others aligned.
            middle = len(words) // 2
            return self._phonemize(words[:middle]) + self._phonemize(words[middle:])
        return [tuple(_LANGUAGE_SWITCH.sub(" ", line).replace("-", "").split()) for line in lines]
