"""Creates a project directory from a recipe."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from string import Template

from sonant.corpus.readers.registry import detect_format
from sonant.errors import SonantError
from sonant.labeling.settings import FINETUNED_TEACHER
from sonant.models.checkpoints.files import HUB_NAME
from sonant.text.languages import parse_language
from sonant.utils.console import log_message
from sonant_pipelines.project import layout
from sonant_pipelines.project.recipes import Recipe
from sonant_pipelines.project.start_selection import format_download_note, select_start, select_teachers
from sonant_pipelines.project.upgrade import PIPELINE_TEMPLATE

PACKAGE_DIRECTORY = Path(str(resources.files(__package__)))

DEMO_DIRECTORY = PACKAGE_DIRECTORY / "demo"

DEMO_SOURCES = {
    "data": "train.jsonl",
    "dev": "dev.jsonl",
    "test": "test.jsonl",
    "audio": "untranscribed",
    "text": "text.txt",
}

ROLE_OPTIONS = {
    "data": {},
    "dev": {"split": "dev"},
    "test": {"split": "test"},
    "audio": {"use": "audio"},
    "text": {"use": "text"},
    "held_out": {"split": "dev+test"},
}

# For these recipes, --data is a directory with these subdirectories.
CORPUS_LAYOUTS = {
    Recipe.librispeech_1h: {
        "data": ["librispeech/train-1h"],
        "audio": ["librispeech/train-clean-5", "librispeech/train-other-4"],
        "text": ["text"],
        "held_out": ["librispeech/dev-clean-sample"],
    },
    Recipe.librispeech_base: {
        "data": ["train-clean-100", "train-clean-360", "train-other-500"],
        "dev": ["dev-other"],
        "test": ["test-clean", "test-other"],
    },
}

GITIGNORE_PATTERNS = ["/.sonant/", "/artifacts/", "/results/", "/mlflow.db*", "/mlruns/", "/dvc_plots/"]

_SELF_TRAINING_RECIPES = (Recipe.adapt, Recipe.distill)

_ENCODER_SECTION = re.compile(r"^encoder:.*\n( .*\n)*", re.MULTILINE)


SourcePaths = dict[str, list[Path]]
"""Source paths by role; a role is the name of a `sonant init` option."""


def create_project(
    directory: Path,
    recipe: Recipe | None,
    paths: SourcePaths,
    lang: str,
    init_repository: Callable[[Path], None] | None = None,
    start: str | None = None,
    teachers: Sequence[str] = (),
) -> Recipe:
    """Validate the inputs, call `init_repository(directory)`, write the files and return the recipe used."""
    recipe = recipe or (Recipe.adapt if paths or start else Recipe.demo)
    uses_demo = recipe == Recipe.demo and "data" not in paths
    paths = _expand_corpus_layout(recipe, paths)
    _check_sources(recipe, paths, uses_demo, lang)
    teachers = _resolve_teachers(directory, recipe, paths, lang, start, teachers)
    start = start and _format_model_source(directory, start, "--start")
    if "data" not in paths and "test" not in paths and not uses_demo:  # there is no train to draw test from
        paths = {"held_out" if role == "dev" else role: sources for role, sources in paths.items()}
        log_message("There is no --test, so half of the speakers of --dev are held out as test.")
    demo_copy = directory / DEMO_DIRECTORY.name
    for path in [directory / layout.PARAMS, directory / layout.PIPELINE, *[demo_copy] * uses_demo]:
        if path.exists():
            raise SonantError(f"{path} exists already. Choose a new directory for the project.")

    directory.mkdir(parents=True, exist_ok=True)
    if init_repository:
        init_repository(directory)
    if uses_demo:
        shutil.copytree(DEMO_DIRECTORY, demo_copy)
        paths = {role: demo + paths.get(role, []) for role, demo in get_demo_paths(demo_copy).items()}
    with (directory / ".gitignore").open("a") as file:
        file.write("\n".join(["", *GITIGNORE_PATTERNS, ""]))
    shutil.copyfile(PIPELINE_TEMPLATE, directory / layout.PIPELINE)
    params = render_params(recipe, paths, lang, directory, start, teachers)
    (directory / layout.PARAMS).write_text(params, "utf-8")
    choice = select_start(lang, start, recipe == Recipe.distill)
    if start or recipe in _SELF_TRAINING_RECIPES:
        log_message(choice.explanation)
    if "audio" in paths and recipe in _SELF_TRAINING_RECIPES:
        downloads = format_download_note([name for name in teachers if name != choice.encoder["start"]])
        log_message(f"The audio is labelled by the best on dev of: {', '.join(teachers)}.{downloads}")
    return recipe


def _resolve_teachers(
    directory: Path,
    recipe: Recipe,
    paths: SourcePaths,
    lang: str,
    start: str | None,
    requested: Sequence[str],
) -> list[str]:
    if recipe not in _SELF_TRAINING_RECIPES:
        if requested:
            raise SonantError(f"--teacher needs the adapt or distill recipe; {recipe} does not self-train")
        return []
    if "audio" not in paths and (requested or recipe == Recipe.distill):
        raise SonantError("a teacher needs untranscribed audio to label. Provide it with --audio.")
    if not requested:
        start = start if "audio" in paths else None
        return select_teachers(lang, "data" in paths, recipe == Recipe.distill, start)
    names = [
        name if name.startswith("models:/") else _format_model_source(directory, name, "--teacher")
        for name in requested
    ]
    return [*names, *[FINETUNED_TEACHER] * ("data" in paths)]


def _expand_corpus_layout(recipe: Recipe, paths: SourcePaths) -> SourcePaths:
    """Replace the first --data path with its subdirectories, if `recipe` has a corpus layout."""
    if recipe not in CORPUS_LAYOUTS or "data" not in paths:
        return paths
    root, *others = paths["data"]
    parts = {role: [root / name for name in names] for role, names in CORPUS_LAYOUTS[recipe].items()}
    if missing := [part for sources in parts.values() for part in sources if not part.is_dir()]:
        raise SonantError(f"the {recipe} recipe needs the directory {missing[0]}")
    provided = paths | {"data": others}
    return {
        role: sources for role in ROLE_OPTIONS if (sources := parts.get(role, []) + provided.get(role, []))
    }


def get_demo_paths(corpus: Path) -> SourcePaths:
    return {role: [corpus / name] for role, name in DEMO_SOURCES.items()}


def render_params(
    recipe: Recipe,
    paths: SourcePaths,
    lang: str,
    directory: Path,
    start: str | None = None,
    teachers: Sequence[str] = (FINETUNED_TEACHER,),
) -> str:
    language = {} if lang == "en" else {"lang": lang}
    lines = []
    for role, options in ROLE_OPTIONS.items():
        for path in paths.get(role, ()):
            lines.append(
                "- " + _format_mapping({"path": _format_source_path(directory, path)} | options | language)
            )
    template = (PACKAGE_DIRECTORY / "recipes" / f"{recipe}.yaml").read_text("utf-8")
    if start:  # it sets the architecture, so it replaces the recipe's section
        template = _ENCODER_SECTION.sub("encoder: $encoder\n", template)
    return Template(template).substitute(
        sources="\n    ".join(lines),
        pretrain_steps="auto" if "audio" in paths else 0,
        teachers=json.dumps(list(teachers), ensure_ascii=False),
        encoder=_format_mapping(select_start(lang, start, recipe == Recipe.distill).encoder),
    )


def _format_mapping(values: Mapping[str, str]) -> str:
    """JSON strings are valid YAML, whatever characters they contain."""
    fields = (f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
    return f"{{{', '.join(fields)}}}"


def _format_model_source(directory: Path, name: str, option: str) -> str:
    if (path := Path(name).expanduser()).is_dir():
        return _format_source_path(directory, path.resolve())
    if not HUB_NAME.fullmatch(name):
        raise SonantError(f"{option} {name} is neither a directory nor a Hugging Face name (owner/model)")
    return name


def _format_source_path(directory: Path, path: Path) -> str:
    """Relative inside the project, so that the project can be moved; absolute otherwise."""
    directory, path = directory.resolve(), path.parent.resolve() / path.name
    return os.path.normpath(path.relative_to(directory) if path.is_relative_to(directory) else path)


def _check_sources(recipe: Recipe, paths: SourcePaths, uses_demo: bool, lang: str) -> None:
    if parse_language(lang) != "en" and uses_demo:
        raise SonantError(f"the demo corpus is in English. Provide a corpus in {lang} with --data.")
    if not uses_demo and "data" not in paths:
        message = f"the {recipe} recipe needs transcribed speech. Provide it with --data"
        if recipe not in _SELF_TRAINING_RECIPES:
            raise SonantError(f"{message}.")
        if not paths.keys() >= {"audio", "dev"}:
            raise SonantError(f"{message}, or let a teacher label --audio and provide transcribed --dev.")
    for role, sources in paths.items():
        for path in sources:
            format = detect_format(path)
            if role in ("data", "dev", "test") and format == "text":
                raise SonantError(f"--{role} needs audio with transcripts, and {path} is plain text")
