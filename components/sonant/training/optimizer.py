"""Muon for the hidden weight matrices, AdamW for everything else."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sonant.training.settings import LoopSettings
from sonant.training.shards import gather_tensor, get_local_tensors, map_whole_matrices
from sonant.utils.garbage_collection import suspend_full_gc

ADAM_BETAS = (0.9, 0.98)
MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
TRI_STAGE_INITIAL_SCALE = 0.01
# Per finite step. The scale halves on overflow, so about one float16 update in 500 is skipped.
LOSS_SCALE_GROWTH = 2 ** (1 / 500)
MAX_LOSS_SCALE = 2.0**16


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum, scaled to use AdamW's learning rate.

    `torch.optim.Muon` is unbatched and runs only in bfloat16, which many CPUs must emulate.
    """

    found_inf = torch.zeros(())
    """As in fused AdamW: 1 turns `step` into a no-op, without a host synchronisation."""

    def __init__(
        self,
        matrices: Iterable[nn.Parameter],
        lr: float,
        weight_decay: float,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__(
            [{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay}
        )
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        is_finite = 1 - self.found_inf
        for group in self.param_groups:
            if not (matrices := [matrix for matrix in group["params"] if matrix.grad is not None]):
                continue
            for matrix in matrices:
                if not self.state[matrix]:
                    self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
            buffers = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
            gradients = torch.stack([matrix.grad for matrix in matrices]).nan_to_num_(0, 0, 0)
            momenta = torch.stack(buffers).lerp_(gradients, is_finite * (1 - MOMENTUM))
            torch._foreach_copy_(get_local_tensors(buffers), get_local_tensors([momenta])[0].unbind())
            updates = map_whole_matrices(orthogonalize, gradients.lerp_(momenta, MOMENTUM).to(self.dtype))
            lr = is_finite * group["lr"]
            updates = gradients.copy_(updates).mul_(lr * 0.2 * math.sqrt(max(matrices[0].shape)))
            *weights, updates = get_local_tensors([*matrices, updates])
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            torch._foreach_sub_(weights, updates.unbind())


class ParameterUpdater:
    """Loss scaling, clipping and the optimizers. Nothing here reads a value from the device."""

    def __init__(self, module: nn.Module, settings: LoopSettings, dtype: torch.dtype) -> None:
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.parameters, self.max_gradient_norm = list(trainable.values()), settings.max_gradient_norm
        with suspend_full_gc():  # the first optimizer imports torch's compiler
            self.optimizers = build_optimizers(trainable, settings, dtype)
        # Losses are sums, so their gradients are large enough at a scale of 1.
        self.loss_scale = torch.ones((), device=self.parameters[0].device)
        self.uses_loss_scaling = dtype == torch.float16
        # A skipped update allocates the optimizer state, which checkpoints then restore in place.
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)
        self._step_optimizers(0, torch.ones_like(self.loss_scale))

    def state_dict(self) -> dict[str, Tensor]:
        return {"loss_scale": self.loss_scale} | {
            f"{index}/{name}": tensor
            for index, parameter in enumerate(self.parameters)
            for optimizer in self.optimizers
            for name, tensor in optimizer.state.get(parameter, {}).items()
        }

    def clear_gradients(self) -> None:
        """Weight decay and momentum skip a parameter whose gradient stays None."""
        for parameter in self.parameters:
            parameter.grad = None

    def zero_gradients(self) -> None:
        for gradient in self._get_gradients():
            gradient.zero_()

    def unscale_gradients(self, normalizer: Tensor) -> None:
        if gradients := self._get_gradients():
            torch._foreach_mul_(gradients, 1 / (normalizer * self.loss_scale))

    def apply_gradients(self, lr: float, loss: Tensor) -> Tensor:
        """Clip and apply the gradients, unless they or `loss` are not finite. Returns whether they were."""
        norm = gather_tensor(nn.utils.get_total_norm(self._get_gradients()))
        nn.utils.clip_grads_with_norm_(self.parameters, self.max_gradient_norm, norm)
        is_finite = (norm + loss).isfinite()
        self._step_optimizers(lr, (~is_finite).float())
        if self.uses_loss_scaling:
            self.loss_scale.mul_(torch.where(is_finite, LOSS_SCALE_GROWTH, 0.5)).clamp_(max=MAX_LOSS_SCALE)
        return is_finite

    def _get_gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def _step_optimizers(self, lr: float, found_inf: Tensor) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1)
            optimizer.found_inf = found_inf  # type: ignore[attr-defined]
            optimizer.step()


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration: move the singular values of [count, rows, columns] matrices towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def build_optimizers(
    parameters: dict[str, nn.Parameter], settings: LoopSettings, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    hidden, heads, decayed, undecayed = [], [], [], []
    for name, parameter in parameters.items():
        if name.endswith(("head.weight", "head.bias")):
            heads.append(parameter)
        elif parameter.ndim != 2:
            undecayed.append(parameter)
        elif settings.optimizer == "adamw" or name.endswith("embedding.weight"):
            decayed.append(parameter)
        else:
            hidden.append(parameter)
    decay, scale = settings.weight_decay, settings.head_rate_scale
    groups = [
        {"params": heads, "weight_decay": decay / scale, "lr_scale": scale},
        {"params": decayed, "weight_decay": decay},
        {"params": undecayed, "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, settings.learning_rate, ADAM_BETAS, fused=True)
    # The norm in `orthogonalize` underflows in float16.
    muon_dtype = torch.float32 if dtype == torch.float16 else dtype
    return [adamw, Muon(hidden, settings.learning_rate, decay, muon_dtype)] if hidden else [adamw]


def get_learning_rate(step: int, steps: int, settings: LoopSettings) -> float:
    """The learning rate at `step`, which is 1-based."""
    warmup_steps = max(1.0, settings.warmup_share * steps)
    decay_start = min(warmup_steps + settings.hold_share * steps, steps)
    decay_progress = max(0, step - decay_start) / (steps + 1 - decay_start)
    warmup_scale = min(1, step / warmup_steps)
    tri_stage_warmup = TRI_STAGE_INITIAL_SCALE + (1 - TRI_STAGE_INITIAL_SCALE) * warmup_scale
    scales = {
        "linear": warmup_scale * (1 - decay_progress),
        "cosine": warmup_scale * (1 + math.cos(math.pi * decay_progress)) / 2,
        "tri_stage": tri_stage_warmup * settings.final_scale**decay_progress,
        "inverse_sqrt": warmup_scale * min(1, math.sqrt(decay_start / step)),
    }
    return settings.learning_rate * scales[settings.schedule]
