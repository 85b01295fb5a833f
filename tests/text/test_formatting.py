import random
import shutil
import string
import subprocess
import sys

import numpy as np
import pytest
import torch

from sonant.errors import SonantError
from sonant.lm import formatting
from sonant.scoring.formatting import compute_formatting_scores
from sonant.text import english_abbreviations, english_numbers
from sonant.text.english_words import MONTHS, spell_cardinal, to_ordinal
from sonant.text.formatting import training, training_data
from sonant.text.formatting.annotation import Punctuation, annotate_text
from sonant.text.formatting.encoder import WINDOW_WORDS, WordEncoder
from sonant.text.formatting.formatter import Formatter
from sonant.text.formatting.network import EncoderBranch, TaggerNetwork
from sonant.text.formatting.tagger import Tagger, TaggerConfig
from sonant.text.formatting.training import train_tagger
from sonant.text.formatting.training_data import TextLine, build_passages
from sonant.text.normalizer import Normalizer, normalize

SENTENCES = [
    "Well, Anna works at NASA.",
    "Did Boris buy an iPhone?",
    "The train left Paris, and nobody cried.",
]


def make_lines(texts, source="text", lang="en"):
    return [TextLine(source, lang, text) for text in texts * 30]


@pytest.fixture(scope="module")
def tagger():
    return train_tagger(build_passages(make_lines(SENTENCES)), 1)


class RandomTagger(Tagger):
    """Puts capitals and marks anywhere, to provoke readings such as `St.` and `No. 25`."""

    def __init__(self, seed):
        forms = {word: word.upper() for word in ("ii", "iv", "km", "us")}
        super().__init__(TaggerConfig(languages=["en"], vocabulary=[], forms=forms, marks={}), {})
        self.generator = np.random.default_rng(seed)

    def compute_logits(self, words):
        logits = self.generator.normal(size=(len(words), 5)) + np.array([2, 0, 0, -1, 0])
        return logits[:, :4], logits[:, 4]


@pytest.mark.parametrize(
    "expected",
    [
        "It cost $25 on May 3rd.",
        "I paid $1,250.05 and €3 on Monday.",
        "They raised $2.5 million in 1984.",
        "On March 1st, 2024 it rose 3.5%.",
        "Come at 3:30 or at 11:05 PM.",
        "The 21st of May was in the 1960s.",
        "Call 555-123-4567 for 12,000 people.",
        "Ask Mr. Smith about the 22nd time.",
        "One of the first two weighed 20 pounds.",
        "You may first march 20 miles.",
        "A 30 second delay.",
        "It has one hundred and five pages.",
        "Count one two three.",
        "It rose 5 to 10% and costs $20-30.",
        "Come from 9:30 to 10:15 AM or at 14:30.",
        "The train is the 6:45 in the morning.",
        "On 42nd street in August 1914.",
        "We left on June the 3rd and came back in May.",
        "Mr. and Mrs. Smith read Monday's paper.",
        "Hey mister can you help.",
        "It is five dollars fifty.",
        "It fell point five percent.",
        "At one point two men came.",
        "About twenty or thirty thousand came.",
        "Take a tenth of it.",
        "It was May 3rd two thousand twenty four.",
        "Count one two three four five six seven.",
        "Twenty five dollars million.",
        "[noise] Hello.",
        "",
    ],
)
def test_english_rules(expected):
    assert Formatter().format_text(normalize(expected)) == expected


def test_english_rules_require_english_as_the_main_language():
    lines = make_lines(["Ten pies i ten kot.", "Czy to ten dom?"], lang="pl") + make_lines(["Thank you."])
    formatter = Formatter(train_tagger(build_passages(lines), 1))
    assert formatter.format_text("ten pies i ten kot") == "Ten pies i ten kot."


