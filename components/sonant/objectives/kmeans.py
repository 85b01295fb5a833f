"""Frame-level targets from online k-means on MFCCs."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sonant.augment.spectrogram import warp_frequency
from sonant.features.log_mel import compute_log_mel, make_constant_tensor
from sonant.features.settings import FeatureSpec
from sonant.training.distributed import DistributedContext
from sonant.utils.padding import instance_norm

NUM_CEPSTRA = 13

VTLN_WARP_FACTORS = (1, 0.86, 0.93, 1.075, 1.16)

# EMA decay per step.
CENTROID_DECAY = 0.97


class OnlineKMeans(nn.Module):
    """Each centroid is an exponential moving average of the vectors assigned to it."""

    totals: Tensor
    batch_totals: Tensor

    def __init__(self, cluster_count: int, width: int) -> None:
        super().__init__()
        # Per-cluster vector sums, with the count in the last column.
        self.register_buffer("totals", torch.zeros(cluster_count, width + 1))
        self.register_buffer("batch_totals", torch.zeros(cluster_count, width + 1), persistent=False)

    def assign_clusters(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each vector's squared distance to the nearest centroid, and that centroid's id."""
        sums, counts = self.totals[:, :-1], self.totals[:, -1]
        centroids = sums / counts.clamp(min=1e-20)[:, None]
        squared_norms = centroids.square().sum(1).masked_fill(counts == 0, torch.inf)
        distances, ids = F.linear(vectors, -2 * centroids, squared_norms).min(-1)
        return distances + vectors.square().sum(-1), ids

    def reset_statistics(self) -> None:
        self.batch_totals.zero_()

    def accumulate_statistics(self, vectors: Tensor, ids: Tensor, valid: Tensor) -> None:
        rows = F.pad(vectors, (0, 1), value=1) * valid[..., None]
        self.batch_totals.index_add_(0, ids.flatten(), rows.flatten(0, -2))

    def update_centroids(self, context: DistributedContext) -> None:
        """Update the centroids with the statistics that all ranks accumulated since the last reset."""
        batch = context.all_reduce_sum(self.batch_totals).nan_to_num(0, 0, 0)
        self.totals.copy_(torch.where(batch[:, -1:] > 0, CENTROID_DECAY * self.totals + batch, self.totals))


class MfccKMeansQuantizer(OnlineKMeans):
    """Assigns one cluster id per `stride` feature frames.

    Applies vocal tract length normalisation (VTLN) with the warp factor that minimises each utterance's
    quantisation error, so that clusters depend more on the phoneme and less on the speaker.
    """

    def __init__(self, cluster_count: int, spec: FeatureSpec, stride: int) -> None:
        super().__init__(cluster_count, 2 * NUM_CEPSTRA)
        self.spec, self.stride = spec, stride

    @torch.no_grad()
    def forward(self, features: Tensor, lengths: Tensor, valid: Tensor) -> Tensor:
        """Returns cluster ids with the shape of `valid`, the non-padding mask at `stride`."""
        with torch.autocast(features.device.type, enabled=False):
            spectra = compute_log_mel(features, lengths, self.spec)
            spectra = spectra[:, : valid.shape[1] * self.stride].unflatten(1, (-1, self.stride)).mean(2)
            factors = VTLN_WARP_FACTORS[:1] if self.spec.kind == "external" else VTLN_WARP_FACTORS
            warped = compute_warped_mfcc(spectra, valid, make_constant_tensor(np.array(factors), spectra))
            distances, ids = self.assign_clusters(warped)
            # Until there are centroids, assign the unwarped vectors at random.
            has_centroids = self.totals.any()
            best = (
                (distances * valid).sum(2).argmin(0) * has_centroids,
                torch.arange(len(valid), device=valid.device),
            )
            ids = ids[best].where(has_centroids, torch.randint_like(ids[0], len(self.totals)))
        self.accumulate_statistics(warped[best], ids, valid)
        return ids


def compute_warped_mfcc(spectra: Tensor, valid: Tensor, warps: Tensor) -> Tensor:
    """Returns MFCCs with per-utterance CMVN, and their deltas: [warps, batch, frames, 26]."""
    bins, orders = spectra.shape[2], torch.arange(NUM_CEPSTRA, device=spectra.device)
    identity = torch.eye(bins, device=spectra.device)
    dct = torch.cos((torch.arange(bins, device=spectra.device)[:, None] + 0.5) * math.pi / bins * orders)
    transforms = warp_frequency(identity.expand(len(warps), -1, -1), warps) @ dct
    mfcc = (spectra @ transforms[:, None]).flatten(0, 1)
    mask = valid.repeat(len(warps), 1)
    # Down-weight the higher coefficients, which depend more on the speaker than on the phoneme.
    weighted = instance_norm(mfcc, mask) * mask[..., None] / (1 + orders / 4)
    padded = F.pad(weighted, (0, 0, 1, 1))
    return torch.cat([weighted, (padded[:, 2:] - padded[:, :-2]) / 2], 2).unflatten(0, (len(warps), -1))
