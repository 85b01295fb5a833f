"""Forced alignment of long recordings with untimed, inexact transcripts."""
