"""Paths relative to the project directory, where stages run. `dvc.yaml` repeats them."""

from enum import StrEnum
from pathlib import Path

PARAMS = Path("params.yaml")

PIPELINE = Path("dvc.yaml")

DVC_LOCK = Path("dvc.lock")


SCAN = Path("artifacts/scan")

ALIGNMENTS = Path("artifacts/alignments.jsonl")

CORPUS = Path("artifacts/corpus")

WARM_START = Path("artifacts/warm_start")

WARM_START_PLAN = WARM_START / "plan.json"

WARM_START_MODEL = WARM_START / "model"

LABELS = Path("artifacts/labels")

FEATURES = Path("artifacts/features")

ENCODER = Path("artifacts/encoder")

SNAPSHOTS = Path("artifacts/snapshots")

LANGUAGE_MODEL = Path("artifacts/lm")

FINETUNED = Path("artifacts/finetuned")

PSEUDO_LABELS = Path("artifacts/pseudo_labels")

PSEUDO_LABEL_LM = PSEUDO_LABELS / "lm"

SELFTRAINED = Path("artifacts/selftrained")

MODEL = Path("artifacts/model")


METRIC_HISTORIES = {
    stage: Path(f"results/{stage}.csv") for stage in ("pretrain", "probe", "finetune", "selftrain")
}

TUNING = Path("results/tuning.csv")

SPEED = Path("results/speed.json")

LABEL_ERRORS = Path("results/suspects.jsonl")

REPORT = Path("results/report.html")

VALIDATION = Path("results/validation.csv")

METRICS = Path("results/metrics.json")

HYPOTHESES = Path("results/hypotheses.jsonl")

DURATIONS = Path("results/durations.csv")

REGISTERED = Path("results/registered.json")


TRACKING_DATABASE = Path("mlflow.db")

TRACKING_ARTIFACTS = Path("mlruns")


# Not tracked by DVC, which deletes a stage's outputs before rerunning it. Safe to delete.
CACHE = Path(".sonant/cache")

ALIGNMENT_CACHE = CACHE / "alignments"

CHECKPOINTS = CACHE / "checkpoints"

FROZEN_OUTPUTS = CACHE / "frozen"

TEACHER_OUTPUTS = CACHE / "teacher"

PSEUDO_LABEL_CACHE = CACHE / "pseudo-labels"

TEST_HYPOTHESES = CACHE / "test-hypotheses"

TAGGER_CACHE = CACHE / "tagger"

CHECKED_START = CACHE / "checked-start"


RUN_LOCK = Path(".sonant/run.lock")

UP_LOCK = Path(".sonant/up.lock")

OVERRIDE_JOURNAL = Path(".sonant/overridden.json")

PULL_STAMPS = Path(".sonant/pulled")

LOGS = Path(".sonant/logs")


Stage = StrEnum(
    "Stage",
    "scan align ingest warm_start label lm featurize pretrain probe finetune "
    "pseudo_label selftrain tune evaluate register",
)


def get_decoding_lm() -> Path:
    """The language model that is deployed. `pseudo_label` estimates one if there is no training text."""
    return PSEUDO_LABEL_LM if PSEUDO_LABEL_LM.is_dir() else LANGUAGE_MODEL
