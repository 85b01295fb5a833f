"""The training stages: pretraining, fine-tuning and self-training."""
