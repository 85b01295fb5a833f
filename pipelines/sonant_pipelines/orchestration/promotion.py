"""`sonant promote` and `sonant rollback`: gated updates of the `champion` alias."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sonant.errors import SonantError
from sonant.scoring.comparison_format import Comparison
from sonant_pipelines.integrations.mlflow.aliases import RegisteredModel
from sonant_pipelines.integrations.mlflow.registry import (
    CHALLENGER,
    download_model,
    require_registry,
    require_version,
)
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow
from sonant_pipelines.integrations.ray.cluster import get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_text
from sonant_pipelines.project.params import Params, read_yaml

if TYPE_CHECKING:
    import pandas as pd


REFUSED_TAG, REFUSAL_REASON_TAG = "sonant.refused", "sonant.refusal_reason"

MAX_COMPARED_UTTERANCES = 5

_AGAIN_HINT = "`sonant promote --again` re-evaluates it"


class PromotionDecision(NamedTuple):
    promoted: bool
    challenger: int
    champion: int | None
    """After the decision."""
    reason: str
    comparison: Comparison | None = None
    """Of the former champion (A) and the challenger (B), if this call compared them."""


class _Start(NamedTuple):
    source: Path | str
    language: str | None
    """The version's own `encoder.language`."""


def promote_challenger(params: Params, version: int | None = None, again: bool = False) -> PromotionDecision:
    """Unless `again` is set, skip a version that was rolled back or already refused in this comparison."""
    from sonant.evaluation.promotion_test_set import (
        fingerprint_test_set,
        load_corpus_test_set,
        load_source_test_set,
    )
    from sonant.text.normalizer import NORMALIZER_NAME, NORMALIZER_VERSION

    settings = params.promote
    with _open_registered_model(params) as model:
        challenger, champion = version or model.get_alias_version(CHALLENGER), model.get_alias_version()
        if not challenger:
            raise SonantError(f"no version of {model.name} is the {CHALLENGER}. Select one with --version.")
        require_version(f"models:/{model.name}/{challenger}")
        subject = f"Version {challenger} of {model.name}"
        tags = model.get_version_tags(challenger)
        if challenger == champion:
            return PromotionDecision(False, challenger, champion, f"{subject} is champion already.")
        if model.is_rolled_back(challenger) and not again:
            return PromotionDecision(
                False, challenger, champion, f"{subject} was rolled back; {_AGAIN_HINT}."
            )

        test_set = (
            load_source_test_set(settings.test, params.ingest)
            if settings.test
            else load_corpus_test_set(layout.CORPUS)
        )
        normalizer = f"{NORMALIZER_NAME}, version {NORMALIZER_VERSION}"
        key = hash_text(f"{champion} {fingerprint_test_set(test_set)} {settings} {normalizer}")
        if tags.get(REFUSED_TAG) == key and not again:
            reason = f"{subject} was refused on this test: {tags.get(REFUSAL_REASON_TAG)}. {_AGAIN_HINT}."
            return PromotionDecision(False, challenger, champion, reason)
        promoted, explanation, comparison = _compare_versions(
            params, test_set, challenger, champion, tags, again
        )
        if model.get_alias_version() != champion:
            raise SonantError("the champion changed during the comparison. Run `sonant promote` again.")
        outcome = f"replaces version {champion} as champion" if champion else "is now champion"
        reason = f"{subject} {outcome if promoted else 'is refused'}: {explanation}."
        if promoted:
            model.set_champion(challenger)
        elif not settings.max_real_time_factor:  # timings vary with load, so do not cache the refusal
            model.set_version_tag(challenger, REFUSAL_REASON_TAG, explanation)
            model.set_version_tag(challenger, REFUSED_TAG, key)
        test = settings.test.path if settings.test else "the test split"
        model.record_decision(challenger, f"{reason} Test set: {test}. Normaliser: {normalizer}.")
        return PromotionDecision(
            promoted, challenger, challenger if promoted else champion, reason, comparison
        )


def rollback_champion(params: Params) -> str:
    with _open_registered_model(params) as model:
        return model.rollback_champion()


@contextmanager
def _open_registered_model(params: Params) -> Iterator[RegisteredModel]:
    require_registry(params.registry.name)
    with connect_mlflow() as mlflow:
        yield RegisteredModel(mlflow, params.registry.name)


def _compare_versions(
    params: Params,
    test_set: "pd.DataFrame",
    challenger: int,
    champion: int | None,
    tags: dict[str, str],
    again: bool,
) -> tuple[bool, str, Comparison | None]:
    """`tags` are the challenger's."""
    from sonant.evaluation.comparison import compare_models
    from sonant.evaluation.promotion_gate import decide_promotion
    from sonant.evaluation.promotion_test_set import is_translation_set, require_held_out
    from sonant_pipelines.stages.cached_scoring import exclude_seen_utterances, score_model

    if params.promote.test and layout.CORPUS.exists():
        require_held_out(test_set, layout.CORPUS)
    layout.CACHE.mkdir(parents=True, exist_ok=True)
    uris = [f"models:/{params.registry.name}/{version}" for version in (challenger, champion) if version]
    # Inside the project, so that cluster nodes can read the models.
    with tempfile.TemporaryDirectory(prefix="promote-", dir=layout.CACHE) as temp_directory:
        directories = [
            download_model(uri, Path(temp_directory, str(index))) for index, uri in enumerate(uris)
        ]
        test_set = exclude_seen_utterances(test_set, directories)
        start = _resolve_start(directories[0].parent, tags) if params.promote.compare_start else None
        score = partial(
            score_model,
            test_set=test_set,
            device=get_local_device(params.compute),
            refresh=again or bool(params.promote.max_real_time_factor),  # a timing limit needs a new timing
        )
        metrics = dict(zip(("challenger", "champion"), map(score, uris, directories), strict=False))
        start_metrics = score(str(start.source), start.source, language=start.language) if start else None
    promoted, explanation = decide_promotion(
        metrics["challenger"],
        metrics.get("champion"),
        params.promote,
        start_metrics,
        is_translation_set(test_set),
    )
    if not champion:
        return promoted, explanation, None
    names, models = (uris[1], uris[0]), (metrics["champion"], metrics["challenger"])
    return promoted, explanation, compare_models(test_set, names, *models, MAX_COMPARED_UTTERANCES)


def _resolve_start(lineage_directory: Path, tags: dict[str, str]) -> _Start | None:
    """Return the exact pretrained model that a version started from, or None if it cannot transcribe."""
    from sonant_pipelines.project.pretrained import resolve_pinned_checkpoint
    from sonant_pipelines.stages.lineage import START_HASH_TAG, START_TAG

    metrics_path = lineage_directory / layout.METRICS.name  # absent before release 0.3
    metrics = json.loads(metrics_path.read_bytes()) if metrics_path.exists() else {}
    if not any("start_wer" in scores for scores in metrics.values()):
        return None
    encoder = read_yaml(lineage_directory / layout.PARAMS.name).get("encoder", {})
    # Versions from release 0.3 have neither tag, so their start is not pinned.
    start = tags.get(START_TAG) or encoder["start"]
    try:
        return _Start(resolve_pinned_checkpoint(start, tags.get(START_HASH_TAG)), encoder.get("language"))
    except SonantError as error:
        raise SonantError(
            f"cannot compare this version with the model that it started from: {error}. "
            "Restore that model, or set promote.compare_start to false."
        ) from error
