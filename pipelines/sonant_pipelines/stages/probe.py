"""Scores each pretraining snapshot with a linear phoneme probe."""

from pathlib import Path

from sonant.utils.console import log_message
from sonant_pipelines.integrations.ray.cluster import get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params


def run(params: Params) -> None:
    snapshots = {int(path.name.removeprefix("step-")): path for path in layout.SNAPSHOTS.glob("step-*")}
    points = _probe_snapshots(snapshots, params) if snapshots else []
    lines = [f"{point['step']},{point['per']:.2f},{point['loss']:.4f}\n" for point in points]
    layout.METRIC_HISTORIES["probe"].write_text("".join(["step,per,loss\n", *lines]))
    if points:
        rates = ", ".join(f"{point['per']:.1f}% at step {point['step']}" for point in points)
        log_message(f"Phoneme error rate of a linear probe: {rates}.")


def _probe_snapshots(snapshots: dict[int, Path], params: Params) -> list[dict[str, float]]:
    """Imports are local, so that a run without snapshots does not load torch."""
    from sonant.dataset.labeled import LabeledDataset
    from sonant.evaluation.linear_probe import filter_with_phonemes, run_linear_probe
    from sonant.features.store import FeatureStore
    from sonant.models.serialization import load_encoder
    from sonant.text.vocabulary import load_vocabulary
    from sonant.utils.device import select_device

    store, device = FeatureStore(layout.FEATURES), select_device(get_local_device(params.compute))
    train, dev = (
        filter_with_phonemes(LabeledDataset.load(store, layout.LABELS, split)) for split in ("train", "dev")
    )
    if not (len(train) and len(dev)):
        log_message("There are no phoneme labels to probe the encoder with.")
        return []
    phones = load_vocabulary(layout.LABELS / "phones")
    return [
        {"step": step} | run_linear_probe(load_encoder(snapshots[step]).to(device), train, dev, phones)
        for step in sorted(snapshots)
    ]
