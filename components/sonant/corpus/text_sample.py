"""Draws a bounded sample of the plain text, for the tokenizer, the formatting tagger and the text tasks."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.tables import iter_plain_text, to_text_entries

_PASSAGE_BYTES = 4096  # consecutive lines stay together, since a sentence may span several


def sample_plain_text(path: Path, max_bytes: float) -> dict[str, list[ManifestEntry]]:
    """Returns evenly spaced passages by source, of about `max_bytes` in all.

    The sources get equal parts of `max_bytes`; what a small source does not need goes to the others.
    """
    sizes, offsets = Counter[str](), Counter[str]()
    for source, table in iter_plain_text(path, ["text"]):
        sizes[source] += pc.sum(pc.binary_length(table["text"])).as_py()
    fractions = {}
    for index, (source, size) in enumerate(reversed(sizes.most_common())):
        fractions[source] = min(1, max_bytes / (len(sizes) - index) / size)
        max_bytes -= fractions[source] * size
    sample: dict[str, list[ManifestEntry]] = {source: [] for source in sizes}
    for source, table in iter_plain_text(path):
        lengths = pc.binary_length(table["text"]).to_numpy().astype(np.int64)
        passages = (offsets[source] + lengths.cumsum() - lengths) // _PASSAGE_BYTES
        offsets[source] += int(lengths.sum())
        sample[source] += to_text_entries(table.filter(passages * fractions[source] % 1 < fractions[source]))
    return sample
