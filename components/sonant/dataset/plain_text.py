"""Normalises all of a corpus's plain text for the language model, in blocks and on all cores."""

from functools import cache, partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sonant.corpus.tables import iter_plain_text
from sonant.text.languages import is_translation
from sonant.text.settings import TextSettings
from sonant.text.word_cache import get_cached_normalizer
from sonant.utils.parallel import stream_map

_INPUT_COLUMNS = ["lang", "text", "source_lang", "source_text"]

_SCHEMA = pa.schema({"source": pa.string(), "text": pa.string()})


def normalize_plain_text(input_path: Path, output_path: Path, settings: TextSettings) -> int:
    """Write the `source` and normalised `text` of each line, and return the line count."""
    blocks = (table for _, table in iter_plain_text(input_path, _INPUT_COLUMNS))
    with pq.ParquetWriter(output_path, _SCHEMA) as writer:
        for table in stream_map(partial(_normalize_block, settings), blocks, "Normalising text blocks"):
            writer.write_table(table)
    return pq.read_metadata(output_path).num_rows


def _normalize_block(settings: TextSettings, table: pa.Table) -> pa.Table:
    """Of a sentence pair, the LM models the spoken side."""
    rows = zip(*(table[name].to_pylist() for name in _INPUT_COLUMNS), strict=True)
    normalizers = cache(lambda lang: get_cached_normalizer(lang, settings))
    texts = [
        normalizers(source_lang)(source_text or "")
        if is_translation(source_lang, lang)
        else normalizers(lang)(text)
        for lang, text, source_lang, source_text in rows
    ]
    return pa.table([table["source"], texts], schema=_SCHEMA)
