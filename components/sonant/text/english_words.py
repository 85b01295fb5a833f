"""English number words and unit tables. Replaces inflect, which takes seconds to import."""

MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)

MONTH_ABBREVIATIONS = {month[:3]: month for month in MONTHS} | {"sept": "september"}


# Singular and plural of the major unit, then of the minor unit.
CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "₽": ("ruble", "rubles", "kopeck", "kopecks"),
    "₱": ("peso", "pesos", "centavo", "centavos"),
    "₪": ("shekel", "shekels", "agora", "agorot"),
    "₦": ("naira", "naira", "kobo", "kobo"),
    "₺": ("lira", "lira", "kurus", "kurus"),
    "¥": ("yen", "yen", "sen", "sen"),
    "₩": ("won", "won", "jeon", "jeon"),
}

DOLLAR_PREFIXES = {"US": "U S", "A": "australian", "AU": "australian", "C": "canadian", "HK": "hong kong"}

MAGNITUDES = {"k": "thousand", "m": "million", "mn": "million", "b": "billion", "bn": "billion"}
MAGNITUDES |= {"cr": "crore", "crores": "crore", "lakhs": "lakh"}

# "*" marks the position of the plural "s".
UNITS = {
    "mm": "millimeter*",
    "cm": "centimeter*",
    "m": "meter*",
    "km": "kilometer*",
    "nm": "nanometer*",
    "ft": "feet",
    "yd": "yard*",
    "mi": "mile*",
    "ha": "hectare*",
    "μm": "micrometer*",
    "μg": "microgram*",
    "mg": "milligram*",
    "g": "gram*",
    "kg": "kilogram*",
    "lb": "pound*",
    "lbs": "pound*",
    "oz": "ounce*",
    "gal": "gallon*",
    "ml": "milliliter*",
    "mL": "milliliter*",
    "L": "liter*",
    "tsp": "teaspoon*",
    "tbsp": "tablespoon*",
    "ms": "millisecond*",
    "sec": "second*",
    "min": "minute*",
    "mins": "minute*",
    "h": "hour*",
    "hr": "hour*",
    "hrs": "hour*",
    "mph": "mile* per hour",
    "m/s": "meter* per second",
    "km/h": "kilometer* per hour",
    "kph": "kilometer* per hour",
    "dB": "decibel*",
    "V": "volt*",
    "Hz": "hertz",
    "kHz": "kilohertz",
    "MHz": "megahertz",
    "GHz": "gigahertz",
    "hp": "horsepower",
    "kB": "kilobyte*",
    "KB": "kilobyte*",
    "MB": "megabyte*",
    "GB": "gigabyte*",
    "TB": "terabyte*",
    "Mbps": "megabit* per second",
    "Gbps": "gigabit* per second",
    "W": "watt*",
    "kW": "kilowatt*",
    "MW": "megawatt*",
    "GW": "gigawatt*",
    "kWh": "kilowatt hour*",
    "kcal": "kilocalorie*",
    "°C": "degree* celsius",
    "°F": "degree* fahrenheit",
    "°": "degree*",
    "¢": "cent*",
    **{sign: singular + "*" * (singular != plural) for sign, (singular, plural, _, _) in CURRENCIES.items()},
}

# "5 KM" is unambiguous in upper case; "5G" and "5 m" are not.
UNITS |= {unit.upper(): name for unit, name in UNITS.items() if len(unit) > 1 and unit not in ("ha", "ms")}

POWERS = {**dict.fromkeys(("²", "2", "sq"), "square "), **dict.fromkeys(("³", "3", "cu"), "cubic ")}

PER_UNITS = {**UNITS, "s": "second", **{word: word for word in ("hour", "day", "week", "month", "year")}}

SIGNS = {
    "%": "percent",
    "‰": "per mille",
    "&": "and",
    "+": "plus",
    "=": "equals",
    "@": "at",
    "×": "times",
    "÷": "divided by",
    "±": "plus or minus",
    "≈": "approximately",
    "≠": "is not equal to",
    "≤": "at most",
    "≥": "at least",
    "√": "square root of",
    "∞": "infinity",
    "°": "degrees",
    "§": "section",
    **{sign: names[0] for sign, names in CURRENCIES.items()},
}

# These also occur as decoration, so they are expanded only before a number.
OPERATORS = {"<": "less than", ">": "greater than", "~": "about", "#": "number"}


_ONES = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)

_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]

_SCALES = {10**12: "trillion", 10**9: "billion", 10**6: "million", 1000: "thousand", 100: "hundred"}

_ORDINALS = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
}

_MAX_DIGITS = 15


def spell_cardinal(value: int) -> str:
    if value < 20:
        return _ONES[value]
    if value < 100:
        head, rest = _TENS[value // 10 - 2], value % 10
    else:
        scale = next(scale for scale in _SCALES if value >= scale)
        head, rest = f"{spell_cardinal(value // scale)} {_SCALES[scale]}", value % scale
    return f"{head} {spell_cardinal(rest)}" if rest else head


def spell_digits(written: str) -> str:
    return " ".join(_ONES[int(digit)] for digit in written if digit.isdigit())


def spell_number(written: str) -> str:
    """Spell a number such as `1,200.5`. Codes like `007` and very long numbers are read digit by digit."""
    integer, _, decimals = written.replace(",", "").partition(".")
    is_code = len(integer) > _MAX_DIGITS or integer[:1] in ("", "0")
    words = spell_digits(integer) if is_code else spell_cardinal(int(integer))
    return f"{words} point {spell_digits(decimals)}".strip() if decimals else words


def to_ordinal(words: str) -> str:
    """`twenty one` becomes `twenty first`."""
    head, space, last = words.rpartition(" ")
    return head + space + _ORDINALS.get(last, f"{last[:-1]}ieth" if last.endswith("y") else f"{last}th")


def to_plural(words: str) -> str:
    """`nineteen sixty` becomes `nineteen sixties`."""
    if words.endswith("y"):
        return f"{words[:-1]}ies"
    return f"{words}es" if words.endswith("x") else f"{words}s"


def spell_digit_pair(value: int) -> str:
    """The second half of a year or a time: `oh five`, `thirty`."""
    return f"oh {spell_cardinal(value)}" if value < 10 else spell_cardinal(value)


def spell_year(value: int) -> str:
    century, rest = divmod(value, 100)
    if value < 1000 or value % 1000 < 10:
        return spell_cardinal(value)
    return f"{spell_cardinal(century)} {spell_digit_pair(rest) if rest else 'hundred'}"
