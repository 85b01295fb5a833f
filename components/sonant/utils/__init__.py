"""Shared utilities: console output, settings, file I/O, devices, padding and parallel maps."""
