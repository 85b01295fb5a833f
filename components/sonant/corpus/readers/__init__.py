"""Corpus format readers, which yield manifest entries without decoding audio; `registry` lists them."""
