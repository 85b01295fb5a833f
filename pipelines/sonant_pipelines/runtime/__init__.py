"""Process supervision, signal handling and telemetry opt-outs."""
