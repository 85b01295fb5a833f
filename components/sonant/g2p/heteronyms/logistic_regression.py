"""Fits a linear head by MAP logistic regression, with parameters shared across words through POS tags."""

from typing import NamedTuple

import numpy as np
import torch

from sonant.g2p.heteronyms.features import PAD_ID
from sonant.g2p.heteronyms.linear_head import LinearHead, pack_cue_keys

MAX_ITERATIONS = 120
MIN_CUE_WEIGHT = 0.01


class PriorStd(NamedTuple):
    """The standard deviation of the Gaussian prior on each weight group; zero freezes the group."""

    specific: np.ndarray | float  # Weights of one pronunciation; a scalar, or one value per feature.
    shared: np.ndarray | float  # Weights shared by all pronunciations with a POS tag.
    bias: float
    neighbour: float = 0  # Cue weights of tokens at a distance of at most 2.
    bag_of_words: float = 0  # Cue weights of the other context tokens.


class TrainingBatch(NamedTuple):
    candidates: np.ndarray  # [examples, candidates]; the examples of a word are contiguous.
    targets: np.ndarray  # [examples]: columns of `candidates`.
    log_priors: np.ndarray  # [examples, candidates]: added to the head's scores.
    features: np.ndarray
    tokens: np.ndarray | None = None


def fit_head(
    base_head: LinearHead, batch: TrainingBatch, tags: np.ndarray, prior_std: PriorStd
) -> LinearHead:
    """Returns the MAP estimate under a prior centred on `base_head`. `tags` is [pronunciations, tags]."""
    delta = _HeadDelta(base_head, batch, tags, prior_std)
    optimizer = torch.optim.LBFGS(
        delta.parameters(), max_iter=MAX_ITERATIONS, history_size=8, line_search_fn="strong_wolfe"
    )

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = delta.compute_loss()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return delta.apply_to(base_head)


class _HeadDelta(torch.nn.Module):
    """The update to a head, in prior standard deviations. A word's first pronunciation is the reference."""

    def __init__(
        self, base_head: LinearHead, batch: TrainingBatch, tags: np.ndarray, prior_std: PriorStd
    ) -> None:
        super().__init__()
        starts = np.flatnonzero(np.diff(batch.candidates[:, 0], prepend=-1))
        reference_ids, sizes = batch.candidates[starts, 0], np.diff(starts, append=len(batch.targets))
        alternatives = batch.candidates[starts, 1:]
        is_padding = batch.candidates[:, 1:] == batch.candidates[:, :1]
        self.trained_ids = alternatives[alternatives != reference_ids[:, None]]
        self.counts = (alternatives != reference_ids[:, None]).sum(1).tolist()
        self.reference_ids = np.repeat(reference_ids, self.counts)
        self.tags = _to_tensor(tags / tags.sum(1, keepdims=True))
        self.targets = torch.from_numpy(batch.targets)
        base_logits = batch.log_priors + base_head.compute_scores(
            batch.candidates, batch.features, batch.tokens
        )
        self.base_logits = _to_tensor(np.where(is_padding, -1e4, base_logits[:, 1:] - base_logits[:, :1]))
        # The bias is the weight of an extra constant feature.
        features = np.pad(base_head.standardize(batch.features), ((0, 0), (0, 1)), constant_values=1)
        self.features = _to_tensor(features).split(sizes.tolist())
        dim = batch.features.shape[1]
        self.specific_std = _to_tensor(np.append(np.broadcast_to(prior_std.specific, dim), prior_std.bias))
        self.shared_std = _to_tensor(
            np.append(np.broadcast_to(prior_std.shared, dim), np.max(prior_std.shared))
        )
        self._index_cues(batch, is_padding, prior_std)
        self.specific = torch.nn.Parameter(torch.zeros(len(self.trained_ids), dim + 1))
        self.shared = torch.nn.Parameter(torch.zeros(tags.shape[1], dim + 1))
        self.cues = torch.nn.Parameter(torch.zeros(len(self.keys)))

    def _index_cues(self, batch: TrainingBatch, is_padding: np.ndarray, prior_std: PriorStd) -> None:
        tokens = np.full((len(batch.targets), 1), PAD_ID) if batch.tokens is None else batch.tokens
        keys = pack_cue_keys(batch.candidates[:, 1:], tokens)
        is_neighbour = keys & 7 > 0
        is_valid = (
            ~is_padding[:, :, None]
            & (is_neighbour | (tokens[:, None] != PAD_ID))
            & (batch.tokens is not None)
        )
        self.keys, indices = np.unique(keys[is_valid], return_inverse=True)
        self.cue_std = _to_tensor(np.where(self.keys & 7, prior_std.neighbour, prior_std.bag_of_words))
        self.cue_indices = torch.from_numpy(indices)
        self.logit_indices = torch.from_numpy(np.flatnonzero(is_valid) // keys.shape[2])

    def compute_loss(self) -> torch.Tensor:
        contrasts = self.tags[self.trained_ids] - self.tags[self.reference_ids]
        weights = self.specific * self.specific_std + contrasts @ (self.shared * self.shared_std)
        scores = torch.cat([
            torch.nn.functional.pad(features @ weight.T, (0, self.base_logits.shape[1] - len(weight)))
            for features, weight in zip(self.features, weights.split(self.counts), strict=True)
        ])  # fmt: skip
        cues = (self.cues * self.cue_std).index_select(0, self.cue_indices)
        scores = (scores + self.base_logits).flatten().index_add(0, self.logit_indices, cues).view_as(scores)
        nll = torch.nn.functional.cross_entropy(
            torch.nn.functional.pad(scores, (1, 0)), self.targets, reduction="sum"
        )
        return nll + sum(parameter.square().sum() for parameter in self.parameters()) / 2

    @torch.no_grad()
    def apply_to(self, base_head: LinearHead) -> LinearHead:
        delta = (self.tags @ (self.shared * self.shared_std)).numpy()
        delta[self.trained_ids] += (self.specific * self.specific_std).numpy()
        cues = (self.cues * self.cue_std).numpy()
        kept = np.abs(cues) >= MIN_CUE_WEIGHT
        keys, indices = np.unique(np.append(base_head.cue_keys, self.keys[kept]), return_inverse=True)
        return base_head._replace(
            weights=base_head.weights + delta[:, :-1],
            bias=base_head.bias + delta[:, -1],
            cue_keys=keys,
            cue_weights=np.bincount(indices, np.append(base_head.cue_weights, cues[kept])).astype(np.float32),
        )


def _to_tensor(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float32))
