"""The factory of heteronym resolvers."""

from pathlib import Path
from typing import Literal

from sonant.errors import SonantError
from sonant.g2p.heteronyms.base import BuiltinResolver, Resolver
from sonant.g2p.heteronyms.model import BUNDLED_MODEL_DIRECTORY, load_model, load_pronunciations

ResolverKind = Literal["builtin", "contextual", "pos"]


def load_resolver(kind: ResolverKind = "builtin", model_directory: Path | None = None) -> Resolver:
    """`model_directory` is an output of `sonant heteronyms train`; the default is the bundled model."""
    directory = Path(model_directory or BUNDLED_MODEL_DIRECTORY)
    if kind == "builtin":
        return BuiltinResolver(load_model(directory))
    if kind == "contextual":  # Lazy imports: torch and NLTK take seconds to load.
        from sonant.g2p.heteronyms.contextual_resolver import load_contextual_resolver

        return load_contextual_resolver(directory)
    if kind == "pos":
        from sonant.g2p.heteronyms.pos_resolver import PosResolver

        return PosResolver(load_pronunciations(directory))
    raise SonantError(f"unknown heteronym resolver {kind!r}; choose builtin, contextual or pos")
