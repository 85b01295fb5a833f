"""Scores any recogniser on stored features, to compare a trained model with its pretrained start."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.strategy import DecodingStrategy
from sonant.inference.quantization import convert_precision
from sonant.inference.recognizer import Recognizer
from sonant.models.asr_model import AsrModel, AsrNetwork
from sonant.scoring.error_rates import build_error_table, to_percent
from sonant.text.normalizer import normalize
from sonant.text.settings import TextSettings
from sonant.training.freezing import CachedEncoder
from sonant.utils.console import create_progress_bar

MIN_WORD_COVERAGE = 0.5


class DevScore(NamedTuple):
    """Ordered by word errors, then character errors."""

    word_errors: int
    character_errors: int
    wer: float


def can_transcribe(model: AsrModel, utterances: LabeledDataset) -> bool:
    """Whether a CTC model can spell most words of `utterances`, or an encoder-decoder has their languages."""
    tokens, table = model.tokens, utterances.table[utterances.table["transcribed"]]
    if table.empty:
        return False
    if not model.network.token_head:
        return all(tokens.find_language_tag(lang, is_multilingual=True) for lang in table["lang"].unique())

    def is_covered(texts: Iterable[str]) -> bool:
        words = " ".join(texts).split()
        covered_count = sum(tokens.unknown_id not in tokens.encode(word) for word in words)
        return covered_count > MIN_WORD_COVERAGE * len(words)

    # The labels keep case and punctuation if `label.text.cleaners` omits those cleaners.
    return is_covered(table["text"]) or is_covered(map(normalize, table["text"], table["lang"]))


def prepare_inference(network: AsrNetwork, frozen_layers: int, cache_root: Path) -> None:
    """Convert `network` to inference precision. On a CPU, it shares training's cache of `frozen_layers`."""
    speech_layer_count = len(network.eval().encoder.blocks.layers) - network.settings.text_layers
    if network.device.type == "cpu" and 0 < frozen_layers <= speech_layer_count:
        network.encoder = CachedEncoder(network.encoder, frozen_layers, cache_root)
    convert_precision(network, "auto")


def create_start_recognizer(model: AsrModel) -> Recognizer:
    """The recogniser of `start_wer`: no language model, and no translation. Whisper uses beam search."""
    strategy = DecodingStrategy.from_model(model, method="greedy") if model.network.token_head else None
    return Recognizer(model, strategy)


def transcribe_dataset(recognizer: Recognizer, utterances: LabeledDataset, text: TextSettings) -> pd.Series:
    """Return the normalised hypotheses, indexed like `utterances.table`; null where it has no transcript."""
    table = utterances.table.assign(clip=utterances.get_audio_ids())
    hypotheses = pd.Series(None, table.index, object)
    with create_progress_bar() as bar:
        for lang, group in table[table["transcribed"]].groupby("lang"):
            clips, engine = group.drop_duplicates("clip"), recognizer.engine.with_language(str(lang))
            transcripts = engine.transcribe_streams([utterances.store[index]] for index in clips["row"])
            tracked = bar.track(transcripts, len(clips), description="Decoding")
            texts = [normalize(transcript.text, str(lang), text) for transcript in tracked]
            hypotheses[group.index] = group["clip"].map(dict(zip(clips["clip"], texts, strict=True)))
    return hypotheses


def score_dataset(recognizer: Recognizer, utterances: LabeledDataset, text: TextSettings) -> DevScore:
    hypotheses = transcribe_dataset(recognizer, utterances, text).dropna()
    totals = build_error_table(utterances.table["text"][hypotheses.index], hypotheses, text.symbols).sum()
    errors = int(totals["errors"])
    return DevScore(errors, int(totals["character_errors"]), to_percent(errors, int(totals["words"])))
