import ast
import json
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

from sonant_pipelines.integrations.mlflow.registry import (
    ENCODER_DECODER_PACKAGES,
    FAMILY_PACKAGES,
    SERVING_PACKAGES,
    list_serving_requirements,
)
from sonant_pipelines.project.fingerprints import find_transitive_imports

# Imported only for Hub names and exports, which a served model never loads.
UNUSED_IN_SERVING = {"ctranslate2", "huggingface_hub"}


def test_serving_requirements_cover_all_imports():
    imported = {"language-data"}  # langcodes imports it to look up language names
    modules = find_transitive_imports("sonant_pipelines.integrations.mlflow.pyfunc_model")
    for module in modules | {"sonant.utils.console"}:
        for node in ast.walk(ast.parse(Path(find_spec(module).origin).read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    assert "sonant.inference.recognizer" in modules  # imported as `sonant.Recognizer`
    optional = {*UNUSED_IN_SERVING, *FAMILY_PACKAGES, *ENCODER_DECODER_PACKAGES}
    assert imported - sys.stdlib_module_names - optional == {"sonant", "mlflow", *SERVING_PACKAGES}


@pytest.mark.parametrize(
    ("kind", "config_key", "expected"),
    [
        ("ctc", "encoder", set()),
        ("ctc", "hub", set()),
        ("ctc", "parakeet", {"tokenizers", "transformers"}),
        ("encoder_decoder", "whisper", {"onnxruntime", "silero-vad", "tokenizers", "transformers"}),
    ],
)
def test_requirements_depend_on_the_model_family(tmp_path, kind, config_key, expected):
    (tmp_path / "config.json").write_text(json.dumps({"kind": kind, config_key: {}}))
    packages = {requirement.partition("==")[0] for requirement in list_serving_requirements(tmp_path)}
    assert packages == {*SERVING_PACKAGES, *expected}


def test_requirements_drop_local_version_labels(tmp_path, monkeypatch):
    (distribution := tmp_path / "torch-2.11.0+cu126.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: torch\nVersion: 2.11.0+cu126\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("torch") == "2.11.0+cu126"
    assert "torch==2.11.0" in list_serving_requirements(Path(__file__).parents[1] / "models/format-1")
