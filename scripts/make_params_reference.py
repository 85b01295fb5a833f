"""Prints docs/params.md, from the schema's descriptions and defaults.

python scripts/make_params_reference.py > docs/params.md
"""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from sonant_pipelines.project.params import Params, find_settings_class

INTRODUCTION = """\
# Params

Every key of `params.yaml`. An omitted key takes its default, but each section up to `registry`
must be present, even if empty (`featurize: {}`), because DVC tracks it. An unknown key or an invalid value
fails validation before any stage runs.

`scripts/make_params_reference.py` generates this page from the schema."""
KEY_SEPARATORS = {list: "[].", tuple: "[].", dict: ".NAME."}
UNEXPANDED_KEYS = {"pretrain.augment", "promote.test"}


def format_rows(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        nested = find_settings_class(field.annotation)
        if not nested or field.annotation is not nested:
            yield format_row(prefix + name, field)
        if nested and prefix + name not in UNEXPANDED_KEYS:
            yield from format_rows(
                nested, prefix + name + KEY_SEPARATORS.get(get_origin(field.annotation), ".")
            )


def format_row(key: str, field: FieldInfo) -> str:
    value = field.get_default(call_default_factory=True)
    default = (
        "required" if field.is_required() else f"`{value if isinstance(value, str) else json.dumps(value)}`"
    )
    description = " ".join(str(field.description).split()).replace("|", r"\|")
    if get_origin(field.annotation) is Literal:
        description += f" One of {', '.join(f'`{value}`' for value in get_args(field.annotation))}."
    return f"| `{key.partition('.')[2] or key}` | {default} | {description} |"


def main() -> None:
    print(INTRODUCTION)
    for name, field in Params.model_fields.items():
        section = find_settings_class(field.annotation)
        print(f"\n## {name}\n\n| Key | Default | Meaning |\n|---|---|---|")
        print(*(format_rows(section, name + ".") if section else [format_row(name, field)]), sep="\n")


if __name__ == "__main__":
    main()
