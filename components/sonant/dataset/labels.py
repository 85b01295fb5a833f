"""Builds training labels, vocabularies and a summary from a corpus's text table."""

import functools
import itertools
import json
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from sonant.dataset.label_summary import PronunciationCounts, compute_phone_coverage, compute_token_coverage
from sonant.dataset.settings import LabelSettings
from sonant.g2p.converter import G2P, has_g2p
from sonant.g2p.phoneme_labels import build_phone_vocabulary, format_phone_label
from sonant.text.languages import SYMBOL_PATTERN, is_translation
from sonant.text.normalizer import NORMALIZER_NAME, NORMALIZER_VERSION
from sonant.text.settings import TextSettings, TokenSettings
from sonant.text.tokenizers import build_vocabulary
from sonant.text.vocabulary import Tokenizer
from sonant.text.word_cache import get_cached_normalizer
from sonant.utils.console import create_progress_bar
from sonant.utils.splits import SPLITS, get_split_path, reset_directory

LABELS_FILE = "labels.parquet"

_G2P_BATCH_SIZE = 2000

_INVENTORY_CHARACTERS = 50_000

_DIGIT = re.compile(r"(?<!\S)\d")

VocabularyBuilder = Callable[[list[str], TokenSettings, Sequence[str]], Tokenizer]


class _TextColumns(NamedTuple):
    """One side of the text table: the source transcripts or the decoder targets."""

    langs: list[str]
    raw_texts: list[str]
    texts: list[str]  # normalised

    def select_texts(self, rows: list[int]) -> list[str]:
        return [self.texts[row] for row in rows]


def write_labels(
    text_table: Path,
    output_directory: Path,
    settings: LabelSettings,
    build: VocabularyBuilder = build_vocabulary,
    phonemize_text: bool = True,
    build_targets: VocabularyBuilder = build_vocabulary,
) -> dict[str, Any]:
    """Writes `labels.parquet`, the vocabularies and `summary.json`, and returns the summary.

    `build` builds the transcript vocabulary, and `build_targets` that of translations.
    Without `phonemize_text`, unpaired lines get no phones.
    """
    table = pq.read_table(text_table)
    splits = table["split"].to_pylist()
    train_rows = [row for row, split in enumerate(splits) if split == "train"]
    target, source, translated = _normalize_texts(table, settings.text)
    transcribed = [bool(text) or row not in translated for row, text in enumerate(source.texts)]

    # The CTC head needs a vocabulary even if the training split has only translations.
    has_transcripts = any(transcribed[row] for row in train_rows)
    symbols = settings.text.symbols
    texts = (source if has_transcripts else target).select_texts(train_rows)
    if not train_rows:  # a teacher will supply the labels; dev provides only their alphabet
        dev_texts = (text for text, split in zip(source.texts, splits, strict=True) if split == "dev")
        texts = sorted(set("".join(dev_texts)) - {" "})
    tokens = build(texts, settings.tokens, symbols)
    targets = None
    if translated:
        targets = build_targets(target.select_texts(train_rows), settings.targets, symbols)
    paired = table["paired"].to_pylist()
    phone_labels, pronunciations = phonemize_lines(
        source.raw_texts if phonemize_text else _thin_unpaired_lines(source.raw_texts, paired),
        source.langs,
        settings,
    )
    phones = build_phone_vocabulary((phone_labels[row] for row in train_rows), settings.phones)
    if not phonemize_text:
        phone_labels = [label * is_paired for label, is_paired in zip(phone_labels, paired, strict=True)]

    token_labels = _encode_texts(source.texts, tokens)
    columns = {name: table[name] for name in ("id", "source", "split", "paired")} | {
        "transcribed": transcribed,
        "lang": source.langs,
        "text": source.texts,
        "written_text": [_remove_symbols(text, symbols) for text in source.raw_texts],
        "tokens": token_labels,
        "phones": _encode_texts(phone_labels, phones),
        "target_lang": target.langs,
        "target_text": target.texts,
        "target_tokens": _encode_texts(target.texts, targets) if targets else token_labels,
    }
    summary = {
        "normalizer": NORMALIZER_NAME,
        "normalizer_version": NORMALIZER_VERSION,
        "cleaners": list(settings.text.cleaners),
        "lines": len(table),
        "lines_without_words": sum(
            bool(line.strip()) and not text for line, text in zip(target.raw_texts, target.texts, strict=True)
        ),
        "lines_with_digits": sum(bool(_DIGIT.search(text)) for text in source.texts),
        "tokens": compute_token_coverage(source.texts, tokens),
        "phones": compute_phone_coverage(phone_labels, phones),
        "g2p": pronunciations.get_summary(),
    }
    tokens.save(output_directory / "tokens")
    phones.save(output_directory / "phones")
    shutil.rmtree(output_directory / "targets", ignore_errors=True)
    if targets:
        targets.save(output_directory / "targets")
        counts = {"translations": len(translated), "untranscribed": transcribed.count(False)}
        summary["targets"] = {**compute_token_coverage(target.texts, targets), **counts}
    write_label_table(pa.table(columns), output_directory)
    (output_directory / "summary.json").write_text(
        json.dumps(summary, indent=2, ensure_ascii=False) + "\n", "utf-8"
    )
    return summary