def test_normalizing_the_output_gives_the_input():
    triggers = [
        word
        for rules in (english_abbreviations, english_numbers)
        for rule in rules.RULES
        for word in rule.triggers
    ]
    others = (
        "and point oh a p m the of at in to dollars cents percent o'clock henry chapter people [noise] café"
    )
    groups = [
        sorted({word for word in triggers if word.isalpha()}),
        [*others.split(), *MONTHS, "mister", "km", "com"],
        [spell_cardinal(value) for value in (*range(32), 100, 1500, 2005, 10**6)],
        [to_ordinal(spell_cardinal(value)) for value in range(1, 32)] + others.split(),
    ]
    generator, formatter, digit_count = random.Random(0), Formatter(RandomTagger(0)), 0
    for _ in range(600):
        spoken = normalize(" ".join(generator.choice(generator.choice(groups)) for _ in range(14)))
        output = formatter.format_text(spoken)
        assert normalize(output) == spoken, output
        assert output != spoken
        digit_count += any(map(str.isdigit, output))
    assert digit_count > 200


def test_tagger_learns_marks_and_case_and_survives_storage(tagger, tmp_path):
    tagger.save(tmp_path)
    expected = " ".join(reversed(SENTENCES))
    assert Formatter(Tagger.load(tmp_path)).format_text(normalize(expected)) == expected
    script = (
        "import pathlib, sys; from sonant.text.formatting.formatter import Formatter, Tagger; "
        "Formatter(Tagger.load(pathlib.Path(sys.argv[1]))).format_text('a'); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("name", ["formatting.json", "weights.safetensors"])
def test_damaged_tagger_is_an_error(tagger, tmp_path, name):
    assert Tagger.load(tmp_path) is None
    tagger.save(tmp_path)
    (tmp_path / "formatting" / name).write_text("{}")
    with pytest.raises(SonantError, match="formatting is damaged"):
        Tagger.load(tmp_path)


def test_numpy_inference_matches_torch():
    torch.manual_seed(0)
    words = ["<unknown>", *"abcde"]
    network = TaggerNetwork(np.arange(12).reshape(6, 2), np.eye(6, dtype=np.float32)).eval()
    config = TaggerConfig(languages=["en"], vocabulary=words, forms={}, marks={})
    tagger = Tagger(config, network.export_weights() | {"case_bias": np.zeros(6)})
    actual = np.column_stack(tagger.compute_logits([*"edaz"]))
    np.testing.assert_allclose(actual, network(torch.tensor([[5, 4, 1, 0]]))[0].detach(), atol=1e-3)


@pytest.fixture
def encoder_directory(tmp_path, monkeypatch):
    """A tiny random BERT checkpoint replaces the default one."""
    import transformers

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "'", "train", "##ing", *string.ascii_lowercase]
    pieces += [f"##{letter}" for letter in string.ascii_lowercase]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(pieces), initializer_range=0.2, **sizes)
    transformers.BertModel(config).save_pretrained(directory := tmp_path / "bert")
    (directory / "vocab.txt").write_text("\n".join(pieces))
    monkeypatch.setattr(formatting, "ENCODER_NAME", str(directory))
    monkeypatch.setattr(formatting, "ENCODER_LAYER_COUNT", 2)
    monkeypatch.setattr(formatting, "MIN_ENCODER_WORDS", 400)
    monkeypatch.setattr(formatting, "_load_english_vectors", lambda: None)
    return directory


def test_numpy_encoder_matches_transformers(encoder_directory):
    from transformers import AutoTokenizer

    words, pretrained = ["training", "don't", "café", "天", "a"], formatting._load_english_encoder()
    branch = EncoderBranch(pretrained, words)
    encoder = WordEncoder(pretrained.config, branch.export_weights())
    expected_ids = AutoTokenizer.from_pretrained(encoder_directory)(words, add_special_tokens=False).input_ids
    assert list(map(encoder.split_word, words)) == expected_ids

    ids = torch.randint(len(words), (3 * WINDOW_WORDS,))
    actual = encoder.encode_words([words[index] for index in ids])
    first, last = branch(torch.stack([ids[:WINDOW_WORDS], ids[-WINDOW_WORDS:]])).detach()
    assert len(actual) == len(ids)
    np.testing.assert_allclose(actual[:40], first[:40], atol=0.01)
    np.testing.assert_allclose(actual[-10:], last[-10:], atol=0.01)


