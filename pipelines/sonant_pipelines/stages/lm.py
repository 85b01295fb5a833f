"""The `lm` stage: estimates an n-gram LM from the training text, or loads an ARPA file.

It also trains the tagger that restores case and punctuation.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa

from sonant.corpus.tables import PLAIN_TEXT_FILE, iter_plain_text
from sonant.errors import SonantError
from sonant.lm.arpa import read_arpa, write_arpa
from sonant.lm.backoff import prune_model
from sonant.lm.estimation import estimate_language_model
from sonant.lm.language_model import LanguageModel, split_lm_words
from sonant.lm.lexicon import build_pronunciation_table
from sonant.lm.ngrams import NGramModel
from sonant.lm.settings import LanguageModelSettings
from sonant.text.formatting.training_data import TextLine
from sonant.text.normalizer import Normalizer
from sonant.text.settings import TextSettings
from sonant.text.vocabulary import load_vocabulary
from sonant.utils.console import log_message
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_module_code
from sonant_pipelines.project.params import Params

ARPA_PATH = layout.LANGUAGE_MODEL / "words.arpa"
_MIN_WORD_COVERAGE = 0.5


def run(params: Params) -> None:
    train_labels = _read_labels("train")
    if params.lm.file:
        ngrams = _load_external_lm(params.lm.file, train_labels, params.label.text)
        if params.lm.max_ngrams:
            ngrams = NGramModel(ngrams.words, prune_model(ngrams.trie, params.lm.max_ngrams))
    else:
        ngrams = _estimate_lm(train_labels, params.lm)
    languages = _list_languages(train_labels)
    texts = {lang: train_labels["text"][train_labels["lang"] == lang].tolist() for lang in languages}
    phones, label = load_vocabulary(layout.LABELS / "phones"), params.label
    pronunciations = build_pronunciation_table(
        ngrams.words, texts, phones, label.text, label.g2p, label.phones
    )
    LanguageModel(ngrams, pronunciations=pronunciations).save(layout.LANGUAGE_MODEL)
    if not params.lm.file:
        write_arpa(ngrams, ARPA_PATH)
    sizes = ", ".join(f"{count:,} {order}-grams" for order, count in enumerate(ngrams.counts, 1))
    log_message(f"The language model has {sizes}.")
    del ngrams
    _train_formatting(params)


def _list_languages(train_labels: pd.DataFrame) -> list[str]:
    """The most frequent first. Without training text, those of dev."""
    return list((train_labels if len(train_labels) else _read_labels("dev"))["lang"].value_counts().index)


def _read_labels(split: str) -> pd.DataFrame:
    labels = pd.read_parquet(
        layout.LABELS / "labels.parquet", columns=["text", "lang", "paired"], filters=[("split", "==", split)]
    )
    # A transcript is repeated for each of its translations.
    return labels.drop_duplicates() if (layout.LABELS / "targets").is_dir() else labels


def _estimate_lm(train_labels: pd.DataFrame, settings: LanguageModelSettings) -> NGramModel:
    def read_text() -> Iterator[tuple[str, pa.Array]]:
        for source, table in iter_plain_text(layout.LABELS / PLAIN_TEXT_FILE, ["text"]):
            yield source, table["text"].combine_chunks()

    transcripts, dev = (
        pa.array(labels["text"][labels["paired"]].tolist(), pa.string())
        for labels in (train_labels, _read_labels("dev"))
    )
    layout.LANGUAGE_MODEL.mkdir(parents=True, exist_ok=True)
    result = estimate_language_model(transcripts, read_text, dev, settings, layout.LANGUAGE_MODEL)
    if result.weights:
        log_message(
            f"Mixture weights: {', '.join(f'{name} {weight:.2f}' for name, weight in result.weights)}. Dev "
            f"perplexity: {result.dev_perplexity:,.1f}, and {result.unmixed_dev_perplexity:,.1f} unmixed."
        )
    if result.pruned_count:
        log_message(f"Pruned {result.pruned_count:,} n-grams; lm.max_ngrams sets the size.")
    return result.model


def _train_formatting(params: Params) -> None:
    """A model that translates, or whose labels keep case or punctuation, has no use for the tagger."""
    is_normalized = {"case", "punctuation"} <= set(params.label.text.cleaners)
    if not (params.lm.formatting_epochs and is_normalized) or (layout.LABELS / "targets").is_dir():
        return
    from sonant.lm import formatting  # imports torch, after the workers have ended

    rows = pd.read_parquet(
        layout.LABELS / "labels.parquet",
        columns=["source", "lang", "written_text"],
        filters=[("split", "==", "train")],
    )
    lines = map(TextLine._make, rows.itertuples(index=False))
    settings, code_version = params.lm, hash_module_code(formatting.__name__)
    if tagger := formatting.load_or_train_tagger(
        lines, settings.formatting_epochs, settings.formatting_encoder, layout.TAGGER_CACHE, code_version
    ):
        tagger.save(layout.LANGUAGE_MODEL)
        log_message("Learned case and punctuation, for `sonant transcribe --readable`.")
    else:
        log_message("The training text has too little punctuation to learn readable output from.")


def _load_external_lm(file: Path, train_labels: pd.DataFrame, settings: TextSettings) -> NGramModel:
    normalizer = Normalizer(_list_languages(train_labels)[0], settings)
    ngrams = read_arpa(file, normalizer.get_lookup_key if "case" in settings.cleaners else str)
    counts = Counter(word for text in train_labels["text"] for word in split_lm_words(text))
    coverage = sum(counts[word] for word in ngrams.words) / counts.total() if counts else 1
    if coverage < _MIN_WORD_COVERAGE:
        raise SonantError(
            f"{file} covers only {coverage:.0%} of the training text's words. lm.file must be a word-level "
            "LM in the same language, not a subword or phone LM."
        )
    log_message(f"{file} covers {coverage:.1%} of the training text's words.")
    return ngrams
