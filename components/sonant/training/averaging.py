"""Top-k checkpoint averaging."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector


class BestCheckpointAverager(nn.Module):
    """Stores trainable parameters, best first, as buffers so that training checkpoints include them."""

    weights: Tensor
    ranks: Tensor  # sort keys, [capacity, 2]

    def __init__(self, network: nn.Module, capacity: int) -> None:
        super().__init__()
        self.parameter_names = [name for name, p in network.named_parameters() if p.requires_grad]
        size = sum(parameter.numel() for parameter in self._get_trainable_parameters(network))
        self.register_buffer("weights", torch.zeros(capacity, size))
        self.register_buffer("ranks", torch.full((capacity, 2), torch.inf, dtype=torch.float64))

    def __len__(self) -> int:
        return int(self.ranks[:, 0].isfinite().sum())

    @torch.no_grad()
    def add_if_top_k(self, network: nn.Module, sort_key: tuple[float, float]) -> None:
        """Store the parameters of `network` if `sort_key` is among the `capacity` lowest."""
        position = sum(tuple(stored_key) < sort_key for stored_key in self.ranks.tolist())
        if position < len(self.ranks):
            weights = parameters_to_vector(self._get_trainable_parameters(network))
            for buffer, entry in (self.weights, weights), (self.ranks, sort_key):
                buffer[position + 1 :] = buffer[position:-1].clone()
                buffer[position] = torch.as_tensor(entry, dtype=buffer.dtype)

    @torch.no_grad()
    def load_average(self, network: nn.Module, count: int) -> None:
        parameters = self._get_trainable_parameters(network)
        average = self.weights[:count].mean(0).split([parameter.numel() for parameter in parameters])
        for parameter, values in zip(parameters, average, strict=True):
            parameter.copy_(values.view_as(parameter))

    def _get_trainable_parameters(self, network: nn.Module) -> list[nn.Parameter]:
        return [network.get_parameter(name) for name in self.parameter_names]
