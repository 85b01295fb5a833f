from pathlib import Path

import pytest

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.readers.subtitles import read_cues


def format_srt(*bodies):
    return "".join(
        f"{index + 1}\n00:00:{index:02},000 --> 00:00:{index + 1:02},000\n{body}\n\n"
        for index, body in enumerate(bodies)
    )


def parse_cues(document, name="talk.srt"):
    return [cue for cue in read_cues(ManifestEntry(""), Path(name), document) if not cue.skip_reason]


@pytest.mark.parametrize(
    ("body", "text", "speaker"),
    [
        ("Ann Lee: Good morning.", "Good morning.", "Ann Lee"),
        ("\x1b[32mAnn Lee: Go.\x1b[0m", "Go.", "Ann Lee"),
        ("JOHN (V.O.): Go.", "Go.", "JOHN"),
        ("[Dr. van Dyke]: Go.", "Go.", "Dr. van Dyke"),
        ("<v.loud Ann &amp; Co>Go.</v>", "Go.", "Ann & Co"),
        ("<v Ann>Go.\n<v Ben>No.", "Go. No.", None),
        ("&gt;&gt; Ann: Go.", "Go.", "Ann"),
        (">> ANN: Go. >> No.", "Go. No.", None),
        ("- Go.\n-No. - Why?", "Go. No. Why?", None),
        ("-5 degrees - or so", "-5 degrees - or so", None),
        ("He said: go at 10:30.", "He said: go at 10:30.", None),
        ("Paris: what a city.", "Paris: what a city.", None),
        ("New York: a city.", "New York: a city.", None),
        ("On Monday: We left.", "On Monday: We left.", None),
        ("He is (I think) here. (My Girl playing)", "He is (I think) here.", None),
        ("<ruby>駅<rtc><rt><i>えき</i></rt></rtc></ruby>へ", "駅へ", None),
        ("Step Two: stir.", "Step Two: stir.", None),
        ("HE SAID: GO.", "HE SAID: GO.", None),
        ("Who is [door\nslams] there? (sighs)", "Who is there?", None),
        ("(crowd cheering loudly) I (laughs) won", "I won", None),
        ("Take it (the blue one) away", "Take it (the blue one) away", None),
        ("*sighs*\n♪ la la ♫", "la la", None),
        (r"{\an8}{\i1}one\Ntwo\hthree{\i0}", "one two three", None),
        ('<font color="red">it&amp;#39;s</font><br>Q&notes&nbsp;a < b', "it's Q&notes a < b", None),
        ("<ruby>駅<rt>えき</rt></ruby>へ行く", "駅へ行く", None),
        ("（笑）<ruby>駅<rp>(</rp><rt>えき</ruby>へ", "駅へ", None),
    ],
)
def test_only_spoken_words_remain(body, text, speaker):
    cue = parse_cues(format_srt(body, "One.", "Two."))[0]
    assert (cue.text, cue.speaker) == (text, speaker)


@pytest.mark.parametrize("names", [("Ann Lee", "Ben"), ("ann's iPhone", "SPEAKER_01"), ("张三", "李四")])
def test_label_on_every_cue_is_the_speaker(names):
    cues = parse_cues(format_srt(*(f"{name}: Note: {index}" for index, name in enumerate(names))))
    assert [(cue.speaker, cue.text) for cue in cues] == [(names[0], "Note: 0"), (names[1], "Note: 1")]


@pytest.mark.parametrize("bodies", [("He said: go.", "She said: no."), ("So: we go", "One.", "So: we stay")])
def test_repeated_spoken_prefix_is_no_speaker(bodies):
    assert tuple(cue.text for cue in parse_cues(format_srt(*bodies))) == bodies


def test_cue_without_speech_is_skipped_and_is_no_error(write_audio, write_file, inspect_corpus):
    write_audio("c/talk.wav", 4)
    write_file("c/talk.srt", format_srt("[door slams]", "- ♪♪", "Ann Lee: Hello.", "(APPLAUSE)"))
    report = inspect_corpus("c")
    assert [(row["text"], row["speaker"]) for row in report.kept.values()] == [("Hello.", "Ann Lee")]
    assert [reject["faulty"] for reject in report.rejects] == [False] * 3


