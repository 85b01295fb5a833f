"""A synthetic task: each recording maps to a few numbers, in the language that the tag selects."""

import contextlib
import json

import pytest

import tiny
from sonant import Recognizer
from sonant.errors import SonantError
from sonant.models.serialization import save_encoder
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.workflows.finetune import finetune
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from sonant_pipelines.stages import featurize, ingest, label

TRANSLATIONS = {
    "de": ["eins zwei", "drei", "zwei vier eins", "vier drei"],
    "fr": ["un deux", "trois", "deux quatre un", "quatre trois"],
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory, sources = tmp_path_factory.mktemp("translation"), []
    for split in "train", "dev", "test":
        entries = [
            json.loads(line) for line in (DEMO_DIRECTORY / f"{split}.jsonl").read_text().splitlines()[:4]
        ]
        lines = ["id\taudio\tn_frames\ttgt_text\tsrc_text\tsrc_lang\ttgt_lang"] + [
            f"{split}{index}{lang}\t{DEMO_DIRECTORY / entry['audio_filepath']}\t0\t"
            f"{texts[index]}\t{entry['text']}\ten\t{lang}"
            for index, entry in enumerate(entries)
            for lang, texts in TRANSLATIONS.items()
        ]
        (directory / f"{split}.tsv").write_text("\n".join(lines))
        sources.append({"path": directory / f"{split}.tsv", "split": split})
    with contextlib.chdir(directory):
        for stage in ingest, label, featurize:
            stage.run(Params(ingest={"sources": sources}, label={"targets": {"kind": "word"}}))
    save_encoder(tiny.make_encoder(dropout=0), directory / layout.ENCODER)
    return directory


def train_model(project, output, **decoder):
    settings = FinetuneSettings(
        steps=100,
        learning_rate=0.01,
        validations=1,
        augment=tiny.NO_AUGMENTATION,
        heads={"decoder": {"width": 32, "dropout": 0} | decoder},
    )
    paths = {"encoder": layout.ENCODER, "features": layout.FEATURES, "labels": layout.LABELS}
    with contextlib.chdir(project):
        finetune(tiny.make_context(), **paths, output=output, settings=settings, seed=0)


@pytest.mark.parametrize("tags", ["prefix", "start"])
def test_tag_selects_target_language(project, tmp_path, tags):
    train_model(project, tmp_path, layers=1, tags=tags)
    audio = [line.split("\t")[1] for line in (project / "train.tsv").read_text().splitlines()[1::2]]
    for lang, texts in TRANSLATIONS.items():
        assert [result.text for result in Recognizer.load(tmp_path, language=lang).transcribe(audio)] == texts


@pytest.mark.parametrize(("layers", "message"), [(0, "need a decoder"), (1, "needs language tags")])
def test_translation_without_decoder_or_tags_is_rejected(project, tmp_path, layers, message):
    with pytest.raises(SonantError, match=message):
        train_model(project, tmp_path, layers=layers)
