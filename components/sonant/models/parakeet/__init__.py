"""Parakeet CTC: a FastConformer encoder and a CTC head on SentencePiece tokens."""
