"""Upgrades a project created by an earlier release to the current pipeline."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from ruamel.yaml import YAML

from sonant.errors import SonantError
from sonant.utils.atomic_write import write_text_atomic
from sonant_pipelines.project import layout
from sonant_pipelines.project.overrides import dump_yaml
from sonant_pipelines.project.params import Params, load_params, read_yaml

# In the repository, a symlink to the root `dvc.yaml`. A wheel contains the file itself.
PIPELINE_TEMPLATE = Path(__file__).with_name("pipeline.yaml")

_OUTPUT_ROOTS = (layout.MODEL.parts[0], layout.METRICS.parts[0])

# Up to release 0.4, the training stages depended on these directories.
_ALL_SPLITS_PATHS = {str(layout.FEATURES), str(layout.LABELS)}

StageDefinition = dict[str, Any]


def find_missing_sections(params: Params) -> list[str]:
    """Return a YAML line with the default value for each tracked section that `params.yaml` lacks."""
    return [
        f"{section}: {'{}' if isinstance(value, dict) else value}"
        for section, value in params.dump_tracked_sections().items()
        if section not in params.model_fields_set
    ]


def find_outdated_stages() -> dict[str, str]:
    """Map each stage of `dvc.yaml` that would fail or stay stale in this release to the first reason.

    Custom stages, descriptions, command wrappers and other dependencies do not make a stage outdated.
    """
    stages, template = _get_stages(read_yaml(layout.PIPELINE)), _get_stages(read_yaml(PIPELINE_TEMPLATE))
    reasons = {
        name: next(_iter_differences(stages[name], expected), None) if name in stages else "is missing"
        for name, expected in template.items()
    }
    for name in stages.keys() - template.keys():
        if stages[name].get("cmd") == f"sonant stage {name}":
            reasons[name] = "does not exist in this release"
    return {name: reason for name, reason in reasons.items() if reason}


def require_up_to_date(params: Params) -> None:
    if lines := find_missing_sections(params):
        raise SonantError(
            f"{layout.PARAMS} has no {lines[0].partition(':')[0]}, which DVC tracks. For the default, add "
            f"`{lines[0]}`, or run `sonant upgrade` if an earlier release made this project."
        )
    if layout.PIPELINE.exists() and (outdated := find_outdated_stages()):
        name, reason = next(iter(outdated.items()))
        raise SonantError(f"{layout.PIPELINE} is outdated: the stage {name} {reason}. Run `sonant upgrade`.")


def upgrade_project() -> list[str]:
    """Add missing params sections, replace outdated stages after a backup, and describe the changes."""
    changes, lines, outdated = [], find_missing_sections(load_params()), find_outdated_stages()
    if lines:
        with layout.PARAMS.open("a") as file:
            file.write("\n".join(["", *lines, ""]))
        changes.append(f"Added to {layout.PARAMS}: {', '.join(lines)}")
    if outdated:
        backup_paths = (Path(f"{layout.PIPELINE}.old{number or ''}") for number in count())
        backup = next(path for path in backup_paths if not path.exists())
        backup.write_bytes(layout.PIPELINE.read_bytes())
        write_text_atomic(layout.PIPELINE, _render_upgraded_pipeline(set(outdated)))
        changes.append(
            f"Updated these stages in {layout.PIPELINE}: {', '.join(outdated)}. "
            f"If you had edited them, reapply your edits from {backup}."
        )
    return changes


def _render_upgraded_pipeline(outdated: set[str]) -> str:
    """Return the template, with the project's other stages, plots and top-level keys merged into it."""
    project, document = YAML().load(layout.PIPELINE) or {}, YAML().load(PIPELINE_TEMPLATE)
    for name, stage in _get_stages(project).items():
        template_stage = document["stages"].get(name, {})
        if name not in outdated and {**stage, "desc": None} != {**template_stage, "desc": None}:
            document["stages"][name] = stage
    document["plots"] += [plot for plot in project.get("plots") or () if plot not in document["plots"]]
    document.update({key: value for key, value in project.items() if key not in document})
    return dump_yaml(document)


def _get_stages(pipeline: Any) -> dict[str, StageDefinition]:
    return {name: stage or {} for name, stage in ((pipeline or {}).get("stages") or {}).items()}


def _iter_differences(stage: StageDefinition, expected: StageDefinition) -> Iterator[str]:
    if not re.search(rf"{re.escape(expected['cmd'])}\b", str(stage.get("cmd"))):
        yield f"does not run `{expected['cmd']}`"
    if expected.get("always_changed") and not stage.get("always_changed"):
        yield "lacks always_changed"
    # An entry `params.yaml: [KEY, ...]` tracks those keys, and `params.yaml:` tracks the whole file.
    params = _parse_entries(stage, "params")
    file_keys = params.get(str(layout.PARAMS), [])
    for key in expected.get("params", ()):
        if file_keys is not None and key not in [*params, *file_keys]:
            yield f"does not track the params section {key}"
    for path in expected.get("deps", ()):
        if not any(PurePath(path).is_relative_to(dependency) for dependency in _parse_entries(stage, "deps")):
            yield f"lacks the dependency {path}"
        for parent in _ALL_SPLITS_PATHS & _parse_entries(stage, "deps").keys():
            if PurePath(parent) in PurePath(path).parents:
                yield f"depends on all of {parent}, and so on test data"
    outputs, expected_outputs = (
        _parse_entries(definition, "outs", "metrics", "plots") for definition in (stage, expected)
    )
    for path, options in expected_outputs.items():
        if path not in outputs:
            yield f"lacks the output {path}"
        elif not (options or {}).items() <= (outputs[path] or {}).items():
            yield f"lacks the options {options} on {path}"
    for path in outputs.keys() - expected_outputs.keys():
        if stage.get("cmd") == expected["cmd"] and PurePath(path).parts[0] in _OUTPUT_ROOTS:
            yield f"lists the output {path}, which it does not write"


def _parse_entries(stage: StageDefinition, *fields: str) -> dict[str, Any]:
    """Map the `NAME` and `NAME: OPTIONS` entries of `fields` from normalised name to options."""
    entries = (entry for field in fields for entry in stage.get(field) or ())
    return {
        str(PurePath(str(name))): options
        for entry in entries
        for name, options in (entry if isinstance(entry, dict) else {entry: None}).items()
    }
