"""The lower layers of Whisper's encoder under a new CTC head."""
