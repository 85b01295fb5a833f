from itertools import pairwise

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.decoding.results import Word
from sonant.decoding.subtitles import MAX_CUE_DURATION_S, MAX_LINE_COLUMNS, build_cues, srt, vtt


def make_words(texts, gaps_s, start_s=0.0):
    words = []
    for text, gap_s in zip(texts, gaps_s, strict=True):
        words.append(Word(text, start_s + gap_s, start_s := start_s + gap_s + 0.2, 1))
    return words


@given(
    st.lists(st.tuples(st.text("abc", min_size=1, max_size=20), st.floats(0, 1.2)), min_size=1, max_size=80)
)
def test_cues_cover_all_words_within_length_and_duration_limits(texts_and_gaps):
    texts, gaps_s = zip(*texts_and_gaps, strict=True)
    cues = build_cues(make_words(texts, gaps_s))
    assert tuple(word for cue in cues for word in cue.text.split()) == texts
    assert all(
        0 < cue.end_s - cue.start_s < MAX_CUE_DURATION_S + 1 and cue.text.count("\n") < 2 for cue in cues
    )
    assert all(len(line) <= MAX_LINE_COLUMNS for cue in cues for line in cue.text.splitlines())
    assert all(earlier.end_s <= later.start_s for earlier, later in pairwise(cues))


def test_cues_split_at_pauses_and_wide_characters_take_two_columns():
    gaps_s = [0.6 if i == 9 else 0 for i in range(24)]
    assert [len(cue.text.split()) for cue in build_cues(make_words(["word"] * 24, gaps_s))] == [9, 15]
    assert build_cues(make_words("好" * 24, [0] * 24))[0].text == "好" * 12 + "\n" + "好" * 12


def test_markup_is_escaped():
    words = make_words(["<unk>", "r&d", "-->", r"{\an8}"], [0] * 4, 3599.9)
    assert vtt(words) == "WEBVTT\n\n00:59:59.900 --> 01:00:01.000\n&lt;unk&gt; r&amp;d --&gt; {\\an8}\n\n"
    assert srt(words) == "1\n00:59:59,900 --> 01:00:01,000\n‹unk› r&d --› ｛\\an8｝\n\n"
    assert (srt([]), vtt([])) == ("", "WEBVTT\n\n")


@pytest.mark.parametrize("formatter", [srt, vtt])
def test_ffmpeg_parses_subtitles(tmp_path, formatter):
    (path := tmp_path / f"a.{formatter.__name__}").write_text(formatter(make_words(["one", "two"], [0.5, 2])))
    with av.open(path) as file:
        packets = [(packet.pts, packet.duration, bytes(packet)) for packet in file.demux() if packet.size]
    assert packets == [(500, 1000, b"one"), (2700, 1000, b"two")]
