"""Low-rank adaptation (LoRA), through peft."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from sonant.errors import SonantError


@contextmanager
def train_low_rank(module: nn.Module, rank: int, merge_scale: float = 1) -> Iterator[None]:
    """Train only adapters on the trainable linear layers of `module`; merge them into the weights on exit.

    The adapters are initialised from torch's global random state, and their scale is 1 until the merge.
    """
    from peft import LoraConfig, LoraModel  # imports transformers, which takes seconds
    from peft.tuners.lora import LoraLayer

    names = [
        name
        for name, child in module.named_modules()
        if isinstance(child, nn.Linear) and child.weight.requires_grad
    ]
    if not names:
        raise SonantError("lora_rank is set, but all pretrained layers are frozen; lower frozen_layers")
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    # A regular expression, because peft matches a list of names by suffix.
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(names).replace(".", r"\."))
    adapted = LoraModel(module, config, "default")
    yield
    for layer in module.modules():
        if isinstance(layer, LoraLayer):
            layer.scale_layer(merge_scale)
    adapted.merge_and_unload()
    for parameter in trainable:
        parameter.requires_grad = True
