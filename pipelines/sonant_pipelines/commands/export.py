"""`sonant export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sonant.errors import SonantError
from sonant.utils.console import log_message
from sonant_pipelines.project import layout

_MAX_WER_INCREASE = 0.5


def export(
    model: Annotated[
        str, Option(help="Model directory, models:/NAME@ALIAS, or Hugging Face model ID.")
    ] = str(layout.MODEL),
    out: Annotated[Path, Option(help="Output directory; must be new or empty.")] = Path("export"),
    language: Annotated[str | None, Option(help="The adapter to export from an MMS checkpoint.")] = None,
    dev_minutes: Annotated[
        float, Option(min=0, help="Maximum minutes of dev audio to score; 0 skips scoring.")
    ] = 20,
) -> None:
    """Export a model to ONNX, or Whisper to CTranslate2. In a project, also score the export on dev."""
    from sonant.export import exporter

    exported = exporter.export_model(model, out, language)
    for graph, error in exported.errors.items():
        print(f"{graph}: {graph.stat().st_size / 1e6:.1f} MB, within {error:.3%} of PyTorch")
    if exported.decoder_omitted:
        log_message(f"The attention decoder is not exported; the decoding method is {exported.method}.")
    if dev_minutes and all(path.exists() for path in (layout.PARAMS, layout.FEATURES, layout.LABELS)):
        try:
            _print_dev_scores(model, language, list(exported.errors), 60 * dev_minutes)
        except SonantError as error:  # the export is complete, and has passed its parity check
            log_message(f"The export was not scored on dev: {error}")


def _print_dev_scores(
    model: str, language: str | None, exported_paths: list[Path], max_duration_s: float
) -> None:
    from sonant.dataset.labeled import LabeledDataset
    from sonant.export.dev_scoring import sample_dev_utterances, score_on_dev
    from sonant.features.store import FeatureStore
    from sonant_pipelines.project.params import load_params

    dev = LabeledDataset.load(FeatureStore(layout.FEATURES), layout.LABELS, "dev")
    if not len(dev := sample_dev_utterances(dev, max_duration_s)):
        raise SonantError("dev has no transcripts")
    # A CTranslate2 model is loaded by its directory.
    exports = [path if path.suffix == ".onnx" else path.parent for path in exported_paths]
    trained, *scores = score_on_dev([model, *exports], dev, load_params().label.text, language)
    print(f"{model}: {trained.wer:.2f}% WER on {len(dev):,} dev utterances")
    for path, score in zip(exports, scores, strict=True):
        print(f"{path}: {score.wer:.2f}% WER; {score.changed_count:,} transcripts differ")
        if score.wer > trained.wer + _MAX_WER_INCREASE:
            log_message(f"{path} is {score.wer - trained.wer:.1f} WER points worse than {model} on dev.")
