"""Detects label errors: training transcripts that are outliers in their fit to the audio.

The `misfit` score is the CTC log-likelihood ratio of the best path to the transcript, summed over the token
and phoneme heads. A model can reproduce a memorised label only if it identifies the utterance, so the least
confident utterances are rescored in windows too short for that.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.greedy import decode_greedy
from sonant.inference.backend import UtteranceEmissions
from sonant.inference.batching import concatenate_emissions
from sonant.inference.recognizer import Recognizer
from sonant.inference.torch_backend import compute_emissions
from sonant.models.asr_model import AsrModel, CtcNetwork
from sonant.scoring.error_rates import build_error_table, to_percent

# Each window has context on both sides. Both sizes are multiples of every encoder's stride.
_WINDOW_FRAMES, _CONTEXT_FRAMES = 48, 8


def compute_short_window_emissions(network: CtcNetwork, features: np.ndarray) -> UtteranceEmissions:
    """Averages the posteriors of two window offsets, since each offset splits some words."""
    first, second = (
        _run_windows(network, features, offset) for offset in (_WINDOW_FRAMES, _WINDOW_FRAMES // 2)
    )
    frames = min(len(first.tokens), len(second.tokens))
    return UtteranceEmissions(
        *(np.logaddexp(a[:frames], b[:frames]) - math.log(2) for a, b in zip(first, second, strict=True))
    )


def _run_windows(network: CtcNetwork, features: np.ndarray, offset: int) -> UtteranceEmissions:
    edges = [0, *range(offset, len(features) - _CONTEXT_FRAMES, _WINDOW_FRAMES), len(features)]
    spans = [(max(start - _CONTEXT_FRAMES, 0), start, end) for start, end in pairwise(edges)]
    outputs = compute_emissions(network, [features[first : end + _CONTEXT_FRAMES] for first, _, end in spans])
    stride = network.encoder.stride
    kept = (
        [part[(start - first) // stride : (end - first) // stride] for part in emissions]
        for (first, start, end), (_, emissions) in zip(spans, outputs, strict=True)
    )
    return UtteranceEmissions(*map(np.concatenate, zip(*kept, strict=True)))


# Parameter count times seconds of audio: about 30 s on one CPU core.
_COMPUTE_BUDGET = 2e10

_GPU_SPEEDUP = 50

_MAX_TRAIN_CER = 60

# A suspect's misfit exceeds the median by this many robust standard deviations, and exceeds `_MIN_MISFIT`.
_OUTLIER_DEVIATIONS = 5

_MIN_MISFIT = 4

_INFEASIBLE_NATS = 20  # per symbol, for a label too long to have a CTC alignment

# Below this training CER labels may be memorised, so one utterance in `_RECHECK_DIVISOR` is rescored.
_MEMORIZATION_CER = 2

_RECHECK_DIVISOR, _MIN_RECHECK_COUNT = 20, 20

_COLUMNS = ["id", "split", "duration_s", "reference", "hypothesis", "misfit", "reason"]


class LabelErrorReport(NamedTuple):
    suspects: pd.DataFrame
    """Sorted by descending `misfit`."""
    checked_count: int
    total_count: int
    skip_reason: str = ""
    """Non-empty if no utterance was checked."""


def get_default_check_hours(parameter_count: int, device: torch.device) -> float:
    """Independent of wall-clock time, so that the selection of utterances is deterministic."""
    return _COMPUTE_BUDGET / parameter_count * (_GPU_SPEEDUP if device.type == "cuda" else 1) / 3600


def detect_label_errors(
    recognizer: Recognizer, train: LabeledDataset, with_phones: bool, hours: float
) -> LabelErrorReport:
    """Checks at most `hours` of `train`."""
    train = train.select_subset(np.flatnonzero(train.table["transcribed"]))
    if not recognizer.model.network.token_head:
        return LabelErrorReport(pd.DataFrame(), 0, len(train), "the model has no CTC head")
    indices, is_control = _select_utterances(train.table, 3600 * hours)
    if not len(indices):
        skip_reason = "evaluate.check_transcripts_h is too small" if len(train) else "no transcripts"
        return LabelErrorReport(pd.DataFrame(), 0, len(train), skip_reason)
    model, subset = recognizer.model, train.select_subset(indices)
    emissions = map(concatenate_emissions, recognizer.ctc.compute_chunk_emissions(subset.get_features()))
    table = _score_labels(model, subset, emissions, is_control, with_phones)
    if (cer := _compute_cer(table[is_control])) > _MAX_TRAIN_CER:
        skip_reason = f"training CER is {cer:.0f}%, above the limit of {_MAX_TRAIN_CER}% for this check"
        return LabelErrorReport(pd.DataFrame(), 0, len(train), skip_reason)
    flagged, rest = table[table["is_suspect"]], np.flatnonzero(~table["is_suspect"])
    if _compute_cer(table.iloc[rest]) < _MEMORIZATION_CER:
        flagged = pd.concat(
            [
                flagged,
                _recheck_short_windows(model, subset.select_subset(rest), table.iloc[rest], with_phones),
            ]
        )
    suspects = flagged.sort_values("misfit", ascending=False, kind="stable")[_COLUMNS]
    return LabelErrorReport(suspects, len(indices), len(train))


def _compute_cer(counts: pd.DataFrame) -> float:
    return to_percent(counts["character_errors"].sum(), counts["characters"].sum())


def _select_utterances(table: pd.DataFrame, budget_s: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices to check, and a mask of those that form an unbiased sample.

    If the dataset exceeds `budget_s`, random utterances alternate with speaking rate outliers, since a
    truncated or swapped transcript rarely has the expected length.
    """
    seconds = table["frames"].to_numpy() / FRAMES_PER_S
    if seconds.sum() <= budget_s:
        return np.arange(len(table)), np.ones(len(table), bool)
    log_rate = np.log((table["text"].str.len().to_numpy(float) + 5) / (seconds + 0.5))
    outliers = np.argsort(-np.abs(log_rate - np.median(log_rate)), kind="stable")
    random = np.random.default_rng(0).permutation(len(table))
    queue = pd.Series(np.stack([random, outliers], 1).ravel()).drop_duplicates()
    queue = queue[seconds[queue].cumsum() <= budget_s]
    return queue.to_numpy(), queue.index.to_numpy() % 2 == 0