def test_stored_encoder_does_not_need_its_checkpoint(encoder_directory, tmp_path):
    formatting.train_formatting_tagger(make_lines(SENTENCES), 1).save(tmp_path)
    shutil.rmtree(encoder_directory)
    tagger, expected = Tagger.load(tmp_path), " ".join(SENTENCES * 8)
    assert (tagger.config.format_version, tagger.config.encoder.layer_count) == (2, 2)
    assert Formatter(tagger).format_text(normalize(expected)) == expected


def test_encoder_requires_enough_english_and_a_readable_checkpoint(encoder_directory, monkeypatch, capsys):
    monkeypatch.setattr(training, "_MIN_STEPS", 1)
    english = make_lines(SENTENCES)
    for lines in english[:60], english + make_lines(SENTENCES * 2, lang="de"):
        assert formatting.train_formatting_tagger(lines, 1).config.encoder is None
    assert formatting.train_formatting_tagger(english, 1, use_encoder=False).config.encoder is None
    (encoder_directory / "model.safetensors").write_text("truncated")
    assert formatting.train_formatting_tagger(english, 1).config.encoder is None
    assert "without a pretrained encoder" in "".join(capsys.readouterr())


def test_tagger_with_an_encoder_is_retrained_only_if_its_inputs_change(
    encoder_directory, tmp_path, monkeypatch
):
    def has_encoder(lines, epochs=1, code_version="1"):
        tagger = formatting.load_or_train_tagger(lines, epochs, True, tmp_path / "cache", code_version)
        return bool(tagger.config.encoder)

    monkeypatch.setattr(training, "_MIN_STEPS", 1)
    assert has_encoder(lines := make_lines(SENTENCES))
    (encoder_directory / "model.safetensors").write_text("truncated")  # training now gives no encoder
    assert not has_encoder(lines[1:])
    assert not has_encoder(lines, epochs=2)
    assert not has_encoder(lines, code_version="2")
    assert has_encoder([*lines, TextLine("calls", "en", "A TRANSCRIPT WITHOUT PUNCTUATION")])


def test_chinese_uses_its_own_marks():
    passages = build_passages(make_lines(["今天下雨，我们不去。", "你好吗？"], lang="zh"))
    assert (
        Formatter(train_tagger(passages, 1)).format_text("你好吗今天下雨我们不去")
        == "你好吗？今天下雨，我们不去。"
    )


def test_only_written_sources_are_learned_from():
    lines = make_lines([text.upper() for text in SENTENCES], "capitals")
    lines += make_lines([normalize(text) for text in SENTENCES], "normalised")
    assert build_passages(lines) == []
    lines += make_lines(["Anna left Paris"], "unpunctuated")
    assert train_tagger(build_passages(lines), 1) is None
    lines += make_lines(["yes, anna left."], "lower case")
    assert {(item.is_punctuated, item.is_cased) for item in build_passages(lines)} == {
        (False, True),
        (True, False),
    }


def test_large_text_is_sampled_throughout(monkeypatch):
    monkeypatch.setattr(training_data, "MAX_TRAINING_CHARACTERS", 4000)
    lines = [TextLine("text", "en", text) for text in ["It is first."] * 1000 + ["It is last."] * 1000]
    words = [word.word for passage in build_passages(lines) for word in passage.words]
    assert {"first", "last"} <= set(words)
    assert len(" ".join(words)) <= 4000


def test_abbreviation_period_is_not_a_sentence_end():
    words = annotate_text("Mr. Fox came; why?", Normalizer())
    assert [(word.form, word.punctuation) for word in words] == [
        ("Mister", Punctuation.NONE),
        ("Fox", Punctuation.NONE),
        ("came", Punctuation.COMMA),
        ("why", Punctuation.QUESTION),
    ]


def test_scores_align_words():
    texts = [
        ("Yes, Anna came. She paid $25.", "Well, yes, anna came she paid twenty five dollars.", Normalizer())
    ]
    assert compute_formatting_scores(texts) == {"sentence_end_f1": 0.667, "comma_f1": 0.667, "capital_f1": 0}
