"""Tunes each decoding method on dev; a slower method is selected only if it is significantly better."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.settings import DEFAULT_WHISPER_SETTINGS
from sonant.decoding.strategy import DecodingStrategy, GenerationStrategy, Strategy
from sonant.errors import SonantError
from sonant.evaluation.decoding_evaluator import DecodingEvaluator, Trial
from sonant.evaluation.settings import TuneSettings
from sonant.lm.language_model import LanguageModel
from sonant.models.serialization import AsrModel
from sonant.text.settings import TextSettings
from sonant.utils.console import create_progress_bar

# Each direction but the first keeps the hypothesis length roughly constant, decoupling it from `word_bonus`.
SEARCH_DIRECTIONS = (
    {"word_bonus": 0.6},
    {"lm_weight": 0.15, "word_bonus": 0.7},
    {"prior_weight": 0.12, "word_bonus": -1.3},
    {"phone_weight": 0.1, "lm_weight": 0.08},
    {"phone_par": 0.1, "word_bonus": 0.4},
    {"blank_penalty": 0.8, "word_bonus": -0.9},
    {"unknown_penalty": 2.0},
)

ATTENTION_WEIGHTS = 0.1, 0.2, 0.4, 0.8, 1.6

PHRASE_BONUS_BY_WER = {5: 1.5, 50: 0.5}
"""Interpolated by dev WER: a weaker model produces more false alarms on biasing phrases."""

MAX_TUNING_BEAM = 48

MIN_MARGIN = 2
"""In standard errors. A smaller gain is likely to be chance, since the weights are tuned on the same data."""

# Starting points of the search: the defaults, for an untrained phoneme head, and for a confident model.
INITIAL_WEIGHTS: tuple[dict[str, float], ...] = (
    {},
    {"phone_weight": 0},
    {"phone_weight": 0, "prior_weight": 0, "lm_weight": 0.5},
)

SCREENING_UTTERANCES, SCREENING_MARGIN = 12, 1.5
"""Attention decoding is slow, so it is dropped if it loses by this margin on this many utterances."""


class TuningResult(NamedTuple):
    strategy: Strategy
    trials: pd.DataFrame
    """One row per trial: `method`, `dev_wer`, the weights, `best` (of its method) and `chosen`."""

    def select_greedy(self) -> "TuningResult":
        trials = self.trials.assign(chosen=self.trials["method"] == "greedy")
        return TuningResult(self.strategy.with_settings(method="greedy"), trials)


def tune_decoder(
    model: AsrModel,
    lm_directory: Path,
    dev: LabeledDataset,
    settings: TuneSettings,
    text: TextSettings,
) -> TuningResult:
    """A translation model and Whisper have no weights to tune. `text` is `label.text`."""
    if not model.network.token_head:
        if settings.method not in ("auto", "greedy", "beam"):
            raise SonantError(f"tune.method is {settings.method}, which needs a CTC head; remove it")
        lang = dev.table["lang"].mode()[0]
        strategy = GenerationStrategy(DEFAULT_WHISPER_SETTINGS).with_settings(language=lang)
        return _make_untuned_result(
            strategy if settings.method == "auto" else strategy.with_settings(method=settings.method)
        )
    greedy = replace(DecodingStrategy.from_model(model, method="greedy"), lm=LanguageModel.load(lm_directory))
    language = _get_most_frequent_language(model, dev) or greedy.settings.language
    greedy = greedy.with_settings(beam=settings.beam, language=language, **settings.fixed_weights)
    method = "attention" if model.targets and settings.method == "auto" else settings.method
    forced = None if method == "auto" else greedy.with_settings(method=method)
    if forced and forced.is_translation:
        return _make_untuned_result(forced)

    evaluator = DecodingEvaluator(
        model,
        _sample_dev_set(dev, settings.dev_s),
        text,
        keep_hidden=bool(greedy.decoder and not model.targets),
    )
    best = _tune_methods(evaluator, greedy.with_settings(**evaluator.estimate_priors()), method, settings)
    chosen = best[method] if forced else _select_trial(best.values(), max(settings.margin, MIN_MARGIN))
    # Keep the tuned beam search weights even if another method won: users can still request beam search.
    tuned = best.get("rescore", best.get("beam", chosen)).strategy
    bonus = float(np.interp(chosen.wer, list(PHRASE_BONUS_BY_WER), list(PHRASE_BONUS_BY_WER.values())))
    weights = {"phrase_bonus": round(bonus, 2)} | settings.fixed_weights
    return TuningResult(
        tuned.with_settings(method=chosen.strategy.settings.method, **weights),
        evaluator.build_trial_table(list(best.values()), chosen),
    )


def _make_untuned_result(strategy: Strategy) -> TuningResult:
    trial = {"method": strategy.settings.method, "dev_wer": None, "dev_cer": None, "chosen": True}
    return TuningResult(strategy, pd.DataFrame([trial]))


def _tune_methods(
    evaluator: DecodingEvaluator, greedy: DecodingStrategy, method: str, settings: TuneSettings
) -> dict[str, Trial]:
    """Best trial of greedy, `method` and its prerequisites; for `auto`, of every supported method."""
    best = {"greedy": evaluator.run_trial(greedy)}
    if method in ("auto", "beam", "rescore"):
        best["beam"] = _tune_beam_search(evaluator, greedy.with_settings(method="beam"), settings)
    if evaluator.keep_hidden and method in ("auto", "rescore"):
        rescoring = best["beam"].strategy.with_settings(method="rescore")
        weights = ATTENTION_WEIGHTS if settings.attention_weight is None else [settings.attention_weight]
        best["rescore"] = _get_best_trial(evaluator.run_rescoring_trials(rescoring, weights))
    if evaluator.keep_hidden and method in ("auto", "attention"):
        attention = best.get("beam", best["greedy"]).strategy.with_settings(method="attention")
        baseline = _get_best_trial(best.values())
        if method == "attention" or not baseline.is_significantly_better(
            evaluator.run_trial(attention, SCREENING_UTTERANCES), SCREENING_MARGIN
        ):
            best["attention"] = evaluator.run_trial(attention)
    return best


def _get_best_trial(trials: Iterable[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.cost)


def _select_trial(trials: Iterable[Trial], margin: float) -> Trial:
    chosen, *rest = trials
    for trial in rest:
        chosen = trial if trial.is_significantly_better(chosen, margin) else chosen
    return chosen


def _get_most_frequent_language(model: AsrModel, dev: LabeledDataset) -> str | None:
    tags = model.network.decoder.languages if model.network.decoder else ()
    languages = dev.table["target_lang"].value_counts().index
    return next((language for language in languages if language in tags or not tags), None)


def _sample_dev_set(dev: LabeledDataset, max_duration_s: float) -> LabeledDataset:
    """Randomly samples about `max_duration_s` of distinct transcribed segments."""
    transcribed = np.flatnonzero(dev.table["transcribed"])
    if not len(transcribed):
        raise SonantError("dev has no transcripts to tune decoding on")
    is_duplicate = pd.Series(dev.get_audio_ids()[transcribed]).duplicated().to_numpy()
    return dev.select_subset(transcribed[~is_duplicate]).sample_duration(max_duration_s)


def _tune_beam_search(
    evaluator: DecodingEvaluator, initial: DecodingStrategy, settings: TuneSettings
) -> Trial:
    """Compass search: repeats a step while it lowers the cost, and halves the step size when none does."""
    narrow = initial.with_settings(beam=min(initial.settings.beam, MAX_TUNING_BEAM))
    fixed, max_trials = settings.fixed_weights, settings.trials
    if not initial.settings.phone_priors:  # no phoneme head
        fixed |= {"phone_weight": 0}
    initial_points = [narrow.with_settings(**weights | fixed) for weights in INITIAL_WEIGHTS]
    distinct_points = list({point.settings: point for point in initial_points}.values())[:max_trials]
    best = _get_best_trial(map(evaluator.run_trial, distinct_points))
    tried, step_size = {point.settings for point in distinct_points}, 1.0
    directions = [
        {name: delta for name, delta in direction.items() if name not in fixed}
        for direction in SEARCH_DIRECTIONS
        if best.strategy.settings.phone_weight or not any("phone" in name for name in direction)
    ]
    with create_progress_bar() as bar:
        task = bar.add_task("Tuning", total=max_trials)
        while step_size > 0.2:
            previous = best
            for direction, step in product(directions, (step_size, -step_size)):
                while len(tried) < max_trials and best.cost[0]:
                    if (candidate := _step_weights(best.strategy, direction, step)).settings in tried:
                        break
                    tried.add(candidate.settings)
                    best = _get_best_trial([best, evaluator.run_trial(candidate)])
                    bar.advance(task)
            if best is previous:
                step_size /= 2
    if narrow.settings == initial.settings:
        return best
    return evaluator.run_trial(best.strategy.with_settings(beam=initial.settings.beam))


def _step_weights(strategy: DecodingStrategy, direction: dict[str, float], step: float) -> DecodingStrategy:
    """Returns `strategy` unchanged if the step would make a non-negative weight negative."""
    weights = {
        name: round(getattr(strategy.settings, name) + step * delta, 3) for name, delta in direction.items()
    }
    is_valid = all(value >= 0 or name in ("word_bonus", "blank_penalty") for name, value in weights.items())
    return strategy.with_settings(**weights) if is_valid else strategy
