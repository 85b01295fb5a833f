"""English inverse text normalisation: numbers, money, percentages, dates, times and titles.

The rules only propose rewrites. `Formatter` rejects any that the normaliser does not map back to its words.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sonant.text.english_words import (
    CURRENCIES,
    MONTHS,
    spell_cardinal,
    spell_digit_pair,
    spell_year,
    to_ordinal,
    to_plural,
)

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_AMBIGUOUS_MONTHS = ("may", "march", "august")

TITLES = {"mister": "Mr.", "missus": "Mrs."}
_SMALL_VALUES = {spell_cardinal(value): value for value in (*range(20), *range(20, 100, 10))}
_SCALES = {spell_cardinal(10**power).split()[1]: 10**power for power in (2, 3, 6, 9, 12)}
_CARDINAL_BY_ORDINAL = {to_ordinal(word): word for word in (*_SMALL_VALUES, *_SCALES)}
_DIGITS = {spell_cardinal(digit): str(digit) for digit in range(10)}
_YEARS = {spell_year(year): year for year in range(1300, 2100)}
_DECADES = {to_plural(words): f"{year}s" for words, year in _YEARS.items() if year % 10 == 0}
_TIMES = {
    f"{spell_cardinal(hour)} {spell_digit_pair(minute)}": f"{hour}:{minute:02}"
    for hour in range(1, 13)
    for minute in range(1, 60)
}
_24_HOUR_TIMES = {
    words: f"{year // 100}:{year % 100:02}"
    for words, year in _YEARS.items()
    if 0 < year % 100 < 60 and " thousand" not in words
}
_HOURS = {spell_cardinal(hour): str(hour) for hour in range(1, 13)}
# "pounds" may be a weight, and "won" a verb.
_CURRENCY_SIGNS = {name: sign for sign in "$€₹¥" for name in CURRENCIES[sign][:2]}
_NUMBER_WORDS = frozenset({*_SMALL_VALUES, *_SCALES})
_FINAL_WORDS = frozenset({*_CARDINAL_BY_ORDINAL, *(words.split()[-1] for words in _DECADES)})
_BEFORE_TIME = frozenset({"at", "by", "until", "till", "before", "after", "around", "from", "since", "it's"})
_BEFORE_DATE = _BEFORE_TIME | {"on", "of", "for", "through", "is", "was", "dated", "", *_WEEKDAYS}
_BEFORE_YEAR = frozenset({"in", "year", "since", "until", *MONTHS})
_BEFORE_MONTH = frozenset({"in", "since", "until", "early", "late", "mid", "last", "next"})
_AFTER_TIME = ("in the morning", "in the afternoon", "in the evening", "at night", "tonight", "tomorrow")
_AFTER_ORDINAL = frozenset({"of", "street", "avenue", "floor", "century", "birthday", "anniversary"})
_RANGE_WORDS = ("to", "or", "and")
# Words that follow a title without being a name: "mister and missus", "mister can you".
_NOT_NAME = re.compile(
    r"an?|and|or|if|the|this|that|i|you|s?he|it|we|is|are|was|can|[cw]ould|did|do|said|please|how|wh(at|o|y)"
)
_MIN_WRITTEN_VALUE = 10
_MAX_RUN_WORDS = 30


class Rewrite(NamedTuple):
    """`text` replaces `words[start:end]`."""

    start: int
    end: int
    text: str


def find_rewrites(words: Sequence[str]) -> Iterator[Rewrite]:
    """Yield non-overlapping rewrites in order. A run of number words is rewritten whole or not at all."""
    index = 0
    while index < len(words):
        end = _find_run_end(words, index)
        if end == index:
            end += 1
            yield from _rewrite_title(words, index)
        elif end - index <= _MAX_RUN_WORDS and not _is_fragment(words, index, end):
            rewrites = (
                _rewrite_date(words, index, end)
                or _rewrite_range(words, index, end)
                or _rewrite_number(words, index, end)
            )
            for rewrite in rewrites:
                yield rewrite
                end = max(end, rewrite.end)
        index = end


def requires_capital(words: Sequence[str], index: int) -> bool:
    """Whether `words[index]` is "I", a weekday or a month."""
    word, previous = words[index].partition("'")[0], _get_word(words, index - 1)
    if word in _AMBIGUOUS_MONTHS:
        following = " ".join(words[index + 1 : _find_run_end(words, index + 1)])
        return previous in _BEFORE_MONTH or following in _YEARS
    return word in ("i", *_WEEKDAYS, *MONTHS)


def _rewrite_title(words: Sequence[str], index: int) -> list[Rewrite]:
    if words[index] not in TITLES:
        return []
    following = _get_word(words, index + 1)
    is_couple = following == "and" and _get_word(words, index + 2) in TITLES
    has_name = following and not _NOT_NAME.fullmatch(following)
    return [Rewrite(index, index + 1, TITLES[words[index]])] if has_name or is_couple else []


def _is_fragment(words: Sequence[str], start: int, end: int) -> bool:
    """Whether `words[start:end]` is only a part of a quantity, so that its digits would misstate that."""
    previous, following = _get_word(words, start - 1), _get_word(words, end)
    return (
        (following.partition("'")[0] in _SMALL_VALUES and words[end - 1] in _NUMBER_WORDS)  # "twenty one's"
        or (previous == "point" and words[start] in _DIGITS)  # "point five percent"
        or (previous == "at" and list(words[start : start + 2]) == ["one", "point"])
        or (previous == "a" and words[start] in _CARDINAL_BY_ORDINAL and following in ("of", ""))  # "a tenth"
        or _shares_scale(words, start, end)
        or _has_implied_cents(words, end)
        or (previous in _CURRENCY_SIGNS and _has_implied_cents(words, start - 1))
    )


def _shares_scale(words: Sequence[str], start: int, end: int) -> bool:
    """Whether `words[start:end]` is either side of a range with one scale word: "two or three thousand"."""
    for index in start - 1, end:
        if _get_word(words, index) in _RANGE_WORDS:
            low, high = (_SMALL_VALUES.get(_get_word(words, index + step), 0) for step in (-1, 1))
            if 0 < low < high and _get_word(words, index + 2) in _SCALES:
                return True
    return False


def _has_implied_cents(words: Sequence[str], index: int) -> bool:
    """Whether `words[index]` is a currency that cents follow without their unit: "five dollars fifty"."""
    if not (sign := _CURRENCY_SIGNS.get(_get_word(words, index))):
        return False
    end = _find_run_end(words, index + 1)
    cents = _parse_cardinal(" ".join(words[index + 1 : end])) or 0
    return 10 <= cents < 100 and _get_word(words, end) not in CURRENCIES[sign]


def _get_word(words: Sequence[str], index: int) -> str:
    return words[index] if 0 <= index < len(words) else ""


def _find_run_end(words: Sequence[str], start: int) -> int:
    """Return the end of the longest run of number words at `start`, which is `start` if there is none."""
    end = start
    while (word := _get_word(words, end)) in _NUMBER_WORDS or (end > start and _is_connector(words, end)):
        end += 1
    return end + (word in _FINAL_WORDS and not (word == "second" and _is_duration(words, start, end)))


def _is_connector(words: Sequence[str], index: int) -> bool:
    word, following = _get_word(words, index), _get_word(words, index + 1)
    if word == "and" and words[index - 1] in _SCALES:
        return following in _SMALL_VALUES or following in _CARDINAL_BY_ORDINAL
    return word in ("point", "oh") and (following in _DIGITS or following == "oh")


def _is_duration(words: Sequence[str], start: int, end: int) -> bool:
    """Whether "second" after `words[start:end]` is the unit, as in "a thirty second delay"."""
    follows_determiner = _get_word(words, start - 1) in ("the", "my", "his", "her", "its", "their", *MONTHS)
    return end > start and not follows_determiner and _get_word(words, end + 1) not in _AFTER_ORDINAL


def _parse_cardinal(spoken: str) -> int | None:
    total = group = 0
    for word in spoken.split():
        if word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group += _SMALL_VALUES.get(word, 0)
    return total + group if spell_cardinal(total + group) == spoken else None


def _write_ordinal(spoken: str, max_value: float = float("inf")) -> str | None:
    head, space, last = spoken.rpartition(" ")
    value = _parse_cardinal(head + space + _CARDINAL_BY_ORDINAL[last]) if last in _CARDINAL_BY_ORDINAL else 0
    return f"{value:,}{last[-2:]}" if value and value <= max_value else None


def _write_amount(spoken: str) -> str | None:
    """`1,200`, `3.14` or `2.5 million`."""
    head, _, scale = spoken.rpartition(" ")
    if scale.endswith("illion") and not any(word in head for word in ("illion", "thousand")):
        return (amount := _write_amount(head)) and f"{amount} {scale}"
    integer, point, decimals = spoken.partition(" point ")
    value, digits = _parse_cardinal(integer), [_DIGITS.get(word, "") for word in decimals.split()]
    return None if value is None or not all(digits) else f"{value:,}{point and '.'}{''.join(digits)}"


def _rewrite_date(words: Sequence[str], start: int, end: int) -> list[Rewrite]:
    """`May 3rd`, `May 3rd, 2024` or `the 3rd of May`."""
    if not (day := _write_ordinal(" ".join(words[start:end]), max_value=31)):
        return []
    if _get_word(words, end) == "of" and (month := _get_word(words, end + 1)) in MONTHS:
        return [Rewrite(start, end, day), Rewrite(end + 1, end + 2, month.capitalize())]
    if _get_word(words, start - 1) == "the" and _get_word(words, start - 2) in MONTHS:
        # Otherwise the ordinal probably describes a noun: "in june the first ships came".
        is_date = end == len(words) or _get_word(words, start - 3) == "on"
        return [
            Rewrite(start - 2, start - 1, words[start - 2].capitalize()),
            Rewrite(start, end, day),
        ] * is_date
    if (month := _get_word(words, start - 1)) not in MONTHS:
        return []
    year_end = _find_run_end(words, end)
    year = _YEARS.get(" ".join(words[end:year_end]))
    may_be_verb = month in ("may", "march") and day in ("1st", "2nd")  # "you may first ask"
    if may_be_verb and not year and _get_word(words, start - 2) not in _BEFORE_DATE:
        return []
    rewrites = [Rewrite(start - 1, start, month.capitalize()), Rewrite(start, end, day + "," * bool(year))]
    return rewrites + [Rewrite(end, year_end, str(year))] * bool(year)


def _rewrite_range(words: Sequence[str], start: int, end: int) -> list[Rewrite]:
    """`5 to 10%`, `$20-30` or `9:30 to 10:15`."""
    if (connector := _get_word(words, end)) not in _RANGE_WORDS:
        return []
    high_end = _find_run_end(words, end + 1)
    spoken, unit = (
        (" ".join(words[start:end]), " ".join(words[end + 1 : high_end])),
        _get_word(words, high_end),
    )
    if all(part in _TIMES for part in spoken) and _get_word(words, start - 1) in (*_BEFORE_TIME, "between"):
        last = _rewrite_number(words, end + 1, high_end) or [Rewrite(end + 1, high_end, _TIMES[spoken[1]])]
        return [Rewrite(start, end, _TIMES[spoken[0]]), *last]
    low, high = map(_write_amount, spoken)
    if not (low and high) or spoken[0] in _YEARS:
        return []
    if unit == "percent":
        return [Rewrite(start, end, low), Rewrite(end + 1, high_end + 1, f"{high}%")]
    if connector == "to" and unit in _CURRENCY_SIGNS and " " not in low:
        return [Rewrite(start, high_end + 1, f"{_CURRENCY_SIGNS[unit]}{low}-{high}")]
    return []


def _rewrite_number(words: Sequence[str], start: int, end: int) -> list[Rewrite]:
    spoken, following = " ".join(words[start:end]), _get_word(words, end)
    if following in ("a", "p") and _get_word(words, end + 1) == "m":
        time = _TIMES.get(spoken) or _HOURS.get(spoken)
        return [Rewrite(start, end + 2, f"{time} {following.upper()}M")] if time else []
    if (amount := _write_amount(spoken)) and following == "percent":
        return [Rewrite(start, end + 1, f"{amount}%")]
    if amount and (sign := _CURRENCY_SIGNS.get(following)):
        cents_end = _find_run_end(words, end + 1)
        cents = _parse_cardinal(" ".join(words[end + 1 : cents_end]))
        if cents and cents < 100 and _get_word(words, cents_end) in CURRENCIES[sign][2:]:
            return [Rewrite(start, cents_end + 1, f"{sign}{amount}.{cents:02}")]
        return [Rewrite(start, end + 1, sign + amount)]
    previous, context = _get_word(words, start - 1), " ".join(words[end : end + 3])
    if spoken in _TIMES and (previous in _BEFORE_TIME or context.startswith(_AFTER_TIME)):
        return [] if following in _CURRENCY_SIGNS else [Rewrite(start, end, _TIMES[spoken])]
    is_after_day = previous in _CARDINAL_BY_ORDINAL
    text = _write_bare_number(spoken, previous, previous in _BEFORE_YEAR or is_after_day)
    return [Rewrite(start, end, text)] if text else []


def _write_bare_number(spoken: str, previous: str, expects_year: bool) -> str | None:
    if previous == "at" and spoken in _24_HOUR_TIMES:
        return _24_HOUR_TIMES[spoken]
    if spoken in _YEARS and (expects_year or spoken != "two thousand"):
        return str(_YEARS[spoken])
    if expects_year and 2010 <= (_parse_cardinal(spoken) or 0) < 2100:
        return None  # `2024` is read "twenty twenty four", and `2,024` is not a year
    digits = "".join(_DIGITS.get(word, "-") for word in spoken.split())
    is_counting = digits in "0123456789" or digits in "9876543210"
    if not is_counting and (telephone := re.fullmatch(r"(\d{3})?(\d{3})(\d{4})", digits)):
        return "-".join(filter(None, telephone.groups()))
    text = _DECADES.get(spoken) or _write_amount(spoken) or _write_ordinal(spoken)
    small = re.fullmatch(r"(\d+)(?:st|nd|rd|th)?", text or "")
    return None if small and int(small[1]) < _MIN_WRITTEN_VALUE else text
