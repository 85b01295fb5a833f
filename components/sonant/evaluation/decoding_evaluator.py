"""Scores decoding strategies on cached dev emissions."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.results import Transcript
from sonant.decoding.strategy import DecodingStrategy
from sonant.inference.backend import UtteranceEmissions
from sonant.inference.recognizer import Recognizer
from sonant.models.serialization import AsrModel
from sonant.scoring.error_rates import compute_error_counts, split_scored_words, to_percent
from sonant.text.normalizer import normalize
from sonant.text.settings import TextSettings

_BEAM_SETTINGS = (
    *("beam", "lm_weight", "word_bonus", "prior_weight"),
    *("phone_weight", "phone_par", "blank_penalty", "unknown_penalty"),
)

_REPORTED_SETTINGS = {"beam": _BEAM_SETTINGS, "rescore": (*_BEAM_SETTINGS, "attention_weight")}


class Trial(NamedTuple):
    strategy: DecodingStrategy
    counts: dict[str, np.ndarray]
    """Per-utterance `COUNT_COLUMNS`."""

    @property
    def cost(self) -> tuple[int, int]:
        return self.counts["errors"].sum(), self.counts["character_errors"].sum()

    @property
    def wer(self) -> float:
        return to_percent(self.counts["errors"].sum(), self.counts["words"].sum())

    def is_significantly_better(self, other: "Trial", margin: float) -> bool:
        """Paired test over the utterances that both trials decoded. `margin` is in standard errors."""
        common_count = min(len(self.counts["errors"]), len(other.counts["errors"]))
        gains = other.counts["errors"][:common_count] - self.counts["errors"][:common_count]
        return bool(gains.sum() > margin * np.linalg.norm(gains))

    def to_record(self) -> dict[str, object]:
        settings, counts = self.strategy.settings, self.counts
        return {
            "method": settings.method,
            "dev_wer": round(self.wer, 2),
            "dev_cer": round(to_percent(counts["character_errors"].sum(), counts["characters"].sum()), 2),
            "utterances": len(counts["words"]),
            **{name: getattr(settings, name) for name in _REPORTED_SETTINGS.get(settings.method, ())},
        }


class DecodingEvaluator:
    """Caches the dev emissions, chunked as in `Recognizer`, and records every trial run on them."""

    def __init__(self, model: AsrModel, dev: LabeledDataset, text: TextSettings, keep_hidden: bool) -> None:
        self.keep_hidden, self.trials = keep_hidden, list[Trial]()
        self._references, self._languages = dev.table["text"].tolist(), dev.table["lang"].tolist()
        self._normalize = cache(partial(normalize, settings=text))
        self._tokenize = partial(split_scored_words, symbols=model.tokens.spec.symbols)
        model.network.eval()
        self._emissions = [
            [chunk.emissions if keep_hidden else _drop_hidden_states(chunk.emissions) for chunk in chunks]
            for chunks in Recognizer(model).ctc.compute_chunk_emissions(dev.get_features())
        ]

    def estimate_priors(self) -> dict[str, tuple[float, ...]]:
        """Token and phoneme log priors, keyed by their names in the decoding settings."""
        chunks = [chunk for utterance in self._emissions for chunk in utterance]
        return {
            "priors": _estimate_log_priors([chunk.tokens for chunk in chunks]),
            "phone_priors": _estimate_log_priors([chunk.phones for chunk in chunks]),
        }

    def run_trial(self, strategy: DecodingStrategy, limit: int | None = None) -> Trial:
        """Decodes the first `limit` dev utterances, or all of them."""
        decoded = (
            [strategy(x.tokens, x.hidden, x.phones) for x in chunks] for chunks in self._emissions[:limit]
        )
        return self._record_trial(strategy, decoded)

    def run_rescoring_trials(self, strategy: DecodingStrategy, weights: Sequence[float]) -> list[Trial]:
        """Runs one trial per attention weight, computing the attention scores once."""
        decoded = [
            [strategy.rescore(x.tokens, x.hidden, x.phones, weights) for x in chunks]
            for chunks in self._emissions
        ]
        return [
            self._record_trial(
                strategy.with_settings(attention_weight=weight),
                ([x[i] for x in chunks] for chunks in decoded),
            )
            for i, weight in enumerate(weights)
        ]

    def build_trial_table(self, best: list[Trial], chosen: Trial) -> pd.DataFrame:
        return pd.DataFrame(
            trial.to_record() | {"best": any(trial is other for other in best), "chosen": trial is chosen}
            for trial in self.trials
        )

    def _record_trial(self, strategy: DecodingStrategy, decoded: Iterable[list[Transcript]]) -> Trial:
        """`decoded` holds the chunk transcripts of each utterance."""
        transcripts = (
            Transcript.from_words(word for chunk in chunks for word in chunk.words) for chunks in decoded
        )
        texts = list(map(self._normalize, (transcript.text for transcript in transcripts), self._languages))
        self.trials.append(
            Trial(strategy, compute_error_counts(self._references[: len(texts)], texts, self._tokenize))
        )
        return self.trials[-1]


def _drop_hidden_states(emissions: UtteranceEmissions) -> UtteranceEmissions:
    return emissions._replace(hidden=emissions.tokens[:, :0])


def _estimate_log_priors(emissions: list[np.ndarray]) -> tuple[float, ...]:
    """Smoothed, so that prior correction does not favour symbols that are absent from dev."""
    if not emissions or not emissions[0].shape[1]:  # all of dev is silence, or the head is absent
        return ()
    totals = np.sum([np.exp(log_probs).sum(0, dtype=np.float64) for log_probs in emissions], 0) + 1e-3
    totals += 0.1 * (totals.sum() - totals.max()) / len(totals)
    return tuple(np.log(totals / totals.max()).round(2).tolist())