@pytest.mark.parametrize(
    ("bodies", "expected"),
    [
        (["a b", "a b\nc d"], ["a b", "c d"]),
        (["a b", "a b", "a b\nc d", "c d", "c d\nc d", "c d\ne"], ["a b", "c d", "c d", "e"]),
        (["a", "a\nb", "a\nb\nc", "b\nc\nd"], ["a", "b", "c", "d"]),
        (["a", "a b", "a b c"], ["a", "b", "c"]),
        (["今日は", "今日は雨", "今日は雨です"], ["今日は", "雨", "です"]),
        (["No.", "No.", "No."], ["No.", "No.", "No."]),
        (["Thank you", "Thank you so much"], ["Thank you", "Thank you so much"]),
    ],
)
def test_rolling_captions_give_each_line_once(bodies, expected):
    assert [cue.text for cue in parse_cues(format_srt(*bodies))] == expected


def test_cue_that_stays_on_screen_ends_where_the_next_starts():
    cues = parse_cues("0:00 --> 0:04\none\n\n0:02 --> 0:06\ntwo\n\n0:04 --> 0:07\nthree\n")
    assert [(cue.start_s, cue.end_s) for cue in cues] == [(0, 2), (2, 4), (4, 7)]


@pytest.mark.parametrize(
    ("timing", "expected"),
    [
        ("0:0:3.90 --> 0:0:5.940", (3.09, 5.94)),
        ("0:0:3,5 --> 0:1:5,100", (3.005, 65.1)),
        ("0:00:03.90 --> 0:00:05.94", (3.9, 5.94)),
        ("0:0:3.9 --> 0:0:5.045", (3.9, 5.045)),
    ],
)
def test_short_fractions_are_read_as_their_writer_means_them(timing, expected):
    [cue] = parse_cues(f"{timing}\nhello\n")
    assert (cue.start_s, cue.end_s) == pytest.approx(expected)


def test_ambiguous_fraction_and_oversized_cue_are_errors():
    assert "may be 009 or 900 milliseconds" in parse_cues("0:0:3.9 --> 0:0:5.941\nhello\n")[0].error
    assert "limit of 10,000" in parse_cues(format_srt("{" * 100_000))[0].error


def test_substation_dialogue_is_read():
    document = (
        "[Script Info]\nScriptType: v4.00+\n[Events]\n"
        "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
        "Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,a note\n"
        "Dialogue: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9\n"
        "Dialogue: 0,0:00:01.50,0:00:02.25,Default,Ann,0,0,0,,{\\i1}Yes,\\Nplease\n"
    )
    [cue] = parse_cues(document, "talk.ass")
    assert (cue.start_s, cue.end_s, cue.speaker, cue.text) == (1.5, 2.25, "Ann", "Yes, please")


@pytest.mark.parametrize(
    ("names", "lang", "expected"),
    [
        (["talk.transcript.vtt"], "en", "talk.transcript.vtt"),
        (["talk.final.v2.srt"], "en", "talk.final.v2.srt"),
        (["talk.de.srt", "talk.en.srt"], "en", "talk.en.srt"),
        (["talk.de.vtt", "talk.en.srt", "talk.srt"], "de", "talk.de.vtt"),
        (["talk.ger.srt", "talk.eng.sdh.srt"], "en", "talk.eng.sdh.srt"),
        (["talk.English.srt", "talk.German.srt"], "de", "talk.German.srt"),
        (["talk.en-AU.srt", "talk.en-GB.srt"], "en-GB", "talk.en-GB.srt"),
        (["talk.de.srt", "talk.srt"], "en", "talk.srt"),
    ],
)
def test_subtitles_are_paired_by_suffix_and_language(
    write_audio, write_file, inspect_corpus, names, lang, expected
):
    write_audio("c/talk.wav")
    for name in names:
        write_file(f"c/{name}", format_srt(name))
    for path in "c", "c/talk.wav":
        report = inspect_corpus(path, lang=lang)
        assert (list(report.get_column("text").values()), report.rejects) == ([expected], [])


def test_subtitles_in_another_language_are_not_a_transcript(write_audio, write_file, inspect_corpus):
    write_audio("c/talk.wav")
    subtitles = write_file("c/talk.de.srt", format_srt("Hallo"))
    report = inspect_corpus("c")
    assert not any(report.get_column("text").values()) and "set lang to de" in report.rejected["talk"]
    assert list(inspect_corpus(subtitles).get_column("lang").values()) == ["de"]


def test_unrelated_files_are_not_paired(write_audio, write_file, inspect_corpus, capsys):
    for name in "talk", "talk.b":
        write_audio(f"c/{name}.wav")
    for name in "talk.b.en.srt", "talk.part2.srt", "talk.chapters.vtt", "talk.notes.txt":
        write_file(f"c/{name}", format_srt(name))
    assert list(filter(None, inspect_corpus("c").get_column("text").values())) == ["talk.b.en.srt"]
    assert "Skipped 3 non-audio file(s)" in capsys.readouterr().err
    assert inspect_corpus("c/talk.wav").get_column("text") == {"talk": None}
