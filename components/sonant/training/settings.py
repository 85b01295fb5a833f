"""Settings of the training loop."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sonant.utils.settings import Settings, UnitFraction


class ComputeSettings(Settings):
    workers: PositiveInt = 1
    """Training processes, one per GPU. More than one, or a cluster at `RAY_ADDRESS`, runs under Ray Train."""
    restarts: NonNegativeInt = 5
    """Maximum restarts of a stage's workers by Ray Train after a worker or node failure."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` selects CUDA if available."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto`: bfloat16 if the hardware supports it natively, else float16 on a GPU and float32 on a CPU."""
    compile: Literal["auto", "always", "never"] = "auto"
    """Compile the layers with `torch.compile`. `auto`: on a GPU, for runs of at least 2,000 steps."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass. Enabled anyway if one utterance needs it."""
    fsdp: bool = False
    """Shard parameters, gradients and optimizer state over the workers, for a model too large for one GPU."""
    checkpoint_every_s: PositiveFloat = 60
    """Interval between the checkpoints from which an interrupted stage resumes."""


class LoopSettings(Settings):
    steps: NonNegativeInt | Literal["auto"] = "auto"
    """Optimizer steps. `auto` scales with the square root of the hours of audio."""
    batch_s: PositiveFloat = 40
    """Seconds of audio per step, including padding, summed over all workers."""
    gpu_batch_s: PositiveFloat | None = None
    """On GPUs, raises `batch_s` to this per GPU, and `learning_rate` by the square root of that factor."""
    sampling_alpha: float = Field(1, ge=0, le=1)
    """Corpora are sampled in proportion to size to this power: 1 is proportional, 0 is uniform."""
    accumulate: PositiveInt = 1
    """Gradient accumulation: micro-batches per worker and step. Doubled when GPU memory runs out."""
    learning_rate: PositiveFloat = 3e-3
    """Peak learning rate, reached after warm-up."""
    head_rate_scale: PositiveFloat = 1
    """Learning rate multiplier for the output heads."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """`muon` uses Muon for hidden weight matrices and AdamW for the other parameters."""
    schedule: Literal["linear", "cosine", "tri_stage", "inverse_sqrt"] = "linear"
    """Learning rate decay: linear or cosine to 0, exponential to `final_scale`, or 1/√step."""
    warmup_share: UnitFraction = 0.05
    """Fraction of the steps for learning rate warm-up."""
    hold_share: UnitFraction = 0
    """Fraction of the steps at the peak learning rate, after warm-up."""
    final_scale: float = Field(0.01, gt=0, le=1)
    """Final learning rate of `tri_stage`, as a fraction of the peak."""
    freeze_steps: NonNegativeInt = 0
    """Initial steps during which the encoder is frozen and only the heads train."""
    frozen_layers: NonNegativeInt | Literal["auto"] = 0
    """Lower layers to freeze, with the front end. `auto` depends on the encoder size and the device."""
    layer_drop: UnitFraction = 0
    """LayerDrop: the probability of skipping each layer in a step."""
    weight_decay: NonNegativeFloat = 0.3
    """Applied to weight matrices only."""
    max_gradient_norm: PositiveFloat = 5
    """Gradient clipping threshold (global L2 norm)."""
