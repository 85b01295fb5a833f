"""Pseudo-labels for untranscribed audio."""
