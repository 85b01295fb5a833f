"""The Markdown summary of a flow run."""

import json
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from sonant.scoring.comparison_format import (
    GROUP_HEADER,
    Comparison,
    format_comparison_summary,
    iter_group_tables,
)
from sonant_pipelines.project import layout, markdown

MAX_GROUP_ROWS = 6


class StepOutcome(NamedTuple):
    step: str
    result: str
    elapsed_s: float


def format_run_summary(
    outcomes: list[StepOutcome],
    overrides: list[str],
    mlflow_ui: str,
    failure: str = "",
    comparison: Comparison | None = None,
) -> str:
    results, parts = {outcome.step: outcome.result for outcome in outcomes}, []
    if failure:
        parts.append(f"**Failed:** {markdown.escape_text(failure)}")
    if "promote" in results:
        parts.append(f"**{markdown.escape_text(results['promote'])}**")
    if "register" in results:
        name, version, experiment, run = map(
            json.loads(layout.REGISTERED.read_bytes()).get, ("name", "version", "experiment", "run")
        )
        parts += [
            f"In MLflow: [the run]({mlflow_ui}/#/experiments/{experiment}/runs/{run}), and "
            f"[version {version} of {markdown.escape_text(name)}]"
            f"({mlflow_ui}/#/models/{name}/versions/{version}).",
            markdown.format_scores(json.loads(layout.METRICS.read_bytes())),
        ]
    if overrides:
        parts.append(f"Overrides: {markdown.escape_text(', '.join(overrides))}")
    rows = ((step, result, f"{seconds:.0f}") for step, result, seconds in outcomes if step != "promote")
    parts.append(markdown.format_table(["Step", "Outcome", "Seconds"], rows))
    return "\n\n".join([*parts, *(_format_comparison(comparison) if comparison else ())])


def _format_comparison(comparison: Comparison) -> Iterator[str]:
    yield "### The champion (A) and this run's model (B)"
    yield "\n".join(f"- {markdown.escape_text(line)}" for line in format_comparison_summary(comparison))
    for title, rows in iter_group_tables(comparison, MAX_GROUP_ROWS):
        yield markdown.format_table([markdown.escape_text(title), *GROUP_HEADER], rows)
    get_cells = itemgetter("id", "reference", "hypothesis_a", "hypothesis_b")
    for kind in filter(comparison.get, ("fixed", "broken")):
        yield markdown.format_table([kind.title(), "Reference", "A", "B"], map(get_cells, comparison[kind]))
