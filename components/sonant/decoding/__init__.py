"""Decoding of emissions to text: greedy, CTC beam search, attention search, biasing and subtitles."""
