"""Markdown for the MLflow and Prefect UIs, with user text escaped."""

import re
from collections.abc import Iterable, Mapping

from sonant.scoring.error_rates import format_rates


def escape_text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#!$:@])", r"\\\1", " ".join(str(value).split()))


def format_table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *(map(escape_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_bullets(items: Mapping[str, object]) -> str:
    return "\n".join(f"- {escape_text(name)}: {escape_text(value)}" for name, value in items.items())


def format_scores(metrics: dict[str, dict]) -> str:
    """Format the contents of `metrics.json`."""
    return format_bullets({name: format_rates(rates) for name, rates in metrics.items()})