def _recheck_short_windows(
    model: AsrModel, utterances: LabeledDataset, table: pd.DataFrame, with_phones: bool
) -> pd.DataFrame:
    """Rescores the least confident utterances in short windows, against a random control sample."""
    recheck_count = max(len(table) // _RECHECK_DIVISOR, _MIN_RECHECK_COUNT)
    uncertain = np.argsort(-table["excess_nll"].to_numpy(), kind="stable")[:recheck_count]
    control = np.random.default_rng(0).permutation(len(table))[:_MIN_RECHECK_COUNT]
    indices = np.union1d(uncertain, control)
    subset = utterances.select_subset(indices)
    emissions = (
        compute_short_window_emissions(model.network, features) for features in subset.get_features()
    )
    scores = _score_labels(model, subset, emissions, np.isin(indices, control), with_phones)
    return scores[scores["is_suspect"] & np.isin(indices, uncertain)]


def _score_labels(
    model: AsrModel,
    utterances: LabeledDataset,
    outputs: Iterable[UtteranceEmissions],
    is_control: np.ndarray,
    with_phones: bool,
) -> pd.DataFrame:
    """Per-utterance `_COLUMNS`, error counts, `excess_nll` and `is_suspect`."""
    labels, texts, all_costs = utterances.table, [], []
    for tokens, phones, emissions in zip(labels["tokens"], labels["phones"], outputs, strict=True):
        costs = _compute_ctc_costs(emissions.tokens, tokens, model.tokens.blank_id)
        if with_phones and model.phones and 0 < len(phones) <= len(emissions.phones) * 0.9:
            costs += _compute_ctc_costs(emissions.phones, phones, model.phones.blank_id)
        all_costs.append(costs)
        texts.append(decode_greedy(emissions.tokens, model.tokens, stride=1).text)
    label_nats, best_nats, lengths = np.transpose(all_costs)

    def normalize_cost(nats: np.ndarray) -> np.ndarray:
        """Subtracts the median cost for the label's length, then divides by sqrt(length)."""
        return (nats - np.median((nats / lengths)[is_control]) * lengths) / np.sqrt(lengths)

    misfit = normalize_cost(label_nats - best_nats)
    robust_std = 1.4826 * np.median(np.abs(misfit[is_control]))
    counts = build_error_table(labels["text"], texts, model.tokens.spec.symbols)
    return counts.assign(
        id=labels["id"].to_numpy(),
        split=labels["split"].to_numpy(),
        duration_s=labels["frames"].to_numpy() / FRAMES_PER_S,
        reference=labels["text"].to_numpy(),
        hypothesis=texts,
        misfit=misfit.round(1),
        reason=_classify_errors(counts),
        excess_nll=normalize_cost(label_nats),
        is_suspect=(misfit > max(_OUTLIER_DEVIATIONS * robust_std, _MIN_MISFIT)) & (counts["errors"] > 0),
    )


def _compute_ctc_costs(log_probs: np.ndarray, label: np.ndarray, blank_id: int) -> np.ndarray:
    """Returns [label NLL, best path NLL, label length]."""
    length = max(len(label), 1)
    if len(log_probs):
        frames, targets = torch.from_numpy(log_probs)[:, None], torch.tensor(label).long()[None]
        frame_count, target_count = torch.tensor([[len(frames)], [len(label)]])
        loss = float(F.ctc_loss(frames, targets, frame_count, target_count, blank_id, "sum"))
        if np.isfinite(loss):
            return np.array([loss, -log_probs.max(1).sum(), length])
    return np.array([_INFEASIBLE_NATS * length, 0.0, length])


def _classify_errors(counts: pd.DataFrame) -> np.ndarray:
    cases = {
        "words missing": counts["insertions"] > 0.7 * counts["errors"],
        "words not said": counts["deletions"] > 0.7 * counts["errors"],
        "other words": counts["character_errors"] > 0.6 * counts["characters"],
    }
    return np.select(list(cases.values()), list(cases), "some words differ")
