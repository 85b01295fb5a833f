"""Verbalisation rules for English numbers, dates, times, currencies, units and signs."""

import re
from re import Match

from sonant.text.english_words import (
    CURRENCIES,
    DOLLAR_PREFIXES,
    MAGNITUDES,
    MONTH_ABBREVIATIONS,
    MONTHS,
    OPERATORS,
    PER_UNITS,
    POWERS,
    SIGNS,
    UNITS,
    spell_cardinal,
    spell_digit_pair,
    spell_digits,
    spell_number,
    spell_year,
    to_ordinal,
    to_plural,
)
from sonant.text.scanner import DIGITS, Rules, get_left_context, get_next_word, get_previous_word

RULES = Rules()

_GROUPED = r"(?:\d{1,3}(?:,\d{3})+|[1-9]\d{0,2}(?:,\d\d){1,6},\d{3})"  # 1,000,000 or the Indian 10,00,000
_NUMBER = rf"(?:{_GROUPED}(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.)])\.\d+)"
_WORD_END = r"(?![^\W_])"
_MERIDIEM = rf"\s?(?P<half>[AaPp])\.?[Mm]{_WORD_END}(?:\.(?=.))?"
_UNIT = "|".join(map(re.escape, sorted(UNITS, key=len, reverse=True)))
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_BEFORE_YEAR = re.compile(r"(?i)in|since|until|till|by|from|before|after|during|year|circa|the|a|his|her|its")
_PLURAL_NOUN = re.compile(r"(?!(?:was|has|does|this|thus)$)[a-z]{2,}[^siu]s|people|men|women|children|feet")
_RANGE_START = re.compile(r"(?<![\w.,:-])\d[\d.,:]*(?:s|%|st|nd|rd|th|[ap]m)?$")
_AMOUNT_BEFORE = re.compile(r"\d(?: [a-z]+illion)? ?[^\W\d_]*$")
_FIRST_DAY = re.compile(r"([A-Za-z]+)\.? \d\d?-$")


def _is_month(word: str) -> bool:
    return word.lower() in (*MONTHS, *MONTH_ABBREVIATIONS) and word not in ("may", "march", "mar")


_MONEY = (
    rf"(?P<country>[A-Z]*)(?P<sign>[{''.join(CURRENCIES)}]|Rs\.?)\s?"
    rf"(?:(?P<low>{_NUMBER})-(?:(?P=sign)(?=[\d.]+ [a-z]+illion))?(?=\d))?"
    rf"(?P<amount>\d+,\d\d(?![.,]?\d)|{_NUMBER})"
    rf"(?i:\s?(?P<scale>thousand|[mb]illion|trillion|lakhs?|crores?|cr|[mb]n|(?<=\d)[kmb]){_WORD_END})?"
    rf"(?i:\s(?:dollars?|pounds|euros?|rupees?){_WORD_END})?"
)


@RULES.add(_MONEY, [*CURRENCIES, "Rs"])
@RULES.add(rf"(?=[A-Z]+\$){_MONEY}", DOLLAR_PREFIXES)
def _expand_money(match: Match[str]) -> str:
    singular, plural, minor_singular, minor_plural = CURRENCIES.get(match["sign"], CURRENCIES["₹"])
    singular, plural = (f"{DOLLAR_PREFIXES.get(match['country'], '')} {name}" for name in (singular, plural))
    amount = re.sub(r",(\d\d)$", r".\1", match["amount"])
    integer, _, decimals = amount.partition(".")
    if len(decimals) == 2 and not (match["scale"] or match["low"]):
        major = f"{spell_number(integer or '0')} {singular if integer == '1' else plural}"
        minor = f"{spell_cardinal(int(decimals))} {minor_singular if decimals == '01' else minor_plural}"
        return major if decimals == "00" else f"{major} {minor}" if integer.strip("0") else minor
    low = f"{spell_number(match['low'])} to" if match["low"] else ""
    scale = (match["scale"] or "").lower()
    describes_noun = get_previous_word(match).lower() in ("a", "an") and get_next_word(match)
    name = singular if (amount == "1" and not scale) or describes_noun else plural
    return f"{low} {spell_number(amount)} {MAGNITUDES.get(scale, scale)} {name}"


@RULES.add(r"(\d{4})-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])(?!\d)")
def _expand_iso_date(match: Match[str]) -> str:
    year, month, day = map(int, match.groups())
    return f"{MONTHS[month - 1]} {to_ordinal(spell_cardinal(day))} {spell_year(year)}"


