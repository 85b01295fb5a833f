"""Tunes the decoding settings on dev, and writes the final model directory: the start, if that is better."""

import shutil
from dataclasses import replace

import pandas as pd

from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.strategy import DecodingStrategy
from sonant.evaluation.decoder_tuning import TuningResult, tune_decoder
from sonant.evaluation.start_comparison import create_start_recognizer, score_dataset
from sonant.features.store import FeatureStore
from sonant.inference.recognizer import Recognizer
from sonant.models.asr_model import AsrModel
from sonant.models.serialization import save_model
from sonant.text.formatting.tagger import Tagger
from sonant.training.summary import TrainingSummary
from sonant.utils.console import log_message
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages.scoring_models import load_start_model, load_start_weights, load_trained_model


def run(params: Params) -> None:
    dev = LabeledDataset.load(FeatureStore(layout.FEATURES), layout.LABELS, "dev")
    model, summary = load_trained_model(layout.SELFTRAINED, params), TrainingSummary.load(layout.SELFTRAINED)
    result = tune_decoder(model, layout.get_decoding_lm(), dev, params.tune, params.label.text)
    start = None if model.targets else load_start_model(params, dev, summary)
    start_result = start and _tune_start_if_better(start, model, result, dev, params)

    shutil.rmtree(layout.MODEL, ignore_errors=True)
    if start_result and (weights := load_start_weights(params)):
        save_model(weights, layout.MODEL)
        summary.model_copy(update={"kept_start": True}).save(layout.MODEL)
    else:
        shutil.copytree(layout.SELFTRAINED, layout.MODEL)
    strategy, trials = start_result or result
    strategy.save(layout.MODEL)
    if tagger := Tagger.load(layout.LANGUAGE_MODEL):
        tagger.save(layout.MODEL)
    layout.TUNING.parent.mkdir(exist_ok=True)
    trials.to_csv(layout.TUNING, index=False)
    if strategy.is_translation:
        log_message("The model translates with its attention decoder, which has nothing to tune.")
    elif isinstance(strategy, DecodingStrategy):
        log_message(_format_tuning_result(trials, len(dev), forced=params.tune.method != "auto"))


def _tune_start_if_better(
    start: AsrModel, trained: AsrModel, result: TuningResult, dev: LabeledDataset, params: Params
) -> TuningResult | None:
    """Return the start's tuning result if it beats `trained` on all of dev, each with its own decoder."""
    text, strategy = params.label.text, result.strategy
    trained_score = score_dataset(Recognizer(trained, strategy), dev, text)
    best_score = published_score = score_dataset(create_start_recognizer(start), dev, text)
    # Tuning is slow, so the start is first screened with the trained model's weights for beam search.
    uses_search = strategy.settings.method != "greedy"
    if (
        isinstance(strategy, DecodingStrategy)
        and uses_search
        and start.tokens.pieces == trained.tokens.pieces
    ):
        borrowed = create_start_recognizer(start).ctc.strategy
        borrowed = replace(borrowed, lm=strategy.lm, settings=strategy.with_settings(method="beam").settings)
        best_score = min(best_score, score_dataset(Recognizer(start, borrowed), dev, text))
    message = (
        f"Dev WER: the start {published_score.wer:.2f}% as published, "
        f"the trained model {trained_score.wer:.2f}% with {strategy.settings.method} decoding."
    )
    if best_score < trained_score:
        settings, network = params.tune, start.network
        if not network.token_head or (settings.method in ("rescore", "attention") and not network.decoder):
            settings = settings.model_copy(update={"method": "auto"})  # the start lacks that head
        start_result = tune_decoder(start, layout.get_decoding_lm(), dev, settings, text)
        start_score = score_dataset(Recognizer(start, start_result.strategy), dev, text)
        if published_score < start_score and settings.method == "auto":  # tuned on a sample of dev
            start_result, start_score = start_result.select_greedy(), published_score
        if start_score < trained_score:
            log_message(
                f"{message} The start is better, so its weights are kept and the training is discarded. "
                "Lower finetune.learning_rate, or add transcripts."
            )
            return start_result
    log_message(message)
    return None


def _format_tuning_result(trials: pd.DataFrame, dev_count: int, forced: bool) -> str:
    rates = trials[trials["best"]].set_index("method")["dev_wer"]
    method, count = trials.loc[trials["chosen"], ["method", "utterances"]].iloc[0]
    if forced:
        reason = ", as set by tune.method"
    else:
        reason = "" if rates[method] == rates.min() else ", since the lower WER is not significantly better"
    scope = "Dev WER" if count == dev_count else f"WER on {count:,} of the {dev_count:,} dev utterances"
    return (
        f"{scope}: {', '.join(f'{name} {wer:.2f}%' for name, wer in rates.items())}. Chose {method}{reason}."
    )
