"""Corpus ingestion: format readers, validation, train/dev/test splitting and leakage removal."""
