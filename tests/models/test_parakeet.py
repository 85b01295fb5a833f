import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import checkpoints
from checkpoints import make_audio
from sonant.decoding.strategy import DecodingStrategy
from sonant.errors import SonantError
from sonant.lm.language_model import LanguageModel
from sonant.lm.ngrams import estimate_kneser_ney
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.pretrained.loading import load_hub_model, load_pretrained, transfer_head_weights
from sonant.models.pretrained.requirements import load_pretrained_tokenizer, resolve_vocabulary
from sonant.models.serialization import build_model
from sonant.text.settings import TokenSettings

TEXT = "in the thin theatre a tin isn't there"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parakeet")
    checkpoints.write_parakeet(directory)
    return directory


@pytest.mark.parametrize(("bins", "has_bias"), [(80, True), (128, False)])
def test_log_probs_match_transformers(tmp_path, bins, has_bias):
    options = {"attention_bias": has_bias, "convolution_bias": has_bias, "scale_input": has_bias}
    reference = checkpoints.write_parakeet(tmp_path, num_mel_bins=bins, **options)
    model, extractor = load_hub_model(tmp_path), transformers.ParakeetFeatureExtractor(bins)
    for frames in 9, 128, 301:
        inputs = extractor(make_audio(frames).flatten().numpy(), sampling_rate=16000, return_tensors="pt")
        emissions = model.network(make_audio(frames), torch.tensor([frames]))
        count = reference._get_subsampling_output_length(torch.tensor(frames))
        assert emissions.lengths == count
        expected = reference(**inputs).logits.log_softmax(2)
        torch.testing.assert_close(emissions.tokens[:, :count], expected[:, :count], atol=1e-4, rtol=0)


def test_dropped_frames_are_equivalent_to_masked_frames(checkpoint):
    blocks, x = load_hub_model(checkpoint).network.encoder.blocks, torch.randn(1, 30, 32)
    kept = torch.arange(30) % 3 == 0
    hidden, _ = blocks.forward_layers(x, kept[None])
    dropped, _ = blocks.forward_layers(x[:, kept], kept[None, kept], positions=kept.nonzero().T)
    torch.testing.assert_close(dropped, hidden[:, kept], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["tiny", "nvidia/parakeet-ctc-0.6b"])
def test_vocabulary_encodes_like_the_checkpoint_tokenizer(checkpoint, name):
    try:
        files = CheckpointFiles(checkpoint if name == "tiny" else name)
    except SonantError:
        pytest.skip(f"{name} is unavailable")
    vocabulary = load_pretrained_tokenizer(files.source)
    reference = tokenizers.Tokenizer.from_file(str(files.find_file("tokenizer.json")))
    assert vocabulary.encode(TEXT) == reference.encode(TEXT).ids
    assert vocabulary.decode(vocabulary.encode(TEXT)) == TEXT
    assert vocabulary.blank_id == reference.token_to_id("<pad>") == len(vocabulary) - 1


def test_language_model_and_phrases_resolve_an_ambiguous_piece(checkpoint):
    tokens = load_pretrained_tokenizer(str(checkpoint))
    probabilities = np.full((4, len(tokens)), 1e-6)
    for frame, pieces in enumerate([{"▁the": 1}, {"<blank>": 1}, {"▁t": 1}, {"o": 0.55, "in": 0.45}]):
        probabilities[frame, [tokens.pieces.index(piece) for piece in pieces]] = list(pieces.values())
    log_probs, lm = (
        np.log(probabilities, dtype="f"),
        LanguageModel(estimate_kneser_ney([["the", "tin"]] * 9, 2)),
    )
    assert DecodingStrategy(tokens, 8)(log_probs).text == "the to"
    assert DecodingStrategy(tokens, 8, lm=lm).with_settings(method="beam")(log_probs).text == "the tin"
    assert DecodingStrategy.load(None, tokens, 8, phrases=["tin"])(log_probs).text == "the tin"


def test_a_few_uncovered_words_extend_the_head_without_changing_predictions(checkpoint, tmp_path):
    tokens = resolve_vocabulary(str(checkpoint), [f"{TEXT} théé [noise]"], TokenSettings())
    pretrained = load_hub_model(checkpoint)
    assert tokens.pieces == (*pretrained.tokens.pieces, "é", "▁[noise]")
    assert tokens.decode(tokens.encode("théé [noise]")) == "théé [noise]"
    tokens.save(tmp_path / "tokens")
    encoder, heads = load_pretrained(checkpoint)
    transfer_head_weights(model := build_model(encoder, tmp_path), heads)
    inputs = make_audio(200), torch.tensor([200])
    assert model.network(*inputs).tokens.argmax(2).equal(pretrained.network(*inputs).tokens.argmax(2))


def test_another_alphabet_gets_new_subwords(checkpoint):
    tokens = resolve_vocabulary(str(checkpoint), ["да нет да нет"], TokenSettings())
    assert len(tokens.encode("нет")) == 1


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("preprocessor_config.json", {"hop_length": 80}, "hop_length is 80"),
        ("preprocessor_config.json", {"preemphasis": None}, "preemphasis is None"),
        ("tokenizer.json", {"model": {"type": "WordPiece", "vocab": {}}}, "expected BPE or Unigram"),
        ("config.json", {"pad_token_id": 99}, "cannot use tokenizer.json"),
        ("config.json", {"model_type": "parakeet_tdt"}, "model_type is 'parakeet_tdt'"),
    ],
)
def test_unsupported_checkpoint_error_states_the_cause(tmp_path, name, changes, message):
    checkpoints.write_parakeet(tmp_path, num_hidden_layers=1)
    (tmp_path / name).write_text(json.dumps(CheckpointFiles(tmp_path).read_json(name) | changes))
    with pytest.raises(SonantError, match=message):
        load_hub_model(tmp_path)
