"""Decodes a dataset with every scored strategy, from one forward pass."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.greedy import decode_greedy
from sonant.decoding.strategy import DecodingStrategy
from sonant.evaluation.start_comparison import transcribe_dataset
from sonant.inference.batching import ChunkEmissions, concatenate_emissions
from sonant.inference.recognizer import Recognizer
from sonant.models.asr_model import AsrModel
from sonant.scoring.error_rates import build_error_table
from sonant.text.languages import get_base_language
from sonant.text.normalizer import normalize
from sonant.text.settings import TextSettings
from sonant.utils.console import create_progress_bar

_TEXT_COLUMNS = [
    *("reference", "hypothesis", "greedy"),
    *("phones", "heard_phones", "target_lang", "target", "translation"),
]


def decode_dataset(
    recognizer: Recognizer, utterances: LabeledDataset, with_phones: bool, settings: TextSettings
) -> pd.DataFrame:
    """Builds the input table of `sonant.scoring.metrics`, without `start`. `clip` is the audio id.

    An encoder-decoder's `greedy` is null, since it needs a second pass of the model.
    Hypotheses are normalised like the references, since a pretrained model may output "ok", for example.
    """
    labels = utterances.table.reset_index(drop=True)
    if recognizer.model.network.token_head:
        texts = _decode_with_ctc(recognizer, utterances, with_phones, settings)
    else:
        hypotheses = transcribe_dataset(recognizer, utterances, settings).to_numpy()
        texts = pd.DataFrame({"reference": labels["text"], "hypothesis": hypotheses})
    table = labels[["id", "split", "source", "transcribed"]].assign(
        clip=utterances.get_audio_ids(), duration_s=labels["frames"] / FRAMES_PER_S
    )
    table, symbols = table.join(texts.reindex(columns=_TEXT_COLUMNS)), get_symbols(recognizer.model, settings)
    return table.join(build_error_table(table["reference"], table["hypothesis"], symbols))


def get_symbols(model: AsrModel, settings: TextSettings) -> tuple[str, ...]:
    """Return the non-linguistic symbols that scoring ignores."""
    return model.tokens.spec.symbols if model.network.token_head else settings.symbols


def _decode_with_ctc(
    recognizer: Recognizer, utterances: LabeledDataset, with_phones: bool, settings: TextSettings
) -> pd.DataFrame:
    labels, model, strategy = utterances.table, recognizer.model, recognizer.ctc.strategy
    greedy = strategy.with_settings(method="greedy")
    needs_search = not strategy.is_translation and strategy.settings.method != "greedy"
    get_translator = cache(lambda language: strategy.with_settings(language=language))

    def decode_text(chunks: list[ChunkEmissions], method: DecodingStrategy, lang: str) -> str:
        return normalize(recognizer.ctc.decode_chunks(chunks, method).text, lang, settings)

    def decode_utterance(label: dict[Any, Any], chunks: list[ChunkEmissions]) -> dict[str, str]:
        lang, target_lang = label["lang"], label["target_lang"]
        texts: dict[str, str] = {}
        if not label["transcribed"] or get_base_language(lang) != get_base_language(target_lang):
            output = (
                decode_text(chunks, get_translator(target_lang), target_lang)
                if strategy.is_translation
                else ""
            )
            texts |= {"target_lang": target_lang, "target": label["target_text"], "translation": output}
        if not label["transcribed"]:
            return texts | {"reference": texts["target"], "hypothesis": texts["translation"]}
        texts |= {"reference": label["text"], "greedy": decode_text(chunks, greedy, lang)}
        texts["hypothesis"] = decode_text(chunks, strategy, lang) if needs_search else texts["greedy"]
        if with_phones and model.phones and len(label["phones"]):
            texts["phones"] = model.phones.decode(label["phones"])
            log_probs = concatenate_emissions(chunks).phones
            texts["heard_phones"] = decode_greedy(log_probs, model.phones, stride=1).text
        return texts

    records, emissions = labels.to_dict("records"), compute_segment_emissions(recognizer, utterances)
    decoded = {
        index: decode_utterance(records[index], chunks) for indices, chunks in emissions for index in indices
    }
    return pd.DataFrame([decoded[index] for index in range(len(labels))], columns=_TEXT_COLUMNS)


def compute_segment_emissions(
    recognizer: Recognizer, utterances: LabeledDataset
) -> Iterator[tuple[np.ndarray, list[ChunkEmissions]]]:
    """Yields (utterance indices, emissions) once for each distinct audio segment."""
    audio_ids, features = utterances.get_audio_ids(), utterances.get_features()
    groups = list(pd.Series(audio_ids).groupby(audio_ids).indices.values())
    with create_progress_bar() as bar:
        emissions = recognizer.ctc.compute_chunk_emissions([features[indices[0]] for indices in groups])
        yield from bar.track(zip(groups, emissions, strict=True), len(groups), description="Decoding")