def write_label_table(table: pa.Table, directory: Path) -> None:
    """Write one file per split, after the vocabularies.

    Each file stores the vocabularies' digest, so a stage that depends on it also depends on them.
    """
    hasher = xxhash.xxh3_128()
    for name in "tokens", "phones", "targets":
        for file in sorted(directory.glob(f"{name}/*")):
            hasher.update(file.read_bytes())
    table = table.replace_schema_metadata({"vocabulary_digest": hasher.hexdigest()})
    reset_directory(directory / LABELS_FILE)
    for split in SPLITS:
        rows = table.filter(pc.field("split") == split).combine_chunks()
        pq.write_table(rows, get_split_path(directory / LABELS_FILE, split))


def _normalize_texts(table: pa.Table, settings: TextSettings) -> tuple[_TextColumns, _TextColumns, set[int]]:
    """Return the target and source columns, and the indices of translation rows, where the two differ."""
    normalizer = functools.cache(lambda lang: get_cached_normalizer(lang, settings))
    langs, raw_texts = table["lang"].to_pylist(), [text or "" for text in table["text"].to_pylist()]
    target = _TextColumns(
        langs, raw_texts, [normalizer(lang)(text) for lang, text in zip(langs, raw_texts, strict=True)]
    )
    source, translated = _TextColumns(*map(list, target)), set()
    source_columns = zip(table["source_lang"].to_pylist(), table["source_text"].to_pylist(), strict=True)
    for row, (lang, text) in enumerate(source_columns):
        if is_translation(lang, langs[row]):
            translated.add(row)
            source.langs[row], source.raw_texts[row] = lang, text or ""
            source.texts[row] = normalizer(lang)(text or "")
    return target, source, translated


def _thin_unpaired_lines(lines: list[str], paired: list[bool]) -> list[str]:
    """Empty all but a few unpaired lines, which complete the phone inventory for the LM's lexicon."""
    size = sum(len(line) for line, is_paired in zip(lines, paired, strict=True) if not is_paired)
    step = size // _INVENTORY_CHARACTERS + 1
    # The index among unpaired lines, so that the selection does not depend on the other rows.
    indices = itertools.count()
    return [
        line if is_paired or next(indices) % step == 0 else ""
        for line, is_paired in zip(lines, paired, strict=True)
    ]


def phonemize_lines(
    lines: list[str], langs: list[str], settings: LabelSettings
) -> tuple[list[str], PronunciationCounts]:
    """`lines` are not normalised: G2P needs case and punctuation for heteronyms and acronyms."""
    labels, pronunciations = [""] * len(lines), PronunciationCounts()
    with create_progress_bar() as bar:
        task = bar.add_task("Phonemizing", total=len(lines))
        for lang in sorted(set(langs)):
            if not has_g2p(lang):
                pronunciations.unsupported_languages.append(lang)
                if settings.phones.file:  # a fixed inventory would not have the characters
                    continue
            g2p = G2P(
                lang, punctuation=True, symbols=settings.text.symbols, characters=True, **dict(settings.g2p)
            )
            rows = [row for row, row_lang in enumerate(langs) if row_lang == lang]
            for start in range(0, len(rows), _G2P_BATCH_SIZE):
                batch = rows[start : start + _G2P_BATCH_SIZE]
                for row, words in zip(batch, g2p.convert([lines[row] for row in batch]), strict=True):
                    labels[row] = format_phone_label(words, settings.phones)
                    pronunciations.counts.update([(word.text, word.phones, word.source) for word in words])
                bar.advance(task, len(batch))
    return labels, pronunciations


def _remove_symbols(text: str, symbols: Sequence[str]) -> str:
    """Keep case and punctuation, but no non-linguistic symbol such as `[noise]`."""
    return " ".join(word for word in re.sub(SYMBOL_PATTERN, " ", text).split() if word not in symbols)


def _encode_texts(texts: Sequence[str], vocabulary: Tokenizer) -> pa.Array:
    return pa.array(map(vocabulary.encode, texts), pa.list_(pa.int32()))
