"""Restores case, punctuation and written numbers in normalised text. Only training needs torch."""
