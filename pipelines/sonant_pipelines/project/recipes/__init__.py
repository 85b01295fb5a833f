"""Recipes: `params.yaml` templates in which `$sources` is replaced by the project's data."""

from enum import StrEnum


class Recipe(StrEnum):
    demo = "demo"
    small = "small"
    an4 = "an4"
    adapt = "adapt"
    distill = "distill"
    librispeech_1h = "librispeech-1h"
    librispeech_base = "librispeech-base"
