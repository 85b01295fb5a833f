"""Training objectives: data2vec, k-means targets, CTC and the joint speech-text tasks."""
