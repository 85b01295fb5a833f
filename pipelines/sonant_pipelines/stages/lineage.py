"""The provenance stored with a registered version: tags, a model card and files."""

import json
from importlib import metadata
from pathlib import Path

from sonant.corpus import tables
from sonant.corpus.data_record import DataRecord
from sonant.corpus.inspection import format_corpus_statistics
from sonant.evaluation.promotion_test_set import hash_seen_segments
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.objectives.phases import TASK_DATA_KINDS
from sonant.training.summary import TrainingSummary
from sonant_pipelines.integrations.git import get_commit_tags
from sonant_pipelines.integrations.mlflow.registry import Lineage
from sonant_pipelines.project import layout, markdown
from sonant_pipelines.project.params import Params, read_yaml
from sonant_pipelines.project.pretrained import pin_checkpoint
from sonant_pipelines.project.warm_start_plan import WarmStartPlan

MODEL_CARD_FILE = "MODEL_CARD.md"

SEEN_HASHES_FILE = "heard.u64"

DATA_RECORD_FILE = "training_data.npz"

WARM_START_TAG = "sonant.warm_start"

START_TAG, START_HASH_TAG = "sonant.start", "sonant.start_hash"

_SCORE_TAGS = ("wer", "cer", "normalizer", "normalizer_version")

# MLflow's limit for a version description.
_MAX_DESCRIPTION_LENGTH = 5000


def collect_lineage(params: Params, metrics: dict[str, dict], output_directory: Path) -> Lineage:
    provenance = {"sonant.release": metadata.version("sonant")} | get_commit_tags() | _read_dvc_hashes()
    scores = {f"{split}.{key}": metrics[split][key] for split in metrics for key in _SCORE_TAGS}
    card = _render_model_card(params, metrics, provenance)
    card_path, hashes_path = output_directory / MODEL_CARD_FILE, output_directory / SEEN_HASHES_FILE
    card_path.write_text(card, "utf-8")
    hash_seen_segments(layout.CORPUS).astype("<u8").tofile(hashes_path)
    record_training_data(params).save(record_path := output_directory / DATA_RECORD_FILE)
    files = [card_path, hashes_path, record_path, layout.PARAMS, layout.DVC_LOCK, layout.METRICS]
    tags = {**scores, **provenance}
    if params.encoder.start:
        tags[START_TAG], tags[START_HASH_TAG] = pin_checkpoint(params.encoder.start)
    origin_tags = {WARM_START_TAG: str(version)} if (version := WarmStartPlan.load().version) else {}
    return Lineage(tags, card[:_MAX_DESCRIPTION_LENGTH], files, origin_tags)


def record_training_data(params: Params) -> DataRecord:
    kinds = {TASK_DATA_KINDS[task] for task in params.finetune.tasks}
    with_untranscribed = bool("audio" in kinds or params.pretrain.steps or params.selftrain.steps)
    return DataRecord.from_corpus(layout.CORPUS, with_untranscribed, "text" in kinds)


def _read_dvc_hashes() -> dict[str, str]:
    """Read the output hashes of the earlier stages from `dvc.lock`."""
    paths = {path.as_posix() for path in (layout.CORPUS, layout.LABELS, layout.FEATURES, layout.MODEL)}
    outs = (out for stage in read_yaml(layout.DVC_LOCK)["stages"].values() for out in stage.get("outs", ()))
    return {f"dvc.{out['path']}": out["md5"] for out in outs if out["path"] in paths}


def _describe_start() -> list[str]:
    """Return the model card's section on the pretrained weights, if the model has any."""
    if not (start := CheckpointFiles(layout.MODEL).read_json("config.json").get("start")):
        return []
    return [
        "## Pretrained model",
        markdown.format_bullets({key: value or "unknown" for key, value in start.items()}),
        "This model derives from those weights, so their licence applies to it.",
    ]


def _render_model_card(params: Params, metrics: dict[str, dict], provenance: dict[str, str]) -> str:
    corpus = json.loads((layout.CORPUS / tables.SUMMARY_FILE).read_bytes())
    splits = {name: format_corpus_statistics(statistics) for name, statistics in corpus["splits"].items()}
    sources = ", ".join(source["name"] for source in corpus["sources"])
    origin = f"trained with Sonant from {params.encoder.start or 'scratch'}"
    if (plan := WarmStartPlan.load()).version and not plan.keeps_weights:
        origin += f" and continued from version {plan.version}"
    if TrainingSummary.load(layout.MODEL).kept_start:
        origin = f"with the weights of {params.encoder.start}, which were better on dev than the trained ones"
    parts = [
        f"# {markdown.escape_text(params.registry.name)}",
        f"An ASR model, {markdown.escape_text(origin)}. Its scores apply to speech "
        "like the test set; expect more errors on other languages, domains, speakers and microphones.",
        *_describe_start(),
        "## Scores",
        "Checkpoints and decoding settings were selected on dev, so dev scores are optimistic.",
        markdown.format_scores(metrics),
        "## Data",
        markdown.format_bullets(splits),
        f"Sources: {markdown.escape_text(sources)}.",
        "## Lineage",
        markdown.format_bullets(provenance),
        "The version's files include its `params.yaml` and `dvc.lock`.",
    ]
    return "\n\n".join(parts) + "\n"
