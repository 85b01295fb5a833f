"""Sonant's own encoder: a filterbank front end, then convolution and ALiBi attention layers."""
