"""Options that several commands share."""

from typing import Annotated, Literal

from typer import Option

PrecisionOption = Annotated[
    Literal["auto", "float32", "bfloat16", "int8"], Option(help="auto lowers it for large models.")
]

DeviceOption = Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto uses a GPU if available.")]
