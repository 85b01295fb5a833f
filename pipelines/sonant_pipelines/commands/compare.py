"""`sonant compare`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from sonant.errors import SonantError
from sonant.scoring.comparison_format import (
    GROUP_HEADER,
    Comparison,
    format_comparison_summary,
    iter_group_tables,
)
from sonant_pipelines.commands.inspect import parse_source, print_escaped
from sonant_pipelines.commands.transcribe import MODEL_HELP
from sonant_pipelines.project import layout

if TYPE_CHECKING:
    import pandas as pd

    from sonant_pipelines.project.params import Params

_MODEL_HELP = f"{MODEL_HELP} In a project, also a version number, champion or challenger."


def compare(
    model_a: Annotated[str, Argument(metavar="A", help=_MODEL_HELP)],
    model_b: Annotated[str, Argument(metavar="B", help="The model whose changes from A are reported.")],
    test: Annotated[
        Path | None, Option(metavar="SOURCE", help="Test corpus. Default: the project's test set.")
    ] = None,
    lang: Annotated[str | None, Option(help="Language of --test. Default: the project's, or en.")] = None,
    limit: Annotated[int, Option(min=0, help="Maximum rows of each list and table.")] = 10,
    as_json: Annotated[bool, Option("--json", help="Print everything as one JSON object.")] = False,
    device: Annotated[
        Literal["auto", "cpu", "cuda"] | None, Option(help="Default: the project's compute.device, or auto.")
    ] = None,
) -> None:
    """Compare two models on one test set: the paired interval, groups, and fixed and broken utterances."""
    from sonant_pipelines.integrations.ray.cluster import get_local_device
    from sonant_pipelines.integrations.ray.tasks import use_ray_executor
    from sonant_pipelines.project.params import Params
    from sonant_pipelines.project.run_lock import load_effective_params

    if not test and not layout.PARAMS.exists():
        raise SonantError("there is no project here, so name a test corpus with --test")
    if lang and not test:
        raise SonantError("--lang applies only to --test; the project's test set has its own languages")
    from sonant_pipelines.stages.model_comparison import compare_model_specs

    params = load_effective_params() if layout.PARAMS.exists() else Params()
    specs = _expand_version(model_a, params.registry.name), _expand_version(model_b, params.registry.name)
    with use_ray_executor(device or params.compute.device):
        test_set = _load_test_set(params, test, lang)
        comparison = compare_model_specs(specs, test_set, device or get_local_device(params.compute))
    if as_json:
        print(json.dumps(comparison))
    else:
        print_escaped(_format_comparison(comparison, limit))


def _expand_version(spec: str, model_name: str) -> str:
    """An existing path takes precedence over a version number or an alias."""
    match = re.fullmatch(r"v?([0-9]+)|(champion|challenger)|@([\w-]+)", spec)
    if not match or Path(spec).exists():
        return spec
    return f"models:/{model_name}" + (f"/{match[1]}" if match[1] else f"@{match[2] or match[3]}")


def _load_test_set(params: "Params", test: Path | None, lang: str | None) -> "pd.DataFrame":
    from sonant.evaluation.promotion_test_set import load_corpus_test_set, load_source_test_set

    languages = params.ingest.get_default_languages() | ({"lang": lang} if lang else {})
    source = parse_source(path=test, **languages) if test else params.promote.test
    return load_source_test_set(source, params.ingest) if source else load_corpus_test_set(layout.CORPUS)


def _format_comparison(comparison: Comparison, limit: int) -> Iterator[str]:
    yield from format_comparison_summary(comparison)
    for title, rows in iter_group_tables(comparison, limit) if limit else ():
        table = [[title, *GROUP_HEADER], *rows]
        width = max(len(row[0]) for row in table)
        yield ""
        for name, *cells in table:
            yield (name.ljust(width) + "".join(cell.rjust(9) for cell in cells)).rstrip()
    for kind in "fixed", "broken":
        if utterances := comparison[kind][:limit]:
            yield from ("", f"{kind.title()} by B, {len(utterances):,} of {len(comparison[kind]):,}")
        for utterance in utterances:
            yield "  {id}: word errors {errors_a} -> {errors_b}".format(**utterance)
            for label, key in ("reference", "reference"), ("A", "hypothesis_a"), ("B", "hypothesis_b"):
                yield f"    {label:<10} {utterance[key]}"
