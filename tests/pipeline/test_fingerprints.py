import shutil

import pytest

from sonant_pipelines.project.fingerprints import find_transitive_imports, hash_paths


@pytest.mark.parametrize(
    ("module", "stages"),
    [
        ("sonant.text.normalizer", {"ingest", "label", "finetune", "evaluate"}),
        ("sonant.g2p.heteronyms.resolver", {"label"}),
        ("sonant.corpus.splitting", {"ingest"}),
        ("sonant.objectives.data2vec", {"pretrain"}),
        ("sonant.objectives.paired_tasks", {"finetune"}),
        ("sonant.training.optimizer", {"pretrain", "finetune"}),
        ("sonant.models.parakeet.encoder", {"pretrain", "finetune", "evaluate"}),
        (
            "sonant.models.parakeet.family",
            {"ingest", "label", "featurize", "pretrain", "finetune", "evaluate"},
        ),
        ("sonant.models.conv_attention.blocks", {"pretrain", "finetune", "evaluate"}),
    ],
)
def test_stage_fingerprints_cover_transitive_imports(module, stages):
    candidates = ["ingest", "label", "featurize", "pretrain", "finetune", "evaluate"]
    assert {
        name for name in candidates if module in find_transitive_imports(f"sonant_pipelines.stages.{name}")
    } == stages


def test_hash_depends_on_names_and_contents_but_not_location(tmp_path):
    (tmp_path / "a/inner").mkdir(parents=True)
    (tmp_path / "a/inner/file").write_text("one")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert hash_paths([copy]) == hash_paths([tmp_path / "a"])

    seen = {hash_paths([copy]), hash_paths([copy], salt="other")}
    (copy / "inner/file").write_text("two")
    seen.add(hash_paths([copy]))
    (copy / "inner/file").rename(copy / "file")
    assert len(seen | {hash_paths([copy])}) == 4
