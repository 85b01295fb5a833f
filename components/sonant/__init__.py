"""Train a speech recogniser from untranscribed audio, a little transcribed audio and plain text."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sonant.g2p.converter import G2P
    from sonant.inference.recognizer import Recognizer

__all__ = ["G2P", "Recognizer"]

_LAZY_IMPORTS = {"G2P": "sonant.g2p.converter", "Recognizer": "sonant.inference.recognizer"}


def __getattr__(name: str) -> Any:
    """Import lazily, so that G2P and the CLI start without importing torch."""
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'sonant' has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)
