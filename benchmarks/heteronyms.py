"""Accuracy and speed of the heteronym resolvers, scored on the phones that `sonant.G2P` returns.

python benchmarks/heteronyms.py WikipediaHomographData/data/eval [--heteronyms builtin contextual pos]
"""

import argparse
import time
from pathlib import Path

from sonant.g2p.converter import G2P
from sonant.g2p.heteronyms.dataset import Example, extract_examples, read_records
from sonant.g2p.heteronyms.features import Occurrence
from sonant.g2p.heteronyms.pronunciations import PronunciationTable
from sonant.g2p.heteronyms.resolver import load_resolver


def load_examples(path: Path, pronunciations: PronunciationTable) -> list[Example]:
    """Unlike `extract_examples`, keeps the whole sentence around each span."""
    records = read_records([path], pronunciations)
    if skipped := extract_examples(records, pronunciations)[1]:
        raise SystemExit("\n".join(skipped))
    return [
        Example(Occurrence(record.sentence[:start], record.sentence[start:end], record.sentence[end:]), label)
        for record in records
        for start, end, label in record.spans
    ]


def compute_accuracy(g2p: G2P, examples: list[Example], pronunciations: PronunciationTable) -> float:
    lines = g2p.convert("".join(example.occurrence) for example in examples)
    correct = 0
    for (occurrence, label), words in zip(examples, lines, strict=True):
        phones = pronunciations.by_label[label].phones
        predicted = [word.phones for word in words if word.start <= len(occurrence.before) < word.end]
        correct += any(item[: len(phones)] == phones for item in predicted)  # Ignores a possessive suffix.
    return 100 * correct / len(examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--heteronyms", nargs="+", default=["builtin"])
    parser.add_argument("--style", nargs="+", choices=["written", "bare"], default=["written", "bare"])
    arguments = parser.parse_args()
    for kind in arguments.heteronyms:
        start = time.process_time()
        resolver = load_resolver(kind)
        print(f"{kind}: loads in {time.process_time() - start:.2f} s of CPU")
        written = load_examples(arguments.data, resolver.pronunciations)
        start = time.process_time()
        resolver.predict([example.occurrence for example in written[:200]])
        print(f"  {len(written[:200]) / (time.process_time() - start):,.0f} heteronyms/s")
        g2p = G2P(heteronyms=kind)
        for style in arguments.style:
            examples = (
                written if style == "written" else [example.to_transcript_style() for example in written]
            )
            accuracy = compute_accuracy(g2p, examples, resolver.pronunciations)
            print(f"  {style}: {accuracy:.2f}% of {len(examples)}")


if __name__ == "__main__":
    main()
