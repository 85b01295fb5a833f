"""`sonant score`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_MAX_LISTED_IDS = 10
_UNMATCHED_ID_WARNINGS = {
    "missing": "References with no hypothesis, whose words count as deleted",
    "extra": "Hypotheses with no reference, which are not scored",
}


def score(
    reference: Annotated[Path, Argument(metavar="REF", help="References, as `id words...` lines.")],
    hypothesis: Annotated[Path, Argument(metavar="HYP", help="Hypotheses, in any order.")],
    lang: Annotated[
        str | None, Option(help="Normalisation language. Default: zh or en, keeping accents.")
    ] = None,
    verbatim: Annotated[bool, Option("--verbatim", help="Disable text normalisation.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Print the word and character error rates of HYP against REF."""
    from sonant.scoring.error_rates import format_rates
    from sonant.scoring.file_scoring import score_files

    result = score_files(reference, hypothesis, lang, verbatim)
    for kind, warning in _UNMATCHED_ID_WARNINGS.items():
        if ids := result[kind]:
            more = f" and {len(ids) - _MAX_LISTED_IDS:,} more" if len(ids) > _MAX_LISTED_IDS else ""
            print(f"{warning}: {' '.join(ids[:_MAX_LISTED_IDS])}{more}", file=sys.stderr)
    if as_json:
        print(json.dumps(result))
    else:
        print(format_rates(result))
        print(
            "Substituted {substitutions:,}, deleted {deletions:,}, inserted {insertions:,}".format(**result)
        )
        print("Normaliser: {normalizer}, version {normalizer_version}".format(**result))
