"""Audio input: decoding, resampling, archive formats and fingerprints."""
