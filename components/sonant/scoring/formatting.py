"""F1 of sentence ends, commas and capitals in formatted text, against written references."""

from collections import Counter
from collections.abc import Callable, Iterable

from rapidfuzz.distance import Levenshtein

from sonant.text.formatting.annotation import AnnotatedWord, Punctuation, annotate_text
from sonant.text.normalizer import Normalizer

_CRITERIA: dict[str, Callable[[AnnotatedWord], bool]] = {
    "sentence_end_f1": lambda word: word.ends_sentence,
    "comma_f1": lambda word: word.punctuation == Punctuation.COMMA,
    "capital_f1": lambda word: word.is_capitalized,
}


def compute_formatting_scores(texts: Iterable[tuple[str, str, Normalizer]]) -> dict[str, float]:
    """Pool F1, from 0 to 1, over (reference, hypothesis, normaliser) triples.

    Words are aligned by edit distance, so the mark of a deleted or inserted word is an error. A score is
    omitted if the references have no instance of it.
    """
    counts: Counter[tuple[str, str]] = Counter()
    for reference_text, hypothesis_text, normalizer in texts:
        reference, hypothesis = (
            annotate_text(text, normalizer) for text in (reference_text, hypothesis_text)
        )
        opcodes = Levenshtein.opcodes([word.word for word in reference], [word.word for word in hypothesis])
        pairs = [
            pair
            for op in opcodes
            if op.tag in ("equal", "replace")
            for pair in zip(
                reference[op.src_start : op.src_end], hypothesis[op.dest_start : op.dest_end], strict=True
            )
        ]
        for name, is_positive in _CRITERIA.items():
            counts[name, "reference"] += sum(map(is_positive, reference))
            counts[name, "hypothesis"] += sum(map(is_positive, hypothesis))
            counts[name, "both"] += sum(all(map(is_positive, pair)) for pair in pairs)
    return {
        name: round(2 * counts[name, "both"] / (counts[name, "reference"] + counts[name, "hypothesis"]), 3)
        for name in _CRITERIA
        if counts[name, "reference"]
    }
