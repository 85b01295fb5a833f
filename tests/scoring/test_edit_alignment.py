from hypothesis import given
from hypothesis import strategies as st

from sonant.scoring.edit_alignment import align_words, get_aligned_pairs

texts = st.lists(st.sampled_from("abcd"), max_size=12)


def test_deletion_and_insertion_cost_less_than_two_substitutions():
    assert align_words([["a", "b"]], [["b", "c"]]) == ["DCI"]


def test_minimum_cost_alignment_can_exceed_levenshtein_distance():
    assert align_words([list("abcde")], [list("defgh")]) == ["DDDCCIII"]


@given(st.lists(st.tuples(texts, texts), max_size=8))
def test_path_reconstructs_both_texts_and_is_batch_invariant(batch):
    paths = align_words([reference for reference, _ in batch], [hypothesis for _, hypothesis in batch])
    for path, (reference, hypothesis) in zip(paths, batch, strict=True):
        pairs = get_aligned_pairs(path, reference, hypothesis)
        assert [pair.reference for pair in pairs if pair.operation != "I"] == reference
        assert [pair.hypothesis for pair in pairs if pair.operation != "D"] == hypothesis
        assert all((pair.operation == "C") == (pair.reference == pair.hypothesis) for pair in pairs)
        assert align_words([reference], [hypothesis]) == [path]


def test_very_long_lines_keep_every_word():
    words = [f"w{index}" for index in range(9000)]
    corrupted = [word if index % 2 else "x" for index, word in enumerate(words)]
    assert align_words([words, words, [], words], [words, [], words, corrupted]) == [
        "C" * 9000,
        "D" * 9000,
        "I" * 9000,
        "SC" * 4500,
    ]
