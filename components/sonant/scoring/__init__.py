"""Edit alignment, error rates and significance tests."""
