import hashlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sonant.scoring.error_rates import split_scored_words
from sonant.text import english_words
from sonant.text.normalizer import NORMALIZER_VERSION, Normalizer, normalize
from sonant.text.settings import TextSettings
from sonant.text.word_cache import get_cached_normalizer

ENGLISH = {
    "Well, OK.": "well okay",
    "Dr. Fox lives on Elm Dr.": "doctor fox lives on elm drive",
    "DR. FOX LIVES ON ELM DR.": "doctor fox lives on elm drive",
    "We met Dr. Who on Elm Dr. Then we left.": "we met doctor who on elm drive then we left",
    "St. Louis is on Main St. in St. Paul's": "saint louis is on main street in saint paul's",
    "Mr. and Mrs. Lee, Jr., etc.": "mister and missus lee junior et cetera",
    "Gen. Lee's gen was no. 5. I said no.": "general lee's gen was number five i said no",
    "the U.S.A., e.g. at 3 p.m.": "the u s a for example at three p m",
    "Louis XIV's World War I": "louis the fourteenth's world war one",
    "CHAPTER XLII: then I left": "chapter forty two then i left",
    "the 21st": "the twenty first",
    "1,234,567": "one million two hundred thirty four thousand five hundred sixty seven",
    "007": "zero zero seven",
    "1 000 000": "one million",
    "-3.14 or .5": "minus three point one four or point five",
    "in 1905, 2005 and 2010": "in nineteen oh five two thousand five and twenty ten",
    "1500 soldiers": "one thousand five hundred soldiers",
    "the '90s, 1960's and 747s": "the nineties nineteen sixties and seven hundred forty sevens",
    "1939–1945": "nineteen thirty nine to nineteen forty five",
    "Jan. 5, 2020": "january fifth twenty twenty",
    "4 July": "the fourth of july",
    "March 3-5": "march third to fifth",
    "2011-04-08": "april eighth twenty eleven",
    "$25": "twenty five dollars",
    "$1.01, $0.35, £1, €3,50": "one dollar one cent thirty five cents one pound three euros fifty cents",
    "US$1.2bn": "one point two billion u s dollars",
    "a $5 fee, or $5/hour": "a five dollar fee or five dollars per hour",
    "12% & 0.5 %": "twelve percent and zero point five percent",
    "3:05pm, 12:00, 23:59": "three oh five p m twelve o'clock twenty three fifty nine",
    "1 kg, 5km², 30 km/h": "one kilogram five square kilometers thirty kilometers per hour",
    "a 6-ft wall at -5°C": "a six foot wall at minus five degrees celsius",
    "5'10\" (70 in)": "five foot ten seventy inches",
    "1½, 3/4, 24/7, 7/10": "one and a half three quarters twenty four seven seven out of ten",
    "10⁶ < 2^30": "ten to the power of six less than two to the power of thirty",
    "(555) 123-4567": "five five five one two three four five six seven",
    "H₂O, R2D2": "h two o r two d two",
    "step ②": "step two",
    "$5-$10 million": "five to ten million dollars",
    "Call 911, not 911 people": "call nine one one not nine hundred eleven people",
    "100s of C# tunes": "hundreds of c sharp tunes",
    "Ask Dr. van Dyke": "ask doctor van dyke",
    "jo.li@mail.example.co.uk": "jo dot li at mail dot example dot co dot uk",
    "Pope Urban VIII": "pope urban the eighth",
    "well-known": "well known",
    "“It’s naïve,” Zoë's dogs' ＡＢＣ": "it's naive zoe's dogs abc",
    "one\ttwo\nthree\u00a0four\u200bfive soft\u00adly": "one two three four five softly",
    "[NOISE] hello<unk>[噪音]": "[noise] hello <unk> [噪音]",
    "Москва, Ελλάδα, 東京": "москва ελλάδα 東京",
    "don`t, donʼt, don´t": "don't don't don't",
    "₹1,00,000 or Rs. 2.5 crore": "one hundred thousand rupees or two point five crore rupees",
    "12,34,567": "one million two hundred thirty four thousand five hundred sixty seven",
    "a 4k screen, 8K videos, a 10k run": "a four k screen eight k videos a ten k run",
    "401k, 401(k) plans, 403b": "four oh one k four oh one k plans four oh three b",
    "20k users pay $5k": "twenty thousand users pay five thousand dollars",
    "M A R K ST NO I V": "m a r k st no i v",
}
MANDARIN = {
    "你好， 世界！": "你好世界",
    "2023年5月01日12:30": "二零二三年五月一日十二点三十分",
    "1985-87年，黄兴（1874-1916）": "一九八五到八七年黄兴一八七四到一九一六",
    "10005、100010、20000、15": "一万零五十万零一十两万十五",
    "分别为100，200": "分别为一百二百",
    "2个，第2名，12个": "两个第二名十二个",
    "2000年前，2000年前后": "两千年前二零零零年前后",
    "90后住301室，2-3天": "九零后住三零一室两到三天",
    "3.5%和1/3": "百分之三点五和三分之一",
    "¥1,200元，-5℃": "一千二百元零下五摄氏度",
    "电话13812345678": "电话幺三八幺二三四五六七八",
    "100㎡，100m2，100 m²": "一百平方米一百平方米一百平方米",
    "3㎥、5㎢、8cm2、2万㎡、三百㎡": "三立方米五平方公里八平方厘米两万平方米三百平方米",
    "9元/㎡，5L，3KG，5G": "九元每平方米五升三千克五 g",
    "我用iPhone 15": "我用 iphone 十五",
}
FRAGMENTS = [
    *"0123456789 .,:-/'\"$%€°²½②()[]<>^x—éßЖ中İıΣς՞`ʻ\t\u0301\u200d",
    *[
        "Dr",
        "ST",
        "No",
        "ok",
        "a",
        "I",
        "II",
        "May",
        "km",
        "pm",
        "th",
        "s",
        "US",
        "etc",
        "Henry",
        "1990",
        "年",
    ],
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join) | st.text(max_size=12)
languages = st.sampled_from(["en", "zh", "de", "tr", "uz"])


