"""Feature extraction: filterbanks, the per-recording cache and the sharded feature store."""
