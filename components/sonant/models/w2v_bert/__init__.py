"""w2v-BERT 2.0: a Conformer encoder on filterbanks, with the CTC vocabulary files of wav2vec 2.0."""
