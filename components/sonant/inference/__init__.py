"""Transcription of recordings: the recognizer, chunking, VAD, batching, backends and quantization."""
