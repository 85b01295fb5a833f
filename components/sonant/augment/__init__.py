"""Data augmentation of waveforms and spectrograms, per batch on the training device."""
