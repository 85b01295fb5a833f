import pytest

from sonant.errors import SonantError
from sonant_pipelines.project import layout, markdown
from sonant_pipelines.project.overrides import override_params
from sonant_pipelines.project.params import load_params
from sonant_pipelines.project.run_lock import acquire_run_lock, acquire_stage_lock, load_effective_params

PARAMS = "\ufeffseed: 1  # mine\r\ningest: {sources: [{path: a}]}\r\nfinetune:\r\n  steps: 800\r\n".encode()
OVERRIDES = ["finetune.steps=5", "finetune.augment.speed=1e-2", "ingest.sources.0.lang=no"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layout.PARAMS.write_bytes(PARAMS)


def test_overrides_are_reverted_after_run():
    with override_params(OVERRIDES) as params:
        assert params == load_params()
    assert (params.finetune.steps, params.finetune.augment.speed, params.ingest.sources[0].lang) == (
        5,
        0.01,
        "no",
    )
    assert layout.PARAMS.read_bytes() == PARAMS


def test_concurrent_user_edits_are_preserved():
    expected = load_params().model_copy(update={"seed": 2})
    with override_params(OVERRIDES):
        layout.PARAMS.write_text(layout.PARAMS.read_text().replace("seed: 1", "seed: 2"))
    assert load_params() == expected
    assert "# mine" in layout.PARAMS.read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("finetune.stepz=5", "did you mean steps"),
        ("finetune.steps", "missing ="),
        ("seed.more=1", "is not a valid override"),
        ("ingest.sources.3.lang=de", "is not a valid override"),
        ("seed=[", "is not a valid override"),
        ("seed=!!python/object/apply:os.getpid []", "is not a valid override"),
    ],
)
def test_invalid_override_leaves_params_unchanged(override, message):
    with pytest.raises(SonantError, match=message), override_params([override]):
        pass
    assert layout.PARAMS.read_bytes() == PARAMS


def test_overrides_of_killed_run_are_reverted():
    abandoned = override_params(OVERRIDES)
    abandoned.__enter__()
    assert load_effective_params().finetune.steps == 800
    with pytest.raises(SonantError, match="killed run's overrides"), acquire_stage_lock():
        pass
    assert layout.PARAMS.read_bytes() == PARAMS


def test_stage_lock_fails_while_run_lock_is_held():
    with (
        acquire_run_lock(print),
        pytest.raises(SonantError, match="another run is in progress"),
        acquire_stage_lock(),
    ):
        pass


def test_markdown_table_escapes_user_text():
    assert markdown.format_table(["a"], [["<b>|[x](y)\n*"]]).splitlines()[2] == r"| \<b\>\|\[x\](y) \* |"
