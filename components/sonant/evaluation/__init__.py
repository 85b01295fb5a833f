"""Validation, decoder tuning, linear probing, label error detection and the promotion gate."""
