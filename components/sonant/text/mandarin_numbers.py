"""Verbalisation rules for Mandarin numbers."""

import re
from collections.abc import Callable, Iterable
from re import Match

from sonant.text.scanner import DIGITS, Rules, get_left_context

RULES = Rules()

_NUMERALS = "零一二三四五六七八九"
_SCALES = {10**8: "亿", 10**4: "万", 1000: "千", 100: "百", 10: "十"}
_MAX_DIGITS = 16
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_YEAR = r"(?:1\d|20)\d\d"
_YEAR_WORD = " ?(?:年|赛季|学年|财年)"
_CURRENCIES = {"¥": "元", "$": "美元", "€": "欧元", "£": "英镑"}
_LENGTH_UNITS = {
    "km": "公里",
    "m": "米",
    "dm": "分米",
    "cm": "厘米",
    "mm": "毫米",
    "μm": "微米",
    "nm": "纳米",
}
# NFKC turns `㎡` into `m2`.
_POWERS = {"": "", "²": "平方", "2": "平方", "³": "立方", "3": "立方"}
_UNITS = {
    **{
        unit + power: prefix + name
        for unit, name in _LENGTH_UNITS.items()
        for power, prefix in _POWERS.items()
    },
    "km/h": "公里每小时",
    "m/s": "米每秒",
    "h": "小时",
    "min": "分钟",
    "ms": "毫秒",
    "μg": "微克",
    "mg": "毫克",
    "g": "克",
    "kg": "千克",
    "t": "吨",
    "ml": "毫升",
    "mL": "毫升",
    "l": "升",
    "L": "升",
    "W": "瓦",
    "kW": "千瓦",
    "kWh": "千瓦时",
    "V": "伏",
    "kV": "千伏",
    "mAh": "毫安时",
    "Hz": "赫兹",
    "kHz": "千赫",
    "MHz": "兆赫",
    "dB": "分贝",
    "kcal": "千卡",
    "°C": "摄氏度",
    "°F": "华氏度",
    "°": "度",
}
# "5KM" is unambiguous in upper case; "5G" and "5M" are not.
_UNITS |= {unit.upper(): name for unit, name in _UNITS.items() if len(unit) > 1 and unit.isascii()}
# In `1m25`, the digits are not an exponent.
_UNIT = rf"(?:{'|'.join(sorted(_UNITS, key=len, reverse=True))})(?![A-Za-z]|(?<=\d)\d)"
_SIGNS = {"+": "加", "=": "等于", "×": "乘", "÷": "除以", "&": "和", "±": "正负", "²": "平方", "³": "立方"}
_AMOUNT_BEFORE = re.compile(r"\d ?[^\W\d_]{0,3}$")
_MEASURE_WORDS = "个位只条本张件次天周岁种名家台辆块元点倍人份场部座米斤吨千万亿百"


def _register_rule(
    pattern: str, triggers: Iterable[str] = DIGITS
) -> Callable[[Callable[[Match[str]], str]], object]:
    """Register a rule whose output is split into one word per character."""
    return lambda verbalize: RULES.add(pattern, triggers)(lambda match: " ".join(verbalize(match)))


def _spell_digits(written: str) -> str:
    return "".join(_NUMERALS[int(digit)] for digit in written if digit.isdigit())


