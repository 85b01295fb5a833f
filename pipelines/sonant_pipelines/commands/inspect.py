"""`sonant inspect`: a dry run of ingest on one source."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sonant.errors import SonantError

if TYPE_CHECKING:
    from sonant.corpus.settings import Source

_MAX_EXAMPLES = 3
_MAX_RARE_CHARACTERS = 10
_CONTROL_CHARACTERS = re.compile("[\0-\x1f\x7f-\x9f]")


def inspect(
    source: Annotated[Path, typer.Argument(help="Manifest, directory or text file.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="List all accepted and rejected entries.")] = False,
    format: Annotated[str | None, typer.Option(help="Source format. Default: auto-detect.")] = None,
    column: Annotated[list[str] | None, typer.Option(help="Column mapping, such as text=sentence.")] = None,
    value: Annotated[list[str] | None, typer.Option(help="Value mapping, such as split:blind=test.")] = None,
    metadata: Annotated[list[str] | None, typer.Option(help="Column to keep as metadata only.")] = None,
    time_unit: Annotated[str | None, typer.Option(help="s, ms, samples, or seconds per frame.")] = None,
    use: Annotated[str, typer.Option(help="Part of the source to use: all, audio or text.")] = "all",
    lang: Annotated[str, typer.Option(help="Language code or name of the text.")] = "en",
) -> None:
    """Print a corpus's statistics and validation errors, without training."""
    from sonant.corpus.inspection import inspect_source
    from sonant.corpus.settings import IngestSettings

    columns = dict(pair.partition("=")[::2] for pair in column or ())
    values: dict[str, dict[str, str]] = defaultdict(dict)
    for mapping in value or ():
        if not (match := re.fullmatch("(.+?):(.*)=(.+)", mapping)):
            raise SonantError(f"--value {mapping}: expected FIELD:OLD=NEW, such as split:blind=test")
        values[match[1]][match[2]] = match[3]
    options = {"columns": columns, "values": values, "metadata": metadata or [], "time_unit": time_unit}
    settings = IngestSettings()
    report = inspect_source(
        parse_source(path=source, format=format, use=use, lang=lang, **options), settings, as_json
    )
    if as_json:
        print(json.dumps(report))
        return
    print_escaped(
        [*_format_summary(report["summary"]), *_format_rejects(report, settings.max_rejected_share)]
    )


def print_escaped(lines: Iterable[str]) -> None:
    """Escape control characters so that corpus text cannot inject terminal escape sequences."""
    for line in lines:
        escaped = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], line)
        print(escaped.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def parse_source(**options: Any) -> "Source":
    from pydantic import ValidationError

    from sonant.corpus.settings import Source

    try:
        return Source(**options)
    except ValidationError as error:
        details = error.errors()[0]
        option, cause = str(details["loc"][0]).removesuffix("s"), details["msg"].removeprefix("Value error, ")
        raise SonantError(f"--{option.replace('_', '-')} {details['input']}: {cause}") from error


def _format_summary(summary: dict[str, Any]) -> Iterator[str]:
    yield "{name}: {rows:,} rows, format {format}".format(**summary)
    for index, (name, usage) in enumerate(summary["columns"].items()):
        yield f"  {'' if index else 'columns':<13}{name}: {usage}"
    if summary["utterances"]:
        yield "  audio        {utterances:,} utterances, {hours:.2f} h".format(**summary)
        yield "  transcribed  {transcribed:,} utterances, {transcribed_hours:.2f} h".format(**summary)
        yield f"  speakers     {summary['speakers'] or 'unknown'}"
        yield "  rates        " + ", ".join(
            f"{rate}{' Hz' * rate.isdigit()} ({count:,})" for rate, count in summary["rates"].items()
        )
        yield "  duration     " + ", ".join(
            f"{name} {value:g} s" for name, value in summary["duration_s"].items()
        )
    if summary["text_lines"]:
        yield "  text         {text_lines:,} lines".format(**summary)
    if rare := summary["unusual_characters"][:_MAX_RARE_CHARACTERS]:
        yield "  rare chars   " + ", ".join("{character!r} x{count:,}".format(**entry) for entry in rare)


def _format_rejects(report: dict[str, Any], limit: float) -> Iterator[str]:
    summary, by_kind = report["summary"], defaultdict(list)
    yield "  rejected     {rejected:,} invalid, {left_out:,} skipped".format(**summary)
    for reject in report["rejected"]:
        by_kind[reject["kind"]].append(reject)
    for kind, rejects in sorted(by_kind.items(), key=lambda item: -len(item[1])):
        yield f"    {len(rejects):,} x {kind}"
        yield from ("      {id} at {place}: {reason}".format(**reject) for reject in rejects[:_MAX_EXAMPLES])
    if summary["rejected"] > limit * summary["rows"]:
        yield f"Ingest would fail: more than {limit:.0%} of the rows are invalid (ingest.max_rejected_share)."
