"""Mandarin polyphone accuracy on the CPP dataset, scored on the phones that `sonant.G2P` returns.

python benchmarks/polyphones.py CPP_DIRECTORY [--split dev]
"""

import argparse
import time
from pathlib import Path
from typing import Any

from g2pM import G2pM
from pypinyin import Style, lazy_pinyin

from sonant import G2P

_POLYPHONE_MARKER = "▁"


def predict_sonant(lines: list[str], offsets: list[int]) -> list[str]:
    return [
        "".join(phone for word in words if word.start <= offset < word.end for phone in word.phones)
        for words, offset in zip(G2P("zh").convert(lines), offsets, strict=True)
    ]


def predict_g2pm(lines: list[str], offsets: list[int]) -> list[str]:
    model = G2pM()
    return [model(line, char_split=True)[offset] for line, offset in zip(lines, offsets, strict=True)]


def _split_characters(text: str) -> Any:
    """pypinyin's fallback for non-Han text: one item per character, which preserves offsets."""
    return list(text)


def predict_pypinyin(lines: list[str], offsets: list[int]) -> list[str]:
    return [
        lazy_pinyin(line, Style.TONE3, errors=_split_characters, neutral_tone_with_five=True)[offset]
        for line, offset in zip(lines, offsets, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the CPP dataset, which contains data/test.sent")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    arguments = parser.parse_args()
    marked, labels = (
        (arguments.directory / "data" / f"{arguments.split}.{suffix}").read_text("utf-8").splitlines()
        for suffix in ("sent", "lb")
    )
    lines, offsets = (
        [line.replace(_POLYPHONE_MARKER, "") for line in marked],
        [line.index(_POLYPHONE_MARKER) for line in marked],
    )

    print(f"CPP {arguments.split}: {len(lines):,} sentences")
    for name, predict in {
        "sonant": predict_sonant,
        "g2pM": predict_g2pm,
        "pypinyin": predict_pypinyin,
    }.items():
        start = time.process_time()
        predictions = predict(lines, offsets)
        speed = sum(map(len, lines)) / (time.process_time() - start)
        correct = sum(
            prediction.replace("u:", "v") == label.replace("u:", "v")
            for prediction, label in zip(predictions, labels, strict=True)
        )
        print(f"{name:10}{100 * correct / len(lines):6.2f}% correct {speed:10,.0f} characters/s")


if __name__ == "__main__":
    main()
