import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from checkpoints import make_audio
from sonant.dataset.collation import pad_features
from sonant.decoding.generation import GenerationRequest
from sonant.decoding.whisper_search import WhisperSearch
from sonant.errors import SonantError
from sonant.models.pretrained.loading import load_hub_model
from sonant.models.serialization import load_model, save_model
from sonant.models.whisper.encoder import WINDOW_POSITIONS, compute_group_sizes
from whisper_checkpoints import make_tokenizer_backend, write_whisper

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whisper")
    return directory, write_whisper(directory)


@torch.no_grad()
def compute_logits(model, utterances, tokens):
    cache = model.network.encode(*pad_features(utterances, CPU))
    decoder = model.network.decoder
    return decoder.compute_logits(decoder(tokens.expand(len(utterances), -1), cache).hidden)


def compute_reference_features(features):
    extractor = transformers.WhisperFeatureExtractor()
    return extractor(features.ravel(), sampling_rate=16000, return_tensors="pt").input_features


@pytest.mark.parametrize("frame_count", [131, 2990])
@torch.no_grad()
def test_unpooled_logits_match_transformers(checkpoint, frame_count):
    model, features = load_hub_model(checkpoint[0]), make_audio(frame_count)[0].numpy()
    model.network.encoder.disable_pooling()
    tokens = torch.tensor([model.tokens.make_prefix("de") + model.tokens.encode("Ja.")])
    expected = checkpoint[1](compute_reference_features(features), decoder_input_ids=tokens).logits
    torch.testing.assert_close(compute_logits(model, [features], tokens), expected, atol=2e-3, rtol=0)


def test_pooling_is_exact_for_equal_padding_frames_and_invariant_to_the_batch(checkpoint):
    model, tokens = load_hub_model(checkpoint[0]), torch.tensor([[3, 4, 5]])
    utterances = [make_audio(frame_count)[0].numpy() for frame_count in (37, 420, 3000)]
    together = compute_logits(model, utterances, tokens)
    separate = torch.cat([compute_logits(model, [features], tokens) for features in utterances])
    torch.testing.assert_close(together, separate, atol=1e-3, rtol=0)

    encoder = model.network.encoder
    _, valid = encoder.pre_encode(*pad_features(utterances, CPU))
    assert valid.sum(1).tolist() == [136, 328, WINDOW_POSITIONS]
    assert compute_group_sizes(valid).sum(1).tolist() == [WINDOW_POSITIONS] * 3
    encoder.embed_positions.weight.data = torch.zeros_like(encoder.embed_positions.weight)
    pooled = compute_logits(model, utterances[:2], tokens)
    encoder.disable_pooling()
    torch.testing.assert_close(pooled, compute_logits(model, utterances[:2], tokens), atol=1e-3, rtol=0)


def test_batched_cached_search_matches_uncached_greedy_decoding(checkpoint):
    model = load_hub_model(checkpoint[0])
    utterances, search = [make_audio(count)[0].numpy() for count in (9, 40, 22)], WhisperSearch(model)
    request = GenerationRequest(prompt=tuple(model.tokens.encode("Ann")))
    generations = search.generate(*pad_features(utterances, CPU), request)
    assert len({len(generation.tokens) for generation in generations}) > 1
    for features, generation in zip(utterances, generations, strict=True):
        language = max(generation.language_probabilities, key=generation.language_probabilities.get)
        prefix = model.tokens.make_prefix(language, request.prompt)
        logits = compute_logits(model, [features], torch.tensor([prefix + generation.tokens]))
        logits = logits[0, len(prefix) - 1 : -1, : model.tokens.end_id + 1] + search.logit_bias
        logits[0] += search.first_logit_bias
        probabilities, expected = logits.softmax(1).max(1)
        assert generation.tokens == expected.tolist()
        np.testing.assert_allclose(generation.probabilities, probabilities, atol=1e-3)
        assert len(generation.starts_s) == len(expected) + 1
        assert (np.diff(generation.starts_s) >= 0).all() and generation.starts_s[-1] <= len(features) / 100


def test_beam_search_is_invariant_to_the_batch_and_matches_uncached_probabilities(checkpoint):
    model = load_hub_model(checkpoint[0])
    utterances, search = [make_audio(count)[0].numpy() for count in (9, 40, 22)], WhisperSearch(model)
    greedy, generations = (
        search.generate(*pad_features(utterances, CPU), GenerationRequest("en", beam_size=size))
        for size in (1, 3)
    )
    assert [x.tokens for x in greedy] != [x.tokens for x in generations]
    for features, generation in zip(utterances, generations, strict=True):
        [alone] = search.generate(*pad_features([features], CPU), GenerationRequest("en", beam_size=3))
        assert (alone.tokens, alone.starts_s.tolist()) == (generation.tokens, generation.starts_s.tolist())
        prefix = model.tokens.make_prefix("en")
        logits = compute_logits(model, [features], torch.tensor([prefix + generation.tokens]))
        logits = logits[0, len(prefix) - 1 : -1, : model.tokens.end_id + 1] + search.logit_bias
        logits[0] += search.first_logit_bias
        expected = logits.softmax(1)[range(len(logits)), generation.tokens]
        np.testing.assert_allclose(generation.probabilities, expected, atol=1e-3)


def test_model_directory_round_trip(checkpoint, tmp_path):
    model, features, tokens = load_hub_model(checkpoint[0]), make_audio(50).numpy(), torch.tensor([[3, 4]])
    save_model(model, tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.tokens.pieces == model.tokens.pieces and loaded.network.config == model.network.config
    assert compute_logits(loaded, features, tokens).equal(compute_logits(model, features, tokens))


def test_tokenizer_without_tokenizer_json_encodes_control_tokens_as_text(checkpoint, tmp_path):
    shutil.copytree(checkpoint[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(SonantError, match=r"neither tokenizer\.json"):
        load_hub_model(tmp_path)
    backend = make_tokenizer_backend()
    backend.model.save(str(tmp_path))
    added = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    tokens, text = load_hub_model(tmp_path).tokens, "Größe <|endoftext|> 你好"
    assert tokens.pieces == load_hub_model(checkpoint[0]).tokens.pieces
    assert max(ids := tokens.encode(text)) < tokens.end_id and tokens.decode(ids) == text
    assert [tokens.find_language_tag(code, True) for code in ("en-GB", "jv", "iba")] == ["en", "jw", None]
