"""Accuracy and per-record predictions of a heteronym resolver."""

from collections.abc import Iterator, Sequence
from typing import Any

from sonant.g2p.heteronyms.base import Resolver
from sonant.g2p.heteronyms.dataset import Example, Record, Span, get_unknown_word_error


def evaluate_resolver(resolver: Resolver, examples: Sequence[Example]) -> dict[str, Any]:
    """A prediction is correct if its phones equal those of the label."""
    predicted = resolver.predict([item.occurrence for item in examples])
    mistakes = [
        {"text": "{}[{}]{}".format(*occurrence), "word_id": label, "pred_word_id": pronunciation.label}
        for (occurrence, label), pronunciation in zip(examples, predicted, strict=True)
        if pronunciation.phones != resolver.pronunciations.by_label[label].phones
    ]
    return {
        "accuracy": round(100 * (1 - len(mistakes) / len(examples)), 2),
        "examples": len(examples),
        "mistakes": mistakes,
    }


def predict_records(resolver: Resolver, records: Sequence[Record]) -> Iterator[dict[str, Any]]:
    """Yields each record's input fields, plus a prediction or None for each span."""
    occurrence_lists = [record.get_occurrences() for record in records]
    predicted = iter(
        resolver.predict(
            [item for items in occurrence_lists for item in items if item.word in resolver.words]
        )
    )
    for record, occurrences in zip(records, occurrence_lists, strict=True):
        pronunciations = [next(predicted) if item.word in resolver.words else None for item in occurrences]
        labels = [item and item.label for item in pronunciations]
        errors = [
            record.error,
            *(get_unknown_word_error(item.word, resolver.pronunciations) for item in occurrences),
        ]
        yield record.fields | {
            "pred_word_id": labels,
            "pred_phones": [item and list(item.phones) for item in pronunciations],
            "pred_text": _replace_spans(record.sentence, record.spans, labels),
            "place": record.location,
            "skipped": "; ".join(filter(None, errors)) or None,
        }


def _replace_spans(sentence: str, spans: Sequence[Span], labels: Sequence[str | None]) -> str:
    """Replaces each span with `[label]`, as in NeMo's output."""
    span_labels = {(span.start, span.end): label for span, label in zip(spans, labels, strict=True) if label}
    for (start, end), label in sorted(span_labels.items(), reverse=True):
        sentence = f"{sentence[:start]}[{label}]{sentence[end:]}"
    return sentence
