"""N-gram language models: estimation, ARPA files, tries and the pronunciation lexicon."""