def _spell_positional(value: int) -> str:
    if value < 10:
        return _NUMERALS[value]
    scale = next(scale for scale in _SCALES if value >= scale)
    count, rest = divmod(value, scale)
    head = ("两" if count == 2 and scale >= 1000 else _spell_positional(count)) + _SCALES[scale]
    return head + "零" * (rest < scale // 10) + _spell_positional(rest) if rest else head


def _spell_cardinal(value: int) -> str:
    words = _spell_positional(value)
    return words[1:] if words.startswith("一十") else words


def _spell_number(written: str) -> str:
    integer, _, decimals = written.replace(",", "").partition(".")
    words = (
        _spell_digits(integer)
        if integer[0] == "0" or len(integer) > _MAX_DIGITS
        else _spell_cardinal(int(integer))
    )
    return f"{words}点{_spell_digits(decimals)}" if decimals else words


def _spell_quantity(written: str) -> str:
    return "两" if written == "2" else _spell_number(written)


@_register_rule(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)(?!\d)")
def _expand_date(match: Match[str]) -> str:
    return f"{_spell_digits(match[1])}年{_spell_cardinal(int(match[3]))}月{_spell_cardinal(int(match[4]))}日"


@_register_rule(
    rf"({_YEAR})[-~—/至到]((?:{_YEAR}|\d\d)(?={_YEAR_WORD})|{_YEAR}(?<!00)(?![\d{_MEASURE_WORDS}]))"
)
def _expand_year_range(match: Match[str]) -> str:
    return f"{_spell_digits(match[1])}{'至' if '至' in match[0] else '到'}{_spell_digits(match[2])}"


@_register_rule(r"(?<!公元)(?:1000(?= ?年)|(?:1\d|20)00(?= ?年(?:前(?![后夕])|以上|之久|的?历史)))")
def _expand_year_count(match: Match[str]) -> str:
    return _spell_number(match[0])


@_register_rule(r"[5-9]0(?=后)|\d{3,4}(?=房间|室|次列车|航班)")
def _expand_identifier(match: Match[str]) -> str:
    return _spell_digits(match[0])


@_register_rule(rf"{_YEAR}(?=(?:[、和]{_YEAR})*{_YEAR_WORD})")
def _expand_year(match: Match[str]) -> str:
    return _spell_digits(match[0])


@_register_rule(r"1[3-9]\d{9}(?!\d)|(?:0\d{2,3}|400(?=-\d+-))(?:-\d{3,8})+(?!\d)|(?<=拨打)\d+")
def _expand_telephone(match: Match[str]) -> str:
    return _spell_digits(match[0]).replace("一", "幺")


@_register_rule(r"0(\d)(?= ?[月日号])")
def _expand_padded_month_or_day(match: Match[str]) -> str:
    return _spell_digits(match[1])


@_register_rule(r"([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?!\d)")
def _expand_time(match: Match[str]) -> str:
    hour, minute, second = match.groups("00")
    seconds = f"{_spell_number(second)}秒" if int(second) else ""
    minutes = f"{_spell_number(minute)}分" if int(minute) or seconds else ""
    return f"{_spell_quantity(str(int(hour)))}点{minutes}{seconds}"


@_register_rule(rf"({_NUMBER}) ?([%‰])")
def _expand_percentage(match: Match[str]) -> str:
    return f"{'百' if match[2] == '%' else '千'}分之{_spell_number(match[1])}"


@_register_rule(r"(\d+)/(\d+)")
def _expand_fraction(match: Match[str]) -> str:
    return f"{_spell_number(match[2])}分之{_spell_number(match[1])}"


@_register_rule(rf"([{''.join(_CURRENCIES)}]) ?({_NUMBER})([万亿]*)(?:[美欧]?元)?", _CURRENCIES)
def _expand_money(match: Match[str]) -> str:
    return _spell_quantity(match[2]) + match[3] + _CURRENCIES[match[1]]


@_register_rule(rf"({_NUMBER})([多余]?[万亿]*[多余]?) ?({_UNIT})")
def _expand_measure(match: Match[str]) -> str:
    return _spell_quantity(match[1]) + match[2] + _UNITS[match[3]]


@_register_rule(rf"(?<=[\w²³])/({_UNIT})", "/")
def _expand_per_unit(match: Match[str]) -> str:
    return f"每{_UNITS[match[1]]}" if _AMOUNT_BEFORE.search(get_left_context(match)) else ""


@_register_rule(rf"(?<=[{_NUMERALS}两十百千万亿每])[kc]?m[²³23](?![A-Za-z\d])", ["m", "km", "cm"])
def _expand_unit_after_numeral(match: Match[str]) -> str:
    return _UNITS[match[0]]


@_register_rule(rf"(?<![第.])2(?=(?:[-~—到至]\d)? ?(?:[{_MEASURE_WORDS}]|年(?!级)|小时|分钟|公[里斤]))")
def _expand_two_before_measure_word(match: Match[str]) -> str:
    return "两"


@_register_rule(_NUMBER)
def _expand_number(match: Match[str]) -> str:
    return _spell_number(match[0])


@_register_rule(r"(?<=\d):(?=\d)", ":")
def _expand_ratio(match: Match[str]) -> str:
    return "比"


@_register_rule(r"(?<=[\d%年月日])[-~—](?=\d)", "-~—")
def _expand_range(match: Match[str]) -> str:
    return "到"


@_register_rule(r"(?<![A-Za-z-])-(?=(\d[\d.]* ?°C)|\d)", "-")
def _expand_minus(match: Match[str]) -> str:
    return "零下" if match[1] else "负"


@_register_rule(".", _SIGNS)
def _expand_sign(match: Match[str]) -> str:
    return _SIGNS[match[0]]
