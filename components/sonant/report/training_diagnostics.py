"""Diagnoses collapse, blank-only output and overfitting from a stage's metric history."""

from typing import Literal, NamedTuple

import pandas as pd

from sonant.training import collapse

_BLANK_ONLY_CER = 99.5

_NOT_LEARNING_CER = 90

_OVERFITTING_ADVICE = "The best weights on dev are kept. Add speech or strengthen augmentation."


class Diagnosis(NamedTuple):
    name: str
    severity: Literal["good", "warning", "bad", "neutral"]
    reason: str


def diagnose_training(stage: str, history: pd.DataFrame) -> Diagnosis:
    if history.empty:
        return Diagnosis("Skipped", "neutral", "This stage took no steps.")
    return _diagnose_pretraining(history) if stage == "pretrain" else _diagnose_supervised(stage, history)


def _diagnose_pretraining(history: pd.DataFrame) -> Diagnosis:
    last = history.ffill().iloc[-1]
    if evidence := collapse.detect_collapse({str(name): value for name, value in last.items()}):
        advice = "Lower pretrain.learning_rate, or raise pretrain.teacher_decay."
        return Diagnosis(
            "Collapsed", "bad", f"The output no longer depends on the input: {evidence}. {advice}"
        )
    reason = "The targets and the predictions keep varying with the audio."
    if "probe_per" in history and len(rates := history["probe_per"].dropna().tolist()) > 1:
        reason += f" A linear probe's phoneme error rate went from {rates[0]:.1f}% to {rates[-1]:.1f}%."
        if rates[-1] >= rates[0]:
            return Diagnosis("No gain", "warning", reason)
    if last["loss"] > 1.1 * history["loss"].min():
        reason += " The loss may rise in a healthy run, since the teacher's targets grow richer."
    return Diagnosis("Learning", "good", reason)


def _diagnose_supervised(stage: str, history: pd.DataFrame) -> Diagnosis:
    if "dev_cer" not in history:
        return Diagnosis("Not validated", "neutral", "No validation ran; only the training loss is known.")
    validations = history.assign(loss=history["loss"].ffill()).dropna(subset="dev_cer")
    if "dev_decoder_loss" in validations and not validations["dev_loss"].any():
        return _diagnose_translation(validations["dev_decoder_loss"])
    first, last = validations.iloc[0], validations.iloc[-1]
    if last["dev_cer"] >= _BLANK_ONLY_CER and last.get("dev_blank_share", 1) > 0.99:
        reason = (
            f"The model outputs only blanks on dev, as is normal early in CTC training; raise {stage}.steps."
        )
        return Diagnosis("Blank-only", "bad", reason)
    if validations["dev_cer"].min() > _NOT_LEARNING_CER:
        advice = f"Check that the transcripts match the audio, then raise {stage}.steps."
        return Diagnosis("Not learning", "bad", f"Dev CER never fell below {_NOT_LEARNING_CER}%. {advice}")
    if evidence := _detect_overfitting(validations):
        return Diagnosis(
            "Overfitting",
            "warning",
            f"{evidence}, while the training loss kept falling. {_OVERFITTING_ADVICE}",
        )
    reason = f"Dev CER went from {first['dev_cer']:.1f}% to {last['dev_cer']:.1f}%"
    earlier_best = validations["dev_cer"].iloc[: max(1, len(validations) * 2 // 3)].min()
    if last["dev_cer"] < 0.9 * earlier_best:
        return Diagnosis(
            "Learning", "good", f"{reason}, and fell in the last third too: more steps may help."
        )
    if validations["dev_cer"].min() < first["dev_cer"] or len(validations) == 1 or not last["dev_cer"]:
        return Diagnosis("Learning", "good", f"{reason}, and has plateaued.")
    return Diagnosis("No gain", "warning", f"{reason}, and never improved on the first validation.")


def _diagnose_translation(losses: pd.Series) -> Diagnosis:
    """Uses the decoder's dev loss, since there is no CER without transcripts."""
    trend = f"The decoder's dev loss went from {losses.iloc[0]:.2f} to {losses.iloc[-1]:.2f}"
    if losses.iloc[-1] > 1.15 * losses.min() + 0.05:
        return Diagnosis(
            "Overfitting", "warning", f"{trend}, after a minimum of {losses.min():.2f}. {_OVERFITTING_ADVICE}"
        )
    return Diagnosis("Learning", "good", f"{trend}.")


def _detect_overfitting(validations: pd.DataFrame) -> str:
    """Describes the evidence, if any. Dev loss rises with confidence alone, so CER must also have stalled."""
    last, best = validations.iloc[-1], validations.loc[validations["dev_cer"].idxmin()]
    if last["dev_cer"] > 1.1 * best["dev_cer"] + 1 and last["loss"] < best["loss"]:
        return (
            f"Dev CER rose from {best['dev_cer']:.1f}% at step {best['step']:,.0f} to {last['dev_cer']:.1f}%"
        )
    if "dev_loss" in validations and validations["dev_loss"].notna().any():
        best = validations.loc[validations["dev_loss"].idxmin()]
        stalled = last["dev_cer"] > 0.95 * best["dev_cer"] > 0
        if stalled and last["dev_loss"] > 1.15 * best["dev_loss"] + 0.05 and last["loss"] < best["loss"]:
            minimum = f"{best['dev_loss']:.2f} at step {best['step']:,.0f}"
            return f"Dev loss rose from {minimum} to {last['dev_loss']:.2f}"
    return ""
