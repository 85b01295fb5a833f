"""A tiny random Whisper checkpoint with a byte-level tokenizer, written by transformers itself."""

import tokenizers
import torch
import transformers

LANGUAGES = ("en", "zh", "de", "jw")
CONTROL_TOKENS = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe"),
        *("startoflm", "startofprev", "nocaptions", "notimestamps"),
    )
]


def make_tokenizer_backend(is_multilingual=True):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = alphabet + [""] * is_multilingual  # CTranslate2 tells a multilingual model by its empty token
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(CONTROL_TOKENS)
    return backend


def write_whisper(directory, is_multilingual=True):
    """Save a checkpoint to `directory`, and return the transformers model as a reference."""
    backend = make_tokenizer_backend(is_multilingual)
    end_id = backend.token_to_id("<|endoftext|>")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        d_model=32,
        vocab_size=backend.get_vocab_size() + 1501,
        decoder_start_token_id=end_id + 1,
        begin_suppress_tokens=None,
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end_id),
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # the default norm weights and biases would hide bugs
            parameter += 0.2 * torch.randn_like(parameter)
        model.model.decoder.embed_positions.weight *= 8  # otherwise it repeats one token
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=is_multilingual, suppress_tokens=[backend.token_to_id("(")]
    )
    model.save_pretrained(directory)
    backend.save(str(directory / "tokenizer.json"))
    return model