@RULES.add(r"(\d\d?)([-/.])(\d\d?)\2([12]\d{3}|(?<=/)\d\d)(?![-/]?\d)")
def _expand_numeric_date(match: Match[str]) -> str:
    """Day and month are read in the written order, since their order depends on the locale."""
    first, second = spell_cardinal(int(match[1])), spell_cardinal(int(match[3]))
    year = int(match[4])
    return f"{first} {second} {spell_year(year) if year > 99 else spell_digit_pair(year)}"


@RULES.add(rf"(?P<hour>1[0-2]|0?[1-9])(?:[:.](?P<minute>[0-5]\d))?{_MERIDIEM}")
def _expand_12_hour_time(match: Match[str]) -> str:
    minute = int(match["minute"] or 0)
    minutes = spell_digit_pair(minute) if minute else ""
    return f"{spell_cardinal(int(match['hour']))} {minutes} {match['half'].upper()} M"


@RULES.add(r"([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?!\d)(?i: o'clock)?")
def _expand_time(match: Match[str]) -> str:
    hour, minute, second = (int(part or 0) for part in match.groups())
    minutes = spell_digit_pair(minute) if minute else "o'clock" if 1 <= hour <= 12 else "hundred"
    seconds = f"and {spell_cardinal(second)} second{'s' * (second != 1)}" if second else ""
    return f"{spell_cardinal(hour)} {minutes} {seconds}"


@RULES.add(
    r"(?:(?:1-)?(?:\(\d{3}\) ?|\d{3}[-. ])\d{3}[-. ]|\d{3}-(?!\d\d00))\d{4}(?!\d)|\d+(?:-\d+){2,}",
    DIGITS + "(",
)
def _expand_telephone_or_code(match: Match[str]) -> str:
    return spell_digits(match[0])


@RULES.add(r"(?:[2-9]11|999)(?![.,]?\d)")
def _expand_emergency_number(match: Match[str]) -> str | None:
    is_called = re.fullmatch("(?i)(call|dial|phon)(e|s|l?ed|l?ing)?", get_previous_word(match))
    is_count = _PLURAL_NOUN.fullmatch(get_next_word(match).lower())
    return spell_digits(match[0]) if is_called and not is_count else None


@RULES.add(r"[1-9]\d{0,2}(?: \d{3}){0,3} 0\d\d(?: \d{3}){0,3}(?!\d)")
def _expand_spaced_thousands(match: Match[str]) -> str:
    """Only a group with a leading zero distinguishes one number from a list of numbers."""
    return spell_number(match[0].replace(" ", ""))


@RULES.add(r"([1-9])' ?(1[01]|\d)(?:\"|'')")
def _expand_height(match: Match[str]) -> str:
    return f"{spell_number(match[1])} foot {spell_number(match[2])}"


@RULES.add(r"\d+(?:\.\d+){2,}")
def _expand_version(match: Match[str]) -> str:
    return " point ".join(map(spell_number, match[0].split(".")))


@RULES.add(rf"({_GROUPED}|\d+)(?i:st|nd|rd|th){_WORD_END}")
def _expand_ordinal(match: Match[str]) -> str:
    return to_ordinal(spell_number(match[1].lstrip("0") or "0"))


@RULES.add(rf"'?([1-9]\d{{0,3}})(?:s|(?<=0)'?[sS]){_WORD_END}", DIGITS + "'")
def _expand_decade_or_plural(match: Match[str]) -> str:
    words = to_plural(spell_year(int(match[1])))
    return words.removeprefix("one ") if get_next_word(match) == "of" else words


@RULES.add(r"(?<!/)(?:(\d{1,3})[ -]+)?(?<!\d)([1-9]\d?)/([2-9]|10|16|32|64|100)(?![.,/]?\d)")
def _expand_fraction(match: Match[str]) -> str | None:
    numerator, denominator = int(match[2]), int(match[3])
    if numerator >= denominator:
        return None
    if denominator in (10, 100) and numerator > 1 and not match[1]:
        return f"{spell_cardinal(numerator)} out of {spell_cardinal(denominator)}"
    name = {2: "half", 4: "quarter"}.get(denominator) or to_ordinal(spell_cardinal(denominator))
    name = name.removeprefix("one ") + "s" * (numerator > 1)
    if not match[1]:
        return f"{spell_cardinal(numerator)} {name}"
    count = spell_cardinal(numerator) if numerator > 1 else "an" if denominator == 8 else "a"
    return f"{spell_number(match[1])} and {count} {name}"


@RULES.add(rf"40(?:1 ?(?i:k|\(k\))|3(?:b|\(b\)))(s?){_WORD_END}")
def _expand_retirement_plan(match: Match[str]) -> str:
    name = "four oh one K" if match[0].startswith("401") else "four oh three B"
    return name + "'s" * bool(match[1])


