import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from sonant.errors import SonantError
from sonant.g2p.converter import G2P
from sonant.g2p.heteronyms.features import TAGS, Occurrence
from sonant.g2p.heteronyms.model import BUNDLED_MODEL_DIRECTORY, load_model
from sonant.g2p.heteronyms.resolver import load_resolver
from sonant_pipelines.commands.heteronyms import app

TEST_SET = Path(__file__).with_name("everyday.tsv")
SEWER_PRONUNCIATIONS = (
    "homograph\twordid\tpronunciation\nsewer\tsewer_drain\t'suːɚ\nsewer\tsewer_tailor\t'soʊɚ\n"
)
SEWER_SENTENCES = """wordid\tsentence
sewer_drain\tThe sewer is blocked
sewer_drain\tRats live in the sewer under the street
sewer_drain\tWaste water flows into the sewer
sewer_drain\tA sewer pipe burst
sewer_tailor\tShe is a skilled sewer of quilts
sewer_tailor\tThe sewer threaded her needle
sewer_tailor\tA good sewer can stitch a dress in a day
sewer_tailor\tEvery sewer needs cloth and thread
"""


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def train_arguments(tmp_path):
    """The `train` arguments that add the heteronym "sewer"."""
    (tmp_path / "readings.tsv").write_text(SEWER_PRONUNCIATIONS, encoding="utf-8")
    (tmp_path / "train.tsv").write_text(SEWER_SENTENCES, encoding="utf-8")
    return tmp_path / "train.tsv", "--readings", tmp_path / "readings.tsv", "--out", tmp_path / "model"


def test_training_a_new_word_leaves_other_words_unchanged(train_arguments, tmp_path):
    run_command("train", *train_arguments)
    g2p = G2P(heteronym_model=tmp_path / "model")
    assert g2p("The sewer mended the dress with a needle")[1].phones == ("S", "OW1", "ER0")
    assert g2p("The sewer flooded the street with water")[1].phones == ("S", "UW1", "ER0")
    assert run_command("evaluate", TEST_SET, "--json", "--model", tmp_path / "model") == run_command(
        "evaluate", TEST_SET, "--json"
    )


def test_examples_override_bundled_weights(tmp_path):
    lines = ["The bass was wonderful", "We want more bass", "That is a fine bass", "I like the bass here"]
    (tmp_path / "fish.tsv").write_text(
        "wordid\tsentence\n" + "".join(f"bass_corp\t{line}\n" for line in lines)
    )
    assert json.loads(run_command("evaluate", tmp_path / "fish.tsv", "--json"))["accuracy"] < 100
    run_command("train", tmp_path / "fish.tsv", "--out", tmp_path / "model")
    assert run_command("evaluate", tmp_path / "fish.tsv", "--model", tmp_path / "model").startswith(
        "accuracy 100.00%"
    )


def test_head_is_trained_on_custom_encoder(train_arguments, tmp_path):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(SEWER_SENTENCES.lower().split()))]
    torch.manual_seed(0)
    config = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    BertModel(BertConfig(vocab_size=len(words), initializer_range=0.5, **config)).save_pretrained(
        tmp_path / "encoder"
    )
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "encoder")
    run_command(
        "train", *train_arguments, "--encoder", tmp_path / "encoder", "--cache", tmp_path / "cache.db"
    )
    resolver = load_resolver("contextual", tmp_path / "model")
    assert resolver.head.weights.shape == (len(resolver.pronunciations), 64)
    assert resolver.head.weights[-1].any()
    output = run_command(
        "evaluate", tmp_path / "train.tsv", "--heteronyms", "contextual", "--model", tmp_path / "model"
    )
    assert output.startswith("accuracy 100.00%")


def test_training_rejects_non_empty_output_directory(train_arguments, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/readings.tsv").write_text("mine")
    with pytest.raises(SonantError, match="not an empty directory"):
        run_command("train", *train_arguments)
    assert (tmp_path / "model/readings.tsv").read_text() == "mine"


def test_predictions_stay_aligned_with_input_lines(sonant, tmp_path):
    rows = [
        '{"id": 1, "text": "I will read", "start_end": [7, 11]}',
        "{broken",
        '{"id": 3, "text": "They live to walk in the wind", "start_end": [[25, 29], [13, 17], [5, 9]]}',
    ]
    (tmp_path / "rows.json").write_text("\n".join(rows))
    result = sonant("heteronyms", "predict", tmp_path / "rows.json", "--text-field", "text")
    first, second, third = map(json.loads, result.stdout.splitlines())
    assert (first["id"], first["pred_phones"], first["skipped"]) == (1, [["R", "IY1", "D"]], None)
    assert "not a JSON object" in second["skipped"]
    assert third["pred_word_id"] == ["wind_nou", None, "live_vrb"]
    assert third["pred_text"] == "They [live_vrb] to walk in the [wind_nou]"
    assert "rows.json:2" in result.stderr
    assert "rows.json:3: 'walk'" in result.stderr


def test_evaluation_counts_skipped_records(tmp_path):
    rows = [
        "wordid\tsentence",
        "read_present\tI will read",
        "read_past\tWe can read",
        "read_past\tno such word",
    ]
    (tmp_path / "rows.tsv").write_text("\n".join(rows))
    assert run_command("evaluate", tmp_path / "rows.tsv") == "accuracy 50.00% (1 wrong of 2, 1 skipped)\n"


def test_pickled_weights_are_rejected(tmp_path):
    directory = shutil.copytree(BUNDLED_MODEL_DIRECTORY, tmp_path / "model")
    np.savez(directory / "builtin.npz", weights=np.array([{}], object))
    with pytest.raises(SonantError, match="cannot read the weights"):
        load_model(directory)


def test_directory_without_model_is_rejected(tmp_path):
    with pytest.raises(SonantError, match="not a model directory from"):
        load_resolver("builtin", tmp_path)


def test_context_network_is_pretrained_on_plain_text(tmp_path):
    try:
        load_resolver("pos")
        load_resolver("contextual")
    except SonantError:
        pytest.skip("needs NLTK's tagger data and the hub")
    rows = (BUNDLED_MODEL_DIRECTORY / "everyday.tsv").read_text(encoding="utf-8").splitlines()
    (tmp_path / "text.txt").write_text("\n".join(row.split("\t")[1] for row in rows[1:]), encoding="utf-8")
    (tmp_path / "train.tsv").write_text(
        "\n".join([rows[0], *(row for row in rows if row.startswith("use_"))])
    )
    (tmp_path / "more.txt").write_text("We will record it\nThe record stands\nNothing here\n")
    texts = ("--text", tmp_path / "text.txt", "--unlabelled", tmp_path / "more.txt")
    run_command("train", tmp_path / "train.tsv", *texts, "--out", tmp_path / "model")
    network = load_model(tmp_path / "model").network
    before_noun, before_verb = network.extract_features(
        [Occurrence("We saw the ", "x", ""), Occurrence("We will ", "x", " it")]
    ).tag_probs
    assert (TAGS[before_noun.argmax()], TAGS[before_verb.argmax()]) == ("NN", "VB")
