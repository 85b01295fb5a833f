"""The wav2vec 2.0 family: wav2vec2, HuBERT, WavLM and data2vec-audio."""
