"""w2v-BERT 2.0, MMS adapters, pickled weights and fairseq conversions."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoints
from checkpoints import TOKENS, make_audio
from sonant import Recognizer
from sonant.errors import SonantError
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.pretrained.loading import load_hub_model
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY

KEPT_IDS = [0, *range(3, len(TOKENS))]  # without BOS and EOS
MMS_TOKENS = {
    "eng": TOKENS,
    "deu": [*TOKENS[:5], "ä", "ß"],
    "srp-script_latin": TOKENS[:8],
    "srp-script_cyrillic": [*TOKENS[:5], "ж"],
}


def compute_log_probs(model, frames=51):
    emissions = model.network(make_audio(frames), torch.tensor([frames]))
    return emissions.tokens[:, : emissions.lengths]


@pytest.mark.parametrize("adapter_layers", [0, 1, 2])
def test_w2v_bert_matches_transformers(tmp_path, adapter_layers):
    adapter = {"add_adapter": True, "num_adapter_layers": adapter_layers} if adapter_layers else {}
    reference, model = checkpoints.write_w2v_bert(tmp_path, **adapter), load_hub_model(tmp_path)
    extractor = transformers.SeamlessM4TFeatureExtractor.from_pretrained(tmp_path)
    for frames in 18, 202:
        inputs = extractor(make_audio(frames).flatten().numpy(), sampling_rate=16000, return_tensors="pt")
        expected = reference(**inputs).logits[..., KEPT_IDS].log_softmax(2)
        torch.testing.assert_close(compute_log_probs(model, frames), expected, atol=5e-4, rtol=0)


@pytest.fixture(scope="module")
def mms(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mms")
    model = checkpoints.write_checkpoint(directory, "wav2vec2-large", adapter_attn_dim=4)
    for language in list(MMS_TOKENS)[1:3]:
        adapter = {
            name: torch.randn(len(MMS_TOKENS[language]) if "lm_head" in name else len(x), *x.shape[1:]) / 4
            for name, x in model._get_adapters().items()
        }
        if language == "deu":
            save_file(adapter, directory / f"adapter.{language}.safetensors")
        else:
            torch.save(adapter, directory / f"adapter.{language}.bin")
    ids = {name: {token: i for i, token in enumerate(tokens)} for name, tokens in MMS_TOKENS.items()}
    (directory / "vocab.json").write_text(json.dumps(ids))
    (directory / "tokenizer_config.json").write_text('{"target_lang": "eng"}')
    return directory


@pytest.mark.parametrize(
    ("language", "key"), [(None, "eng"), ("de-AT", "deu"), ("srp-script_latin", "srp-script_latin")]
)
def test_language_selects_the_mms_adapter_and_vocabulary(mms, language, key):
    reference = transformers.Wav2Vec2ForCTC.from_pretrained(mms)
    if key != "eng":
        reference.load_adapter(key)
    extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(mms)
    inputs = extractor(make_audio(51).flatten().numpy(), sampling_rate=16000, return_tensors="pt")
    expected = reference(**inputs).logits[..., KEPT_IDS[: len(MMS_TOKENS[key]) - 2]].log_softmax(2)
    model = Recognizer.load(mms, language=language).model
    assert model.tokens.pieces[-1] == MMS_TOKENS[key][-1].lower()
    torch.testing.assert_close(compute_log_probs(model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("language", "message"),
    [("fr", "no adapters for the language fr"), ("sr", "2 adapters"), ("srp-script_cyrillic", "has neither")],
)
def test_missing_or_ambiguous_mms_language_is_reported(mms, language, message):
    with pytest.raises(SonantError, match=message):
        load_hub_model(mms, language)


@pytest.mark.parametrize(("shard", "is_zip"), [("1GB", True), ("1GB", False), ("20KB", True)])
def test_pickled_weights_load_like_safetensors(tmp_path, shard, is_zip):
    def rename(text):
        return text.replace("model", "pytorch_model").replace(".safetensors", ".bin")

    checkpoints.write_checkpoint(tmp_path, shard=shard)
    expected = compute_log_probs(load_hub_model(tmp_path))
    for path in list(tmp_path.glob("model*")):
        if path.suffix == ".json":
            (tmp_path / rename(path.name)).write_text(rename(path.read_text()))
        else:
            torch.save(load_file(path), tmp_path / rename(path.name), _use_new_zipfile_serialization=is_zip)
        path.unlink()
    torch.testing.assert_close(compute_log_probs(load_hub_model(tmp_path)), expected)


@pytest.mark.parametrize(
    ("content", "message"), [({"path": Path("a")}, "other than tensors"), ([1], "not a state dict")]
)
def test_pickle_with_other_objects_is_rejected_unless_safetensors_exist(tmp_path, content, message):
    checkpoints.write_checkpoint(tmp_path)
    torch.save(content, tmp_path / "pytorch_model.bin")
    assert len(load_hub_model(tmp_path).tokens) == len(KEPT_IDS)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SonantError, match=message):
        load_hub_model(tmp_path)


@pytest.mark.parametrize("blank_token", ["<s>", "<pad>"])
@pytest.mark.parametrize("tokens", [TOKENS, ["<s>", "<pad>", *TOKENS[2:]]])
def test_blank_is_the_special_token_that_the_model_predicts(tmp_path, tokens, blank_token):
    reference = checkpoints.write_checkpoint(tmp_path, tokens=tokens)
    reference.lm_head.bias.data[tokens.index(blank_token)] += 15
    reference.save_pretrained(tmp_path)
    model = load_hub_model(tmp_path)
    assert (compute_log_probs(model).argmax(2) == model.tokens.blank_id).all()


def test_published_model_with_bos_as_blank_gives_the_same_text(tmp_path):
    name, speech = "facebook/wav2vec2-base-960h", DEMO_DIRECTORY / "test/linda-00.opus"
    try:
        files = CheckpointFiles(name)
    except SonantError:
        pytest.skip(f"{name} is unavailable")
    for path in files.get_weight_paths()[0].parent.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "vocab.json").unlink()
    (tmp_path / "vocab.json").write_text(json.dumps(files.read_json("vocab.json") | {"<s>": 0, "<pad>": 1}))
    converted, original = (
        Recognizer.load(x, precision="float32").transcribe(speech) for x in (tmp_path, name)
    )
    assert converted.text == original.text != ""