@RULES.add(rf"({_NUMBER})[kK]{_WORD_END}", DIGITS + ".")
def _expand_thousands_suffix(match: Match[str]) -> str:
    """`k` is "thousand" only in a count, as in `20k users`. Resolutions and races keep the letter."""
    is_count = match[1] not in ("2", "4", "5", "8") and _PLURAL_NOUN.fullmatch(get_next_word(match).lower())
    return f"{spell_number(match[1])} {'thousand' if is_count else 'K'}"


def _singularize_unit(unit: str) -> str:
    return unit.replace("feet", "foot").replace("inches", "inch").replace("*", "")


@RULES.add(
    rf"({_NUMBER})([ -]?)(?:(sq|cu)\.? )?({_UNIT}|in(?=\)|\. [a-z])|(?<=\d)in)"
    rf"(?:(?<=[a-z])([²³23]))?(?!'){_WORD_END}",
    DIGITS + ".",
)
def _expand_measure(match: Match[str]) -> str | None:
    amount, separator, power_before, unit, power_after = match.groups()
    if separator == "-" and match.string[match.start() - 1 : match.start()] == "-":
        return None  # A code, such as ICD-9-CM.
    name = UNITS.get(unit, "inches")
    name = _singularize_unit(name) if amount == "1" or separator == "-" else name.replace("*", "s")
    return f"{spell_number(amount)} {POWERS.get(power_before or power_after, '')}{name}"


@RULES.add(rf"(?<=\w)/({'|'.join(map(re.escape, PER_UNITS))})([²³]?){_WORD_END}", "/")
def _expand_per_unit(match: Match[str]) -> str | None:
    follows_amount = _AMOUNT_BEFORE.search(get_left_context(match))
    return (
        f"per {POWERS.get(match[2], '')}{_singularize_unit(PER_UNITS[match[1]])}" if follows_amount else None
    )


@RULES.add(rf"(3[01]|[12]\d|0?[1-9])(?![.,:]?\d){_WORD_END}")
def _expand_day(match: Match[str]) -> str | None:
    day = to_ordinal(spell_cardinal(int(match[1])))
    if _is_month(get_next_word(match)):
        return f"{day} of" if get_previous_word(match).lower() == "the" else f"the {day} of"
    first_day = _FIRST_DAY.search(get_left_context(match))
    return day if _is_month(first_day[1] if first_day else get_previous_word(match)) else None


@RULES.add(r"(1\d{3}|20\d\d)(?![.,]?\d| ?%)")
def _expand_year(match: Match[str]) -> str | None:
    before = get_previous_word(match)
    is_count = _PLURAL_NOUN.fullmatch(get_next_word(match).lower()) and not _BEFORE_YEAR.fullmatch(before)
    return None if is_count and not _is_month(before) else spell_year(int(match[1]))


@RULES.add(_NUMBER, DIGITS + ".")
def _expand_number(match: Match[str]) -> str:
    return spell_number(match[0])


@RULES.add(r"-(?=[$£€]?\.?\d)", "-")
def _expand_dash_before_number(match: Match[str]) -> str | None:
    before = get_left_context(match)
    if _RANGE_START.search(before):
        return "to"
    return "minus" if before[-1:] in ("", " ", "(", "=") else None


@RULES.add(r"(?<=\b[12]\d{3} )-(?= [12]\d{3}\b)|(?<=\d)[~—](?=\d)", "-~—")
def _expand_range(match: Match[str]) -> str:
    return "to"


@RULES.add(r"(?:(?<=\d)|(?<=\d )).(?= ?\d)", "x*")
def _expand_multiplication(match: Match[str]) -> str:
    return "times" if match[0] == "*" else "by"


@RULES.add(r"\^(-?\d+(?:\.\d+)?)|(⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+)", "^⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
def _expand_exponent(match: Match[str]) -> str:
    power = match[1] or match[2].translate(_SUPERSCRIPTS)
    words = "minus " * power.startswith("-") + spell_number(power.lstrip("-"))
    return {"2": "squared", "3": "cubed"}.get(power, f"to the power of {words}")


@RULES.add(r"[#~](?= ?[$£€]?\d)|(?<![<>-])[<>](?=[$£€]?\d)|(?<=\w )[<>](?= [$£€]?\d)", OPERATORS)
def _expand_operator(match: Match[str]) -> str:
    return OPERATORS[match[0]]


@RULES.add(r"(?<=\b[A-G])#", "#")
def _expand_sharp(match: Match[str]) -> str:
    return "sharp"


@RULES.add(".", SIGNS)
def _expand_sign(match: Match[str]) -> str:
    return SIGNS[match[0]]
