from sonant.scoring.error_rates import build_error_table, compute_pooled_rates


def compute_rates(*pairs):
    return compute_pooled_rates(build_error_table(*zip(*pairs, strict=True)))


def test_rates_are_pooled_over_words_not_averaged_over_utterances():
    nine = "a b c d e f g h i"
    assert compute_rates(("yes", "no"), (nine, nine))["wer"] == 10


def test_each_edit_operation_is_counted():
    result = compute_rates(("the cat sat", "the hat sat down"), ("on it", ""))
    assert [result[name] for name in ("words", "substitutions", "deletions", "insertions")] == [5, 1, 2, 1]
    assert (result["wer"], result["characters"], result["cer"]) == (80, 13, 69.23)


def test_spaces_are_not_characters_and_each_chinese_character_is_a_word():
    result = compute_rates(("今天 天气", "今天天汽"))
    assert (result["cer"], result["wer"]) == (25, 25)


def test_non_linguistic_symbols_are_not_scored():
    counts = build_error_table(["[noise] yes ++um++ no"], ["yes <laugh> no"], symbols=["++um++"])
    assert counts.loc[0, ["words", "errors", "character_errors"]].tolist() == [2, 0, 0]


def test_confidence_interval_matches_binomial():
    result = compute_rates(*[("a", "a")] * 320, *[("a", "b")] * 80)
    assert abs(result["wer_low"] - 16.1) < 0.6
    assert abs(result["wer_high"] - 23.9) < 0.6
