"""Heteronym (homograph) disambiguation: selects a word's pronunciation from its sentence."""
