"""Prints the unlabelled training text of the bundled heteronym model, from openly licensed NLTK corpora."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

import nltk
from nltk.corpus import masc_tagged, wordnet


def iter_sentences() -> Iterator[str]:
    # NLTK's FrameNet reader takes minutes to build annotations that are not needed here.
    for path in sorted(Path(nltk.data.find("corpora/framenet_v17/lu").path).glob("*.xml")):
        yield from map(html.unescape, re.findall("<text>(.*)</text>", path.read_text(encoding="utf-8")))
    yield from map(" ".join, masc_tagged.sents())
    for synset in wordnet.all_synsets():
        yield from synset.examples()


def detokenize(sentence: str) -> str:
    sentence = re.sub(r"``? ?| ?''", '"', sentence)
    return re.sub(r" (?=n't\b|'(?:[sdm]|ll|re|ve)\b|[,.;:!?)])|(?<=\() ", "", sentence).strip()


for line in dict.fromkeys(map(detokenize, iter_sentences())):
    print(line)
