"""Text normalisation, tokenizers and vocabularies."""
