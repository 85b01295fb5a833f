"""`sonant init`, `sonant upgrade` and `sonant stage`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from sonant_pipelines.project.layout import Stage
from sonant_pipelines.project.recipes import Recipe


def _make_source_option(help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="PATH", help=f"{help} Repeatable.")


def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    recipe: Annotated[
        Recipe | None, typer.Option(help="Default: demo, or adapt if data is provided.")
    ] = None,
    data: Annotated[list[Path] | None, _make_source_option("A transcribed corpus.")] = None,
    audio: Annotated[list[Path] | None, _make_source_option("Untranscribed audio.")] = None,
    text: Annotated[list[Path] | None, _make_source_option("Plain text.")] = None,
    dev: Annotated[list[Path] | None, _make_source_option("Dev corpus, for model selection.")] = None,
    test: Annotated[list[Path] | None, _make_source_option("Test corpus, for reported scores.")] = None,
    lang: Annotated[str, typer.Option(help="Language code of the text.")] = "en",
    start: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Pretrained model: a Hugging Face name or a directory. Default in adapt: by --lang.",
        ),
    ] = None,
    teacher: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Labels --audio: a Hugging Face name, a directory or a models:/ URI. Repeatable.",
        ),
    ] = None,
) -> None:
    """Create a project in which `dvc repro` trains a model."""
    from sonant.utils.console import log_message
    from sonant_pipelines.integrations.dvc.repository import init_repository
    from sonant_pipelines.project.scaffold import create_project

    paths = {"data": data, "audio": audio, "text": text, "dev": dev, "test": test}
    provided = {role: sources for role, sources in paths.items() if sources}
    recipe = create_project(directory, recipe, provided, lang, init_repository, start, teacher or ())
    log_message(
        f"Created a project from the {recipe} recipe. To train: cd {shlex.quote(str(directory))} && dvc repro"
    )


def upgrade() -> None:
    """Upgrade this project's dvc.yaml and params.yaml to the installed release."""
    from sonant.utils.console import log_message
    from sonant_pipelines.project.upgrade import upgrade_project

    log_message("\n".join(upgrade_project()) or "This project is up to date.")


def stage(name: Stage) -> None:
    """Run one stage, even if it is up to date. dvc.yaml calls this command."""
    from sonant_pipelines.stages.runner import run_stage

    run_stage(name)
