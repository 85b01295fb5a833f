"""The training loop, optimizers, checkpoints and distributed context."""
