"""`sonant.G2P`: the grapheme-to-phoneme converter, which dispatches to a backend by language."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pydantic import ValidationError

from sonant.errors import SonantError
from sonant.g2p.characters import CharacterG2P
from sonant.g2p.english import EnglishG2P
from sonant.g2p.espeak import EspeakG2P, find_voice
from sonant.g2p.lexicon import Lexicon
from sonant.g2p.settings import G2PSettings
from sonant.g2p.words import Word
from sonant.text.languages import get_base_language
from sonant.text.normalizer import Normalizer
from sonant.text.scanner import Token
from sonant.text.settings import TextSettings

Backend = Callable[[Sequence[str], Sequence[list[Token]]], list[list[Word]]]


def has_g2p(lang: str) -> bool:
    return get_base_language(lang) in ("en", "zh") or find_voice(lang) is not None


class G2P:
    """Converts text to phones: English, Mandarin mixed with English, or a language of espeak-ng.

    `options` are the fields of `G2PSettings`. With `punctuation`, punctuation marks are returned as words.
    `symbols` are non-linguistic symbols to preserve, in addition to bracketed ones such as `[noise]`.
    With `characters`, a language that has no G2P gets its characters as phones, instead of an error.

    >>> G2P().phones("the 21st")
    ['DH', 'AH0', 'T', 'W', 'EH1', 'N', 'T', 'IY0', 'F', 'ER1', 'S', 'T']
    """

    def __init__(
        self,
        lang: str = "en",
        *,
        punctuation: bool = False,
        symbols: Sequence[str] = (),
        characters: bool = False,
        **options: Any,
    ) -> None:
        try:
            settings = G2PSettings(**options)
            self._normalizer = Normalizer(lang, TextSettings(symbols=tuple(symbols)))
        except ValidationError as error:
            first_error = error.errors()[0]
            raise SonantError(f"G2P option {first_error['loc'][0]}: {first_error['msg']}") from error
        self._punctuation = punctuation
        self._lexicon = Lexicon(
            settings.lexicon, self._normalizer.get_lookup_key, get_base_language(lang) == "en"
        )
        self._backend = self._build_backend(lang, settings, characters)

    def __call__(self, text: str) -> list[Word]:
        return self.convert([text])[0]

    def phones(self, text: str) -> list[str]:
        return [phone for word in self(text) for phone in word.phones]

    def convert(self, lines: Iterable[str]) -> list[list[Word]]:
        """Returns the words of each line. Batching is much faster than one call per line."""
        lines = [lines] if isinstance(lines, str) else list(lines)
        for line_number, line in enumerate(lines, 1):
            if not isinstance(line, str):
                raise SonantError(f"G2P expects strings, but line {line_number} is {line!r:.60}")
        words = self._backend(
            lines, [self._lexicon.merge_tokens(line, self._normalizer.tokenize(line)) for line in lines]
        )
        if self._punctuation:
            return words
        return [[word for word in line if word.source != "punctuation"] for line in words]

    def _build_backend(self, lang: str, settings: G2PSettings, characters: bool) -> Backend:
        if get_base_language(lang) == "en":
            return EnglishG2P(self._lexicon, settings)
        if get_base_language(lang) == "zh":
            from sonant.g2p.mandarin import MandarinG2P  # pypinyin is slow to import.

            return MandarinG2P(self._lexicon, settings)
        if voice := find_voice(lang):
            return EspeakG2P(voice, self._lexicon, self._normalizer.lower)
        if characters:
            return CharacterG2P(self._lexicon, self._normalizer.lower)
        raise SonantError(
            f"no G2P for the language {lang!r}. Languages other than en and zh require espeak-ng "
            "and a language code from `espeak-ng --voices` other than ja"
        )
