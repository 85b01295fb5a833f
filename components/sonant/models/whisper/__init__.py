"""Whisper, built from the modules of transformers."""
