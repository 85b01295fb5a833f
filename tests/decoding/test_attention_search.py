import numpy as np
import pytest
import torch

from sonant.decoding.strategy import DecodingStrategy
from sonant.errors import SonantError
from sonant.models.settings import DecoderSettings
from sonant.models.transformer_decoder import TransformerDecoder
from sonant.text.settings import TokenSettings
from sonant.text.tokenizers import build_vocabulary

TEXTS = {"en": ["a cat", "the dog"], "fr": ["un chat", "le chien"]}
TOKENS = build_vocabulary([*TEXTS["en"], *TEXTS["fr"]], TokenSettings(kind="char"))
HIDDEN = np.random.default_rng(0).normal(size=(2, 16, 8)).astype("float32")


def make_decoder(tags):
    torch.manual_seed(0)
    return TransformerDecoder(
        DecoderSettings(layers=1, width=32, dropout=0, tags=tags), 8, len(TOKENS), tuple(TEXTS)
    ).eval()


@pytest.fixture(scope="module", params=["prefix", "start"])
def decoder(request):
    """A decoder overfitted to the two utterances, in both languages."""
    decoder = make_decoder(request.param)
    sequences = [
        [*decoder.get_prompt(lang), *TOKENS.encode(t), decoder.eos_id] for lang in TEXTS for t in TEXTS[lang]
    ]
    token_ids = torch.tensor([ids + [decoder.eos_id] * (12 - len(ids)) for ids in sequences])
    optimizer, memory = torch.optim.Adam(decoder.parameters(), 1e-2), torch.tensor(HIDDEN).repeat(2, 1, 1)
    for _ in range(70):
        predicted = decoder(token_ids[:, :-1], memory, torch.ones(4, 16, dtype=torch.bool))
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(predicted.transpose(1, 2), token_ids[:, 1:]).backward()
        optimizer.step()
    return decoder


def make_posteriors(text):
    path = [symbol for token in TOKENS.encode(text) for symbol in (token, 0)]
    return np.eye(len(TOKENS), dtype="float32")[[0] * (16 - len(path)) + path] + 1e-5


@pytest.mark.parametrize(("language", "expected"), [(None, "en"), ("fr", "fr"), ("fr-CA", "fr")])
def test_language_tag_selects_output_language(decoder, language, expected):
    strategy = DecodingStrategy.load(None, TOKENS, 4, decoder=decoder, targets=TOKENS, language=language)
    assert [strategy(np.log(make_posteriors("")), hidden).text for hidden in HIDDEN] == TEXTS[expected]


def test_unknown_language_is_rejected(decoder):
    with pytest.raises(SonantError, match="one of en, fr, not de"):
        DecodingStrategy.load(None, TOKENS, 4, decoder=decoder, targets=TOKENS, language="de")


def test_ctc_provides_timestamps_and_detects_silence(decoder):
    strategy = DecodingStrategy.load(None, TOKENS, 4, decoder=decoder, method="attention")
    words = strategy(np.log(make_posteriors("a cut")), HIDDEN[0]).words
    assert [(w.word, w.start_s, w.end_s) for w in words] == [("a", 0.24, 0.28), ("cat", 0.4, 0.6)]
    assert strategy(np.log(make_posteriors("")), HIDDEN[0]).text == ""


def test_rescoring_reranks_close_hypotheses(decoder):
    strategy = DecodingStrategy.load(None, TOKENS, 4, decoder=decoder, method="rescore")
    log_probs = np.log(0.3 * make_posteriors("a cat") + 0.7 * make_posteriors("a cut"))
    assert strategy.with_settings(method="beam")(log_probs).text == "a cut"
    assert strategy(log_probs, HIDDEN[0]).text == "a cat"


def test_generation_stops_at_max_length_and_suppresses_blanks_and_tags():
    decoder = make_decoder("prefix")
    with torch.no_grad():
        decoder.head.bias[[TOKENS.blank_id, -1, -2]] = 20
        decoder.head.bias[TOKENS.pieces.index("a")], decoder.head.bias[decoder.eos_id] = 10, -20
    strategy = DecodingStrategy.load(None, TOKENS, 4, decoder=decoder, targets=TOKENS)
    assert strategy(np.log(make_posteriors("")), HIDDEN[0]).text == "a" * 29
