"""Validation during training, and checkpoint selection by dev metrics."""

from abc import ABC, abstractmethod

import pandas as pd
import torch
from torch import Tensor, nn

from sonant.dataset.batch import LabelBatch
from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.greedy import decode_greedy
from sonant.inference.backend import UtteranceEmissions
from sonant.inference.torch_backend import compute_emissions
from sonant.models.asr_model import AsrModel
from sonant.objectives.ctc import compute_ctc_loss
from sonant.objectives.finetune_batches import collate_decoder_labels
from sonant.objectives.losses import compute_cross_entropy
from sonant.scoring.error_rates import build_error_table, to_percent
from sonant.training.averaging import BestCheckpointAverager
from sonant.training.callbacks import Callback, is_interval_step
from sonant.training.distributed import DistributedContext

DevMetrics = dict[str, float]


SUM_NAMES = ("frames", "blanks", "loss", "tokens", "decoder_loss", "decoder_targets")


class Validator(ABC):
    """Computes dev metrics. Each rank evaluates its shard of dev; all ranks return the same metrics."""

    def __init__(self, network: nn.Module, dev: LabeledDataset, context: DistributedContext) -> None:
        self.network, self.context = network, context
        self.dev = dev.select_subset(slice(context.rank, None, context.world_size))

    @torch.no_grad()
    def compute_metrics(self) -> DevMetrics:
        was_training = self.network.training
        self.network.eval()
        with self.context.autocast():
            sums = self.compute_sums()
        self.network.train(was_training)
        values = torch.tensor(list(sums.values()), dtype=torch.float64, device=self.context.device)
        return self.summarize_sums(dict(zip(sums, self.context.all_reduce_sum(values).tolist(), strict=True)))

    @abstractmethod
    def compute_sums(self) -> dict[str, float]:
        """Counts and summed losses over `dev`, which may be empty. Every rank must return the same keys."""

    @abstractmethod
    def summarize_sums(self, totals: dict[str, float]) -> DevMetrics:
        """Convert the sums over all ranks to metrics whose names start with `dev_`."""

    @abstractmethod
    def get_sort_key(self, metrics: DevMetrics) -> tuple[float, float]:
        """Lower is better."""


class ValidationCallback(Callback):
    """Validates `count` times at equal intervals, and keeps the `top_k` best parameters in host memory."""

    def __init__(self, validator: Validator, count: int, top_k: int) -> None:
        self.validator, self.count = validator, count
        self.snapshots = BestCheckpointAverager(validator.network, min(top_k, count))

    def state_dict(self) -> dict[str, Tensor]:
        return self.snapshots.state_dict()

    def reads_parameters(self, step: int, steps: int) -> bool:
        return is_interval_step(step, steps, self.count)

    def on_step_end(self, step: int, steps: int, metrics: dict[str, float]) -> DevMetrics:
        if not self.reads_parameters(step, steps):
            return {}
        dev_metrics = self.validator.compute_metrics()
        self.snapshots.add_if_top_k(self.validator.network, self.validator.get_sort_key(dev_metrics))
        return dev_metrics

    def load_best_average(self) -> int:
        """Load the average of the top k snapshots, for the k that is best on dev. Returns k."""
        sort_keys = {1: tuple(self.snapshots.ranks[0].tolist())}
        for count in range(2, len(self.snapshots) + 1):
            self.snapshots.load_average(self.validator.network, count)
            sort_keys[count] = self.validator.get_sort_key(self.validator.compute_metrics())
        best = min(sort_keys, key=sort_keys.__getitem__)
        self.snapshots.load_average(self.validator.network, best)
        return best


class CtcValidator(Validator):
    """Greedy CTC decoding, with the losses of the CTC head and of any decoder."""

    def __init__(self, model: AsrModel, dev: LabeledDataset, context: DistributedContext) -> None:
        super().__init__(model.network, dev, context)
        self.model = model

    def compute_sums(self) -> dict[str, float]:
        network, tokens, table = self.model.network, self.model.tokens, self.dev.table
        hypotheses, sums = [""] * len(table), dict.fromkeys(SUM_NAMES, 0.0)
        for index, emissions in compute_emissions(network, self.dev.get_features()):
            hypotheses[index] = decode_greedy(emissions.tokens, tokens, network.encoder.stride).text
            for name, value in self._compute_utterance_sums(emissions, table.iloc[index]).items():
                sums[name] += value
        transcribed = table["transcribed"].to_numpy()
        counts = build_error_table(table["text"], hypotheses, tokens.spec.symbols)[transcribed].sum()
        return sums | {name: counts[name] for name in ("errors", "words", "character_errors", "characters")}

    def summarize_sums(self, totals: dict[str, float]) -> DevMetrics:
        metrics = {
            "dev_wer": to_percent(totals["errors"], totals["words"]),
            "dev_cer": to_percent(totals["character_errors"], totals["characters"]),
            "dev_loss": totals["loss"] / max(totals["tokens"], 1),
            "dev_blank_share": totals["blanks"] / max(totals["frames"], 1),
        }
        if self.model.network.decoder:
            metrics["dev_decoder_loss"] = totals["decoder_loss"] / max(totals["decoder_targets"], 1)
        return metrics

    def _compute_utterance_sums(self, emissions: UtteranceEmissions, row: pd.Series) -> dict[str, float]:
        decoder, blank_id = self.model.network.decoder, self.model.tokens.blank_id
        frames = len(emissions.tokens)
        blank_count = int((emissions.tokens.argmax(1) == blank_id).sum())
        sums: dict[str, float] = {"frames": frames, "blanks": blank_count}
        if frames and row["transcribed"]:
            loss = compute_ctc_loss(
                torch.from_numpy(emissions.tokens)[None],
                torch.tensor([frames]),
                LabelBatch.collate([row["tokens"]]),
                blank_id,
            )
            sums |= {"loss": float(loss), "tokens": len(row["tokens"])}
        if frames and decoder:
            batch = collate_decoder_labels(decoder, [row["target_tokens"]], [row["target_lang"]])
            batch = batch.to(self.context.device)
            memory = torch.from_numpy(emissions.hidden)[None].to(self.context.device)
            log_probs = decoder(batch.inputs, memory, torch.ones_like(memory[..., 0], dtype=torch.bool))
            sums |= {
                "decoder_loss": float(compute_cross_entropy(log_probs, batch, smoothing=0)),
                "decoder_targets": int(batch.target_count),
            }
        return sums

    def get_sort_key(self, metrics: DevMetrics) -> tuple[float, float]:
        """Includes CER because some languages have no spaces, and WER ties on small sets."""
        if self.model.targets:
            return metrics["dev_decoder_loss"], metrics["dev_loss"]
        return metrics["dev_wer"] + metrics["dev_cer"], metrics["dev_loss"]
