"""Validation of an encoder-decoder, by generating its transcripts of dev."""

from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.settings import DecodingSettings
from sonant.decoding.strategy import GenerationStrategy
from sonant.evaluation.validation import DevMetrics, Validator
from sonant.inference.recognizer import Recognizer
from sonant.models.asr_model import AsrModel
from sonant.scoring.error_rates import build_error_table, to_percent
from sonant.text.normalizer import normalize
from sonant.training.distributed import DistributedContext

_COUNT_NAMES = ("errors", "words", "character_errors", "characters")


class GenerationValidator(Validator):
    def __init__(self, model: AsrModel, dev: LabeledDataset, context: DistributedContext) -> None:
        super().__init__(model.network, dev, context)
        self.model = model

    def compute_sums(self) -> dict[str, float]:
        engine = Recognizer(self.model, GenerationStrategy(DecodingSettings(method="greedy"))).engine
        references, hypotheses = [], []
        for lang, indices in self.dev.table.groupby("lang").indices.items():
            subset = self.dev.select_subset(indices)
            transcripts = Recognizer(engine.with_language(str(lang))).transcribe_features(
                subset.get_features()
            )
            references += [normalize(text, str(lang)) for text in subset.table["written_text"]]
            hypotheses += [normalize(transcript.text, str(lang)) for transcript in transcripts]
        counts = build_error_table(references, hypotheses, ()).sum()
        return {name: counts[name] for name in _COUNT_NAMES}

    def summarize_sums(self, totals: dict[str, float]) -> DevMetrics:
        return {
            "dev_wer": to_percent(totals["errors"], totals["words"]),
            "dev_cer": to_percent(totals["character_errors"], totals["characters"]),
        }

    def get_sort_key(self, metrics: DevMetrics) -> tuple[float, float]:
        return metrics["dev_wer"] + metrics["dev_cer"], metrics["dev_wer"]
