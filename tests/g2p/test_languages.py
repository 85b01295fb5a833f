import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant import G2P
from sonant.errors import SonantError
from sonant.text.normalizer import normalize

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


@pytest.fixture(scope="module")
def mandarin():
    return G2P("zh")


def get_syllable_at(words, offset):
    return "".join(phone for word in words if word.start <= offset < word.end for phone in word.phones)


@pytest.mark.parametrize(
    ("line", "syllable"),
    [
        ("我在银*行工作", "hang2"),
        ("我 在 银 *行 工作", "hang2"),
        ("我在銀*行工作", "hang2"),
        ("他们在路上*行走", "xing2"),
        ("音*乐让我快乐", "yue4"),
        ("音*樂讓我快樂", "yue4"),
        ("音乐让我快*乐", "le4"),
        ("你*了解了吗", "liao3"),
        ("你了解*了吗", "le5"),
        ("我想睡*觉", "jiao4"),
        ("头发很*长", "chang2"),
        ("他*长大了", "zhang3"),
        ("他跑*得很快", "de5"),
        ("我*得走了", "dei3"),
        ("他慢慢*地说", "de5"),
        ("我有2*只猫", "zhi1"),
        ("*绿色", "lv4"),
        pytest.param("好" * 999 + "，银*行", "hang2", id="long line"),
    ],
)
def test_polyphones_are_resolved_by_context(mandarin, line, syllable):
    assert get_syllable_at(mandarin(line.replace("*", "")), line.index("*")) == syllable


def test_mandarin_mixed_with_english_and_numbers(mandarin):
    assert [(word.text, word.start, " ".join(word.phones)) for word in mandarin("爱中文app 20")] == [
        ("爱", 0, "ai4"),
        ("中", 1, "zh ong1"),
        ("文", 2, "w en2"),
        ("app", 3, "AE1 P"),
        ("二", 7, "er4"),
        ("十", 7, "sh i2"),
    ]


@given(lines=st.lists(st.text("银行长樂著的了𠮷〇 ，2%aA😀", max_size=10), max_size=4))
def test_no_character_is_dropped(mandarin, lines):
    for line, words in zip(lines, mandarin.convert(lines), strict=True):
        assert "".join(word.text for word in words) == normalize(line, "zh").replace(" ", "")
        assert all(word.phones for word in words)
        assert words == mandarin(line)


def test_accuracy_on_cpp_dev(mandarin, shared_data):
    marked, labels = (
        (shared_data / f"cpp-polyphones/data/dev.{suffix}").read_text("utf-8").splitlines()
        for suffix in ("sent", "lb")
    )
    converted = mandarin.convert(line.replace("▁", "") for line in marked)
    correct = sum(
        get_syllable_at(words, line.index("▁")) == label.replace("u:", "v")
        for words, line, label in zip(converted, marked, labels, strict=True)
    )
    assert correct / len(labels) >= 0.97


@needs_espeak
def test_espeak_output_stays_aligned_with_words():
    words = G2P("de")(f"Schön, {'lang' * 200} 2 [noise] Haus")
    phones = ["".join(word.phones).replace("ˈ", "") for word in words]
    assert (phones[0], phones[3], phones[4]) == ("ʃøːn", "[noise]", "haʊs")
    assert phones[2].startswith("tsv")
    assert words[0].source == "espeak"


def test_unknown_language_is_rejected():
    with pytest.raises(SonantError, match="espeak-ng"):
        G2P("--version")
