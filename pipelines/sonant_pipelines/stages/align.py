"""Aligns long recordings with their untimed transcripts, so that ingest can cut them into segments."""

from sonant.alignment.jobs import AlignmentJob, find_jobs
from sonant.corpus.alignments import AlignmentResult, write_alignments
from sonant.errors import SonantError
from sonant.models.pretrained.requirements import load_pretrained_tokenizer
from sonant.text.languages import get_base_language
from sonant.text.vocabulary import Vocabulary
from sonant_pipelines.integrations.ray.cluster import get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_module_code, hash_text
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import get_checkpoint_version, resolve_pretrained_path
from sonant_pipelines.project.start_selection import ENGLISH_START


def run(params: Params) -> None:
    jobs, results = find_jobs(params.ingest), dict[str, AlignmentResult]()
    for lang in dict.fromkeys(job.lang for job in jobs):
        results |= _align_language([job for job in jobs if job.lang == lang], lang, params)
    write_alignments(layout.ALIGNMENTS, results, {job.key: job.id for job in jobs})


def select_model(params: Params, lang: str) -> str | None:
    """Return `ingest.align_model`, else `encoder.start` if it has a CTC head, else the English default."""
    if params.ingest.align_model:
        return params.ingest.align_model
    settings = params.encoder.model_copy(
        update={"head": "pretrained", "language": params.encoder.language or lang}
    )
    if settings.start and isinstance(load_pretrained_tokenizer(settings.start, settings), Vocabulary):
        return settings.start
    return ENGLISH_START if get_base_language(lang) == "en" else None


def _align_language(jobs: list[AlignmentJob], lang: str, params: Params) -> dict[str, AlignmentResult]:
    if not (model := resolve_pretrained_path(select_model(params, lang))):
        error = (
            f"no CTC model to align long audio: set ingest.align_model to one for the language {lang}, "
            "or provide segments or subtitles"
        )
        return {job.key: AlignmentResult([], error) for job in jobs}
    from sonant.alignment import corpus_alignment  # imports Numba, which takes a second

    max_duration_s = params.ingest.max_duration_s
    try:
        version = get_checkpoint_version(model, "ingest.align_model")
        name = hash_text(f"{version} {max_duration_s} {hash_module_code(corpus_alignment.__name__)}")
        device = get_local_device(params.compute)
        return corpus_alignment.align_jobs(jobs, model, max_duration_s, layout.ALIGNMENT_CACHE / name, device)
    except SonantError as error:
        raise SonantError(
            f"cannot align {jobs[0].id}, which exceeds ingest.max_duration_s, with {model} "
            f"(ingest.align_model selects the model): {error}"
        ) from error