@pytest.mark.parametrize(("written", "spoken"), ENGLISH.items())
def test_english(written, spoken):
    assert normalize(written) == spoken
    assert normalize(spoken) == normalize(spoken.upper()) == spoken


@pytest.mark.parametrize(("written", "spoken"), MANDARIN.items())
def test_mandarin(written, spoken):
    assert normalize(written, "zh-CN") == spoken


@pytest.mark.parametrize(
    ("lang", "written", "expected"),
    [
        ("de", "Dr. Müller: 3,5 % für die Straße!", "dr müller 3,5 % für die straße"),
        ("vi", "Tiếng Việt", "tiếng việt"),
        ("fr", "L’été, c’est 5 €", "l'été c'est 5 €"),
        ("tr", "İstanbul IŞIK", "istanbul ışık"),
        ("hi", "नमस्ते दुनिया।", "नमस्ते दुनिया"),
        ("th", "น้ำ", "น้ำ"),
        ("lo", "ນ້ຳ", "ນ້ຳ"),
        ("az", "İLIQ", "ilıq"),
        ("de", "İzmir i\u0307zmir", "izmir izmir"),
        ("el", "ΟΔΟΣ οδοσ ςοφός", "οδος οδος σοφός"),
        ("hy", "Ինչո՞ւ, արի՛", "ինչու արի"),
        ("uz", "oʻz o‘z o`z togʻ tog' 'suv'", "o'z o'z o'z tog' tog' suv"),
        ("haw", "ʻāina ‘āina Hawaiʻi", "'āina 'āina hawai'i"),
        ("he", 'צה״ל צה"ל', 'צה"ל צה"ל'),
        ("ar", "جمـــيل", "جميل"),
        ("ca", "col·lecció", "col·lecció"),
    ],
)
def test_other_languages_keep_letters_numbers_and_signs(lang, written, expected):
    assert normalize(written, lang) == expected


@pytest.mark.parametrize(
    ("disabled", "expected"),
    [
        ("numbers", "doctor zoe paid $ 2.50 well known [noise]"),
        ("abbreviations", "dr zoe paid two dollars fifty cents well known [noise]"),
        ("accents", "doctor zoë paid two dollars fifty cents well known [noise]"),
        ("case", "doctor Zoe paid two dollars fifty cents well known [noise]"),
        ("punctuation", "doctor zoe paid two dollars fifty cents, well-known [noise] ."),
    ],
)
def test_each_cleaner_can_be_disabled(disabled, expected):
    cleaners = [name for name in TextSettings().cleaners if name != disabled]
    assert (
        normalize("Dr. Zoë paid $2.50, well-known [noise].", "en", TextSettings(cleaners=cleaners))
        == expected
    )


