"""The sample rate and frame rate shared by all features and models."""

SAMPLE_RATE = 16_000
FRAMES_PER_S = 100
HOP_LENGTH = SAMPLE_RATE // FRAMES_PER_S
