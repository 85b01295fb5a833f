"""Trains the formatting tagger, for English text from pretrained word vectors and a pretrained encoder."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from sonant.errors import SonantError
from sonant.g2p.heteronyms.model import BUNDLED_MODEL_DIRECTORY, load_model
from sonant.text.formatting.annotation import is_written_text
from sonant.text.formatting.encoder import EncoderConfig
from sonant.text.formatting.network import PretrainedEncoder
from sonant.text.formatting.tagger import Tagger
from sonant.text.formatting.training import WordVectors, train_tagger
from sonant.text.formatting.training_data import TextLine, build_passages, count_punctuated_words
from sonant.utils.atomic_write import write_text_atomic
from sonant.utils.console import log_message

ENCODER_NAME, ENCODER_LAYER_COUNT = "intfloat/e5-small-v2", 4
MIN_ENCODER_WORDS = 50_000
"""With fewer punctuated English words, the encoder is neither downloaded nor used."""


def train_formatting_tagger(
    lines: Iterable[TextLine], epochs: int, use_encoder: bool = True
) -> Tagger | None:
    """Return None if `lines` has too little punctuated text."""
    passages = build_passages(lines)
    word_counts = count_punctuated_words(passages)
    vectors = _load_english_vectors() if "en" in word_counts else None
    needs_encoder = use_encoder and word_counts["en"] >= max(MIN_ENCODER_WORDS, word_counts.total() / 2)
    return train_tagger(passages, epochs, vectors, _load_english_encoder() if needs_encoder else None)


def load_or_train_tagger(
    lines: Iterable[TextLine], epochs: int, use_encoder: bool, cache_directory: Path, code_version: str
) -> Tagger | None:
    """Reuse the last tagger if its inputs are unchanged.

    Only a tagger with an encoder is cached: any other trains quickly, and may be due to a failed download.
    """
    written = [line for line in lines if is_written_text(line.text)]
    key = xxhash.xxh3_128_hexdigest(json.dumps([written, epochs, use_encoder, code_version]).encode())
    if (completion_marker := cache_directory / key).exists():
        return Tagger.load(cache_directory)
    tagger = train_formatting_tagger(written, epochs, use_encoder)
    if tagger and tagger.config.encoder:
        shutil.rmtree(cache_directory, ignore_errors=True)
        tagger.save(cache_directory)
        write_text_atomic(completion_marker, "")
    return tagger


def _load_english_encoder() -> PretrainedEncoder | None:
    """Load the lowest layers, without dropout. Return None if the checkpoint is unavailable."""
    from sonant.g2p.heteronyms.text_encoder import load_text_model  # imports transformers

    try:
        tokenizer, model = load_text_model(
            ENCODER_NAME, num_hidden_layers=ENCODER_LAYER_COUNT, add_pooling_layer=False
        )
    except SonantError as error:
        log_message(
            f"Learning punctuation without a pretrained encoder, which is less accurate: {error}\n"
            "`dvc repro --force --single-item lm` tries again."
        )
        return None
    config = EncoderConfig(
        name=ENCODER_NAME,
        layer_count=ENCODER_LAYER_COUNT,
        head_count=model.config.num_attention_heads,
        pieces=tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))),
    )
    return PretrainedEncoder(config, model.eval(), model.get_input_embeddings().weight.detach())


def _load_english_vectors() -> WordVectors:
    network = load_model(BUNDLED_MODEL_DIRECTORY).network
    rows = {word: row for word, row in network.vocabulary.items() if word.replace("'", "").isalpha()}
    tables = [
        network.weights[name][list(rows.values())].astype(np.float32) for name in ("grammar", "meanings")
    ]
    return WordVectors(list(rows), np.hstack([table / table.std() for table in tables]))
