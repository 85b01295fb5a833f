"""Tiny random Hugging Face checkpoints, written by transformers itself."""

import json
import string

import tokenizers
import torch
import transformers

FAMILIES = {
    "wav2vec2": ("Wav2Vec2", {}),
    "wav2vec2-large": (
        "Wav2Vec2",
        {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
    ),
    "hubert": ("Hubert", {"feat_proj_layer_norm": False, "num_conv_pos_embeddings": 15, "conv_bias": True}),
    "hubert-large": ("Hubert", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
    "wavlm": ("WavLM", {"num_buckets": 16, "max_bucket_distance": 40}),
    "wavlm-large": ("WavLM", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
    "data2vec": ("Data2VecAudio", {"num_conv_pos_embeddings": 3}),
}
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
TINY_LAYERS = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
TINY_CONFIG = TINY_LAYERS | {
    "conv_dim": (8, 12, 12, 12, 12, 12, 16),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}


def write_checkpoint(
    directory, family="wav2vec2", head=True, tokens=TOKENS, normalize=True, shard="1GB", **overrides
):
    """Save a checkpoint to `directory`, and return the transformers model as a reference."""
    name, variant = FAMILIES[family]
    config = getattr(transformers, f"{name}Config")(
        vocab_size=len(tokens), **TINY_CONFIG | variant | overrides
    )
    model_class = getattr(transformers, name + ("ForCTC" if head else "Model"))
    model = _save_random_model(model_class, config, directory, shard)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize).save_pretrained(directory)
    if head:
        _write_vocabulary(directory, tokens)
    return model


PARAKEET_PIECES = ["<unk>", "▁t", "he", "▁the", "in", "▁a", "▁", *string.ascii_lowercase, "'"]
PARAKEET_MERGES = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "n"), ("▁", "a")]


def write_parakeet(directory, **overrides):
    config = transformers.ParakeetCTCConfig(
        encoder_config=TINY_LAYERS | {"subsampling_conv_channels": 4} | overrides,
        vocab_size=len(PARAKEET_PIECES) + 1,
        pad_token_id=len(PARAKEET_PIECES),
    )
    model = _save_random_model(transformers.ParakeetForCTC, config, directory)
    ids = {piece: index for index, piece in enumerate(PARAKEET_PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, PARAKEET_MERGES, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(["<unk>", "<pad>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    return model


def write_w2v_bert(directory, **overrides):
    config = transformers.Wav2Vec2BertConfig(vocab_size=len(TOKENS), **TINY_LAYERS | overrides)
    model = _save_random_model(transformers.Wav2Vec2BertForCTC, config, directory)
    transformers.SeamlessM4TFeatureExtractor().save_pretrained(directory)
    _write_vocabulary(directory, TOKENS)
    return model


def write_whisper_encoder(directory, **overrides):
    """A Whisper checkpoint with a minimal decoder and no tokenizer."""
    sizes = {"d_model": 32, "encoder_layers": 4, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "vocab_size": 8}
    special_ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(**sizes | decoder | special_ids | overrides)
    return _save_random_model(transformers.WhisperForConditionalGeneration, config, directory)


def make_audio(frames, batch=1):
    """Return stored waveform features, [batch, frames, 160]."""
    return 0.1 * torch.randn(batch, frames, 160, generator=torch.Generator().manual_seed(frames)) + 0.02


def _save_random_model(model_class, config, directory, shard="1GB"):
    torch.manual_seed(0)
    model = model_class(config).eval()
    for tensor in model.state_dict().values():  # the default norm weights and biases would hide bugs
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(directory, max_shard_size=shard)
    return model


def _write_vocabulary(directory, tokens):
    (directory / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
