"""Grapheme-to-phoneme conversion for English, Mandarin and the languages of espeak-ng."""
