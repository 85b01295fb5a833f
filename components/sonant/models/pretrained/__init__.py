"""Locating and loading pretrained Hugging Face and Sonant checkpoints."""
