"""Verbalisation rules for English abbreviations.

A spoken-form transcript has no case or full stops, and "ST" or "NO" in one is verbatim. A rule therefore
requires a full stop, a digit or mixed case, unless the abbreviation is never spoken as written.
"""

import re
from re import Match
from string import ascii_lowercase

from sonant.text.english_words import MONTH_ABBREVIATIONS, spell_cardinal, to_ordinal
from sonant.text.scanner import Rules, get_left_context, get_next_word, get_previous_word

RULES = Rules()

# A full stop at the end of the line also ends the sentence, so it stays as punctuation.
_WORD = r"(?P<word>[A-Za-z]+)(?:(?=(?P<stop>\.))(?:\.(?=.))?)?"
_UNAMBIGUOUS = {
    "mr": "mister",
    "mrs": "missus",
    "vs": "versus",
    "jr": "junior",
    "etc": "et cetera",
    "blvd": "boulevard",
    "hwy": "highway",
    "ltd": "limited",
    "govt": "government",
    "sgt": "sergeant",
}
_AMBIGUOUS = {
    "sr": "senior",
    "esq": "esquire",
    "messrs": "messieurs",
    "drs": "doctors",
    "mme": "madame",
    "ave": "avenue",
    "rd": "road",
    "ln": "lane",
    "inc": "incorporated",
    "corp": "corporation",
    "bros": "brothers",
    "dept": "department",
    "univ": "university",
    "approx": "approximately",
    "misc": "miscellaneous",
    "prof": "professor",
    "capt": "captain",
    "lt": "lieutenant",
    "lieut": "lieutenant",
    "cpl": "corporal",
    "mt": "mount",
}
# These are also words or names, so they are expanded only before a name.
_TITLES = {
    "gen": "general",
    "col": "colonel",
    "maj": "major",
    "adm": "admiral",
    "gov": "governor",
    "sen": "senator",
    "rep": "representative",
    "pres": "president",
    "rev": "reverend",
    "hon": "honorable",
    "fr": "father",
    "ft": "fort",
}
_TITLE_OR_STREET = {"dr": ("doctor", "drive"), "st": ("saint", "street")}
_BEFORE_NUMBER = {
    "no": "number",
    "nos": "numbers",
    "vol": "volume",
    "fig": "figure",
    "ch": "chapter",
    "p": "page",
    "pp": "pages",
    "apt": "apartment",
    "ca": "circa",
}
_LATIN = {"eg": "for example", "ie": "that is", "ok": "okay"}
_NOT_A_NAME = re.compile(
    "(?i)|a|an|the|i|you|he|she|it|we|they|this|that|there|then|his|her|my|our|your|their|and|but|or|so|if"
    "|in|on|at|to|of|by|for|from|with|near|is|was|are|were|has|had|will|when|what|where|who|how|why"
)
_NAME_PARTICLES = frozenset({"de", "del", "di", "da", "du", "la", "le", "van", "von", "al", "el"})
_ADDRESS = re.compile(r"(?:\d(?:st|nd|rd|th)|(?:\d|\bon|onto|along|down) [A-Z][a-z]+(?<!day)) $")
_NUMBERED_NOUNS = re.compile(
    "(?i)chapter|book|part|volume|vol|act|scene|section|article|war|phase|type|class|bowl"
)
_REGNAL_NAMES = re.compile(
    "Henry|Edward|George|William|Richard|Charles|James|Elizabeth|Mary|Louis|Philip|Frederick|Napoleon|Peter"
    "|Alexander|Nicholas|Catherine|Ferdinand|Francis|John|Paul|Pius|Leo|Gregory|Benedict|Clement|Innocent"
)
_REGNAL_TITLE = re.compile(r"\b(?:King|Queen|Pope|Emperor|Empress|Sultan|Tsar|Prince)(?: [A-Z][a-z]+){1,2} $")
_ROMAN_ONES = ("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")
_ROMAN_TENS = ("", "X", "XX", "XXX", "XL", "L", "LX", "LXX", "LXXX", "XC")
_ROMAN = {_ROMAN_TENS[value // 10] + _ROMAN_ONES[value % 10]: value for value in range(1, 100)}


def _is_abbreviated(match: Match[str]) -> bool:
    return bool(match["stop"]) or match["word"].istitle()


def _is_name(neighbour: str, match: Match[str]) -> bool:
    has_name_case = not neighbour.islower() or match["word"].islower() or neighbour in _NAME_PARTICLES
    return has_name_case and not _NOT_A_NAME.fullmatch(neighbour)


@RULES.add(r"(?i)(?:[a-z]|ph)(?:\.[a-z](?![^\W\d_]))+(?:\.(?=.))?", [*ascii_lowercase, "ph"])
def _expand_dotted_letters(match: Match[str]) -> str:
    letters = match[0].replace(".", "")
    return _LATIN.get(letters.lower()) or " ".join(letters.upper())


@RULES.add(r"(?<!\S)w/(o\b|(?= ))", ["w"])
def _expand_with(match: Match[str]) -> str:
    return "without" if match[1] else "with"


@RULES.add(r"(?i)ok", ["ok"])
def _expand_okay(match: Match[str]) -> str:
    return "okay"


@RULES.add(_WORD, _UNAMBIGUOUS)
def _expand_unambiguous(match: Match[str]) -> str:
    return _UNAMBIGUOUS[match["word"].lower()]


@RULES.add(_WORD, _AMBIGUOUS)
def _expand_ambiguous(match: Match[str]) -> str | None:
    is_prayer = match["word"] == "Ave" and get_next_word(match) == "Maria"
    return _AMBIGUOUS[match["word"].lower()] if _is_abbreviated(match) and not is_prayer else None


@RULES.add(r"C[Oo]\.(?!\w)", ["co"])
def _expand_company(match: Match[str]) -> str:
    return "company"


@RULES.add(_WORD, _TITLES)
def _expand_title(match: Match[str]) -> str | None:
    is_title = match["stop"] and match["word"][0].isupper() and _is_name(get_next_word(match), match)
    return _TITLES[match["word"].lower()] if is_title else None


@RULES.add(_WORD, _TITLE_OR_STREET)
def _expand_title_or_street(match: Match[str]) -> str | None:
    title, street = _TITLE_OR_STREET[match["word"].lower()]
    if street == "street" and not _is_abbreviated(match):
        return None
    ends_name = _is_name(get_previous_word(match), match) and not _is_name(get_next_word(match), match)
    return street if ends_name or _ADDRESS.search(get_left_context(match)) else title


@RULES.add(r"([A-Za-z]+)\.(?=\s?\d)", _BEFORE_NUMBER)
def _expand_before_number(match: Match[str]) -> str | None:
    is_answer = match[1] == "no" and get_previous_word(match) in ("said", "says", "say", "or")
    return None if is_answer else _BEFORE_NUMBER[match[1].lower()]


@RULES.add(r"([A-Z][A-Za-z]+)\.?(?= \d)|(?<=\d )([A-Z][A-Za-z]+)", MONTH_ABBREVIATIONS)
def _expand_month(match: Match[str]) -> str:
    return MONTH_ABBREVIATIONS[(match[1] or match[2]).lower()]


@RULES.add(r"[IVXLC]+(?![-\w]|'[^s])", [*_ROMAN, *(f"{numeral}'s" for numeral in _ROMAN)])
def _expand_roman_numeral(match: Match[str]) -> str | None:
    value, before = _ROMAN.get(match[0]), get_previous_word(match)
    if not value or match[0] in ("L", "XL"):
        return None
    # A single I is usually the pronoun, and a single letter in upper-case text is being spelled out.
    if len(match[0]) == 1 and (
        not before.istitle() or (value == 1 and get_next_word(match) and before != "War")
    ):
        return None
    if _REGNAL_NAMES.fullmatch(before) or _REGNAL_TITLE.search(get_left_context(match)):
        return f"the {to_ordinal(spell_cardinal(value))}"
    is_sequel = before.istitle() and "II" in match[0]
    return spell_cardinal(value) if is_sequel or _NUMBERED_NOUNS.fullmatch(before) else None


@RULES.add(
    r"(?<=\w)\.(?=(?:[a-z][a-z\d-]{0,62}\.){0,3}(?:com|org|net|edu|gov|io|uk)\b|\w[\w.-]{0,63}@\w)"
    r"|(?<=www)\.",
    ".",
)
def _expand_dot_in_address(match: Match[str]) -> str:
    return "dot"
