"""`sonant heteronyms train|evaluate|predict`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from sonant.errors import SonantError

if TYPE_CHECKING:
    from sonant.g2p.heteronyms.dataset import Example
    from sonant.g2p.heteronyms.pronunciations import PronunciationTable

app = Typer(help="Train and evaluate a heteronym classifier.", no_args_is_help=True, rich_markup_mode=None)

DataArgument = Annotated[
    list[Path], Argument(help="NeMo manifests, WikipediaHomographData TSV files, or directories of them.")
]
ModelOption = Annotated[
    Path | None, Option(help="A model directory from `train`. Default: the bundled model.")
]
ResolverOption = Annotated[Literal["builtin", "contextual", "pos"], Option(help="The resolver to use.")]
TextFieldOption = Annotated[str, Option(help="The manifest field that contains the sentence.")]
DEFAULT_TEXT_FIELD = "text_graphemes"


@app.command()
def train(
    data: DataArgument,
    out: Annotated[Path, Option(help="A new or empty output directory.")],
    heteronyms: Annotated[
        Literal["builtin", "contextual"], Option(help="contextual trains both heads.")
    ] = "builtin",
    readings: Annotated[
        Path | None, Option(help="A TSV file of additional pronunciations, like wordids.tsv.")
    ] = None,
    model: ModelOption = None,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Initialise the heads to zero.")] = False,
    encoder: Annotated[str | None, Option(help="A hub name or directory; implies contextual.")] = None,
    text: Annotated[
        list[Path] | None, Option(help="Plain text to pretrain a context network on; implies --from-scratch.")
    ] = None,
    unlabelled: Annotated[
        list[Path] | None, Option(help="Plain text to pseudo-label; implies contextual.")
    ] = None,
    cache: Annotated[Path | None, Option(help="A cache file for the encoder's hidden states.")] = None,
    text_field: TextFieldOption = DEFAULT_TEXT_FIELD,
) -> None:
    """Train the model on labelled sentences."""
    from sonant.g2p.heteronyms.model import BUNDLED_MODEL_DIRECTORY, load_pronunciations, save_model
    from sonant.utils.console import log_message

    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise SonantError(f"{out} exists and is not an empty directory; choose another --out")
    model_directory = model or BUNDLED_MODEL_DIRECTORY
    table = load_pronunciations(model_directory)
    if readings:
        table = table.merge_file(readings)
    examples, skipped = _load_examples(data, table, text_field)

    from sonant.g2p.heteronyms.training import TrainingConfig, train_model  # Lazy: imports torch.

    config = TrainingConfig(
        model_directory,
        from_scratch,
        heteronyms == "contextual",
        encoder,
        text or (),
        unlabelled or (),
        cache,
    )
    save_model(out, *train_model(examples, table, config))
    log_message(f"Trained on {len(examples)} examples, skipped {len(skipped)}. The model is in {out}")


@app.command()
def evaluate(
    data: DataArgument,
    heteronyms: ResolverOption = "builtin",
    model: ModelOption = None,
    bare: Annotated[bool, Option("--bare", help="Evaluate in uppercase, without punctuation.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, including every error.")] = False,
    text_field: TextFieldOption = DEFAULT_TEXT_FIELD,
) -> None:
    """Print the percentage of labelled spans whose predicted phones are correct."""
    from sonant.g2p.heteronyms.evaluation import evaluate_resolver
    from sonant.g2p.heteronyms.resolver import load_resolver

    resolver = load_resolver(heteronyms, model)
    examples, skipped = _load_examples(data, resolver.pronunciations, text_field)
    report = evaluate_resolver(
        resolver, [example.to_transcript_style() for example in examples] if bare else examples
    )
    if as_json:
        _print_json(report | {"skipped": skipped})
    else:
        counts = f"{len(report['mistakes'])} wrong of {len(examples)}, {len(skipped)} skipped"
        print(f"accuracy {report['accuracy']:.2f}% ({counts})")


@app.command()
def predict(
    data: DataArgument,
    heteronyms: ResolverOption = "builtin",
    model: ModelOption = None,
    text_field: TextFieldOption = DEFAULT_TEXT_FIELD,
) -> None:
    """Print a JSON line for each input record, in order, with the pronunciation of each span."""
    from sonant.g2p.heteronyms.dataset import read_records
    from sonant.g2p.heteronyms.evaluation import predict_records
    from sonant.g2p.heteronyms.resolver import load_resolver
    from sonant.utils.console import log_message

    resolver = load_resolver(heteronyms, model)
    for record in predict_records(resolver, read_records(data, resolver.pronunciations, text_field)):
        if record["skipped"]:
            log_message(f"skipped {record['place']}: {record['skipped']}")
        _print_json(record)


def _load_examples(
    data: list[Path], table: "PronunciationTable", text_field: str
) -> tuple[list["Example"], list[str]]:
    from sonant.g2p.heteronyms.dataset import extract_examples, read_records
    from sonant.utils.console import log_message

    examples, skipped = extract_examples(read_records(data, table, text_field), table)
    for line in skipped:
        log_message(f"skipped {line}")
    if not examples:
        raise SonantError(f"no usable labelled span in {', '.join(map(str, data))}")
    return examples, skipped


def _print_json(record: dict) -> None:
    sys.stdout.buffer.write(f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace"))
