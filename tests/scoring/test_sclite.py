"""Compares edit paths with those of NIST sclite."""

import random
import re
import shutil
import subprocess

import pytest

from sonant.scoring.edit_alignment import align_words

pytestmark = pytest.mark.skipif(not shutil.which("sctk"), reason="needs sctk")


@pytest.fixture
def sclite(tmp_path):
    def run_sclite(references, hypotheses):
        for name, texts in {"ref": references, "hyp": hypotheses}.items():
            lines = (f"{' '.join(tokens)} (s-{index:06})\n" for index, tokens in enumerate(texts))
            (tmp_path / name).write_text("".join(lines))
        command = "sctk sclite -r ref trn -h hyp trn -i spu_id -o sgml stdout -f 0"
        output = subprocess.check_output(command.split(), cwd=tmp_path, text=True)
        paths = re.findall(r"<PATH[^>]*>(.*?)</PATH>", output, re.DOTALL)
        return ["".join(step[:1] for step in path.strip().split(":")) for path in paths]

    return run_sclite


def sample_words(rng, count, vocabulary_size):
    return [f"w{rng.randrange(vocabulary_size)}" for _ in range(count)]


def inject_word_errors(rng, reference, error_rate, vocabulary_size):
    return [
        output
        for word in reference
        for output in (
            sample_words(rng, rng.choice([0, 1, 1, 2]), vocabulary_size)
            if rng.random() < error_rate
            else [word]
        )
    ]


def test_tie_breaking_matches_sclite_on_random_texts(sclite):
    rng = random.Random(0)
    references, hypotheses = (
        [sample_words(rng, rng.randrange(25), rng.randrange(2, 12)) for _ in range(1500)] for _ in range(2)
    )
    assert align_words(references, hypotheses) == sclite(references, hypotheses)


def test_chunked_alignment_of_long_lines_matches_sclite(sclite):
    rng, references, hypotheses = random.Random(0), [], []
    for error_rate, vocabulary_size in (0, 50), (0.1, 500), (0.3, 10), (0.7, 100), (1, 30):
        for length in 700, 5:
            references.append(sample_words(rng, length, vocabulary_size))
            hypotheses.append(inject_word_errors(rng, references[-1], error_rate, vocabulary_size))
    ref, hyp = references[2], hypotheses[2]
    references += [ref] * 4
    hypotheses += [hyp[:200] + hyp[450:], hyp[:300] + hyp[295:300] * 20 + hyp[300:], hyp[:3], []]
    assert align_words(references, hypotheses) == sclite(references, hypotheses)