VERSION_SAMPLE = (
    "Dr. Zoë paid $2.50 (12%) on Jan. 5, 1905 at 3:05pm; Henry VIII didn`t. ₹1,00,000, 4k, 401k, 30 km/h, 1½ "
    "[noise] İstanbul IŞIK Straße ΟΔΟΣ Ինչո՞ւ oʻz col·lecció 2023年涨了3.5%，100㎡ 今日 は雨です น้ำ ดื่ม"
)
VERSION_DIGESTS = {2: "bb468fa70d129c31"}


def test_scored_words_are_pinned_to_the_version():
    """On failure, increment NORMALIZER_VERSION and add its digest. Never edit a released version's."""
    words = [split_scored_words(normalize(VERSION_SAMPLE, lang)) for lang in ("en", "zh", "de", "tr", "ja")]
    assert hashlib.sha256(repr(words).encode()).hexdigest()[:16] == VERSION_DIGESTS[NORMALIZER_VERSION]


def test_configured_symbols_are_not_split():
    assert (
        normalize("a ++UM++ b {cough}", "en", TextSettings(symbols=["++um++", "{cough}"]))
        == "a ++um++ b {cough}"
    )


@settings(max_examples=500)
@given(texts, languages)
def test_normalize_is_idempotent(text, lang):
    normalized = normalize(text, lang)
    assert normalize(normalized, lang) == normalized


@settings(max_examples=500)
@given(texts, languages)
def test_token_spans_cover_every_letter_and_digit(text, lang):
    tokens = Normalizer(lang).tokenize(text)
    covered = {offset for _, start, end, kind in tokens if kind != "mark" for offset in range(start, end)}
    assert {match.start() for match in re.finditer(r"[0-9A-Za-zéЖ中②½]", text)} <= covered
    assert [token[1] for token in tokens] == sorted(token[1] for token in tokens)


@settings(max_examples=500)
@given(texts, st.sampled_from(["en", "zh"]))
def test_no_digits_remain_outside_symbols(text, lang):
    words = [word for word, _, _, kind in Normalizer(lang).tokenize(text) if kind != "symbol"]
    assert not re.search("[0-9]", "".join(words))


@given(st.integers(0, 10**15 - 1))
def test_cardinals_round_trip(value):
    word_values = {english_words.spell_cardinal(n): n for n in [*range(20), *range(20, 100, 10)]}
    scales = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
    total = group = 0
    for word in normalize(f"{value:,}").split():
        if word in scales:
            total, group = total + group * scales[word], 0
        else:
            group = group * 100 if word == "hundred" else group + word_values[word]
    assert total + group == value


def test_very_long_number_is_read_digit_by_digit():
    assert normalize("7" * 5000) == " ".join(["seven"] * 5000)


PLAIN_FRAGMENTS = ["Dr", "dr", "ST", "Mr", "no", "OK", "Louis", "XIV", "I", "s", "'", "etc", "Elm", " ", " "]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PLAIN_FRAGMENTS)).map("".join))
def test_fast_path_matches_tokenization(line):
    normalizer = Normalizer()
    words = [word for word, _, _, kind in normalizer.tokenize(line) if kind != "mark"]
    assert normalizer(line) == " ".join(words).lower()


CONTEXT_FRAGMENTS = [
    *" ".join([*ENGLISH, *MANDARIN]).split(),
    *("Henry", "V'", "w/", "[noise]", "ΟΔΟΣ", "ที่", "`a"),
    *"VIx-<($İ雨½²\u0301\u0e31\u200d",
]


@given(
    st.lists(st.sampled_from(CONTEXT_FRAGMENTS) | st.text(max_size=2), max_size=4).map(" ".join),
    st.sampled_from(["en", "zh", "tr"]),
    st.sampled_from([TextSettings(), TextSettings(cleaners=("numbers", "abbreviations"), symbols=("x",))]),
)
def test_word_cache_matches_normalizer(line, lang, text_settings):
    assert get_cached_normalizer(lang, text_settings)(line) == normalize(line, lang, text_settings)


def test_word_cache_matches_normalizer_in_every_rule_context():
    for lang, examples in {"en": [*ENGLISH, "Henry V'", "tea w/ milk"], "zh": MANDARIN}.items():
        lines = [" ".join(words[i : i + 3]) for words in map(str.split, examples) for i in range(len(words))]
        normalize_cached = get_cached_normalizer(lang, TextSettings())
        assert list(map(normalize_cached, lines)) == [normalize(line, lang) for line in lines]
