"""Per-run params overrides. DVC reads only `params.yaml`, so they are written there and then reverted."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ruamel.yaml import YAML, YAMLError

from sonant.errors import SonantError
from sonant.utils.atomic_write import write_text_atomic
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params, load_params, validate_params

_MISSING = object()


@contextmanager
def override_params(overrides: Sequence[str]) -> Iterator[Params]:
    """Each override is `section.key=value`, with a YAML value."""
    params = load_params()
    if overrides:
        original = layout.PARAMS.read_bytes().decode()
        overridden, params = apply_overrides(original, overrides)
        keys = [
            _find_outermost_new_key(YAML().load(original), override.partition("=")[0])
            for override in overrides
        ]
        write_text_atomic(layout.OVERRIDE_JOURNAL, json.dumps([original, overridden, keys]))
        write_text_atomic(layout.PARAMS.resolve(), overridden)
    try:
        yield params
    finally:
        revert_overrides()


def apply_overrides(text: str, overrides: Sequence[str]) -> tuple[str, Params]:
    document = YAML().load(text)
    for override in overrides:
        key, equals, value = override.partition("=")
        try:
            if not equals:
                raise ValueError("missing =")
            _set_nested(document, key, YAML(typ="safe").load(value))
        except (YAMLError, LookupError, TypeError, ValueError) as error:
            raise SonantError(
                f"{override!r} is not a valid override (expected KEY=VALUE): {error}"
            ) from error
    overridden = dump_yaml(document)
    return overridden, validate_params(YAML(typ="safe").load(overridden), "an override")


def revert_overrides() -> bool:
    """Return whether there were any overrides to revert."""
    if not layout.OVERRIDE_JOURNAL.exists():
        return False
    write_text_atomic(layout.PARAMS.resolve(), _render_reverted_params())
    layout.OVERRIDE_JOURNAL.unlink()
    return True


def load_params_without_overrides() -> Params:
    if layout.OVERRIDE_JOURNAL.exists():
        return apply_overrides(_render_reverted_params(), [])[1]
    return load_params()


def _render_reverted_params() -> str:
    """Return the text of `params.yaml` without the overrides, preserving the user's later edits."""
    original, overridden, keys = json.loads(layout.OVERRIDE_JOURNAL.read_bytes())
    if (current_text := layout.PARAMS.read_bytes().decode()) in (original, overridden):
        return original
    load_params()  # reports an invalid edit
    before, during, current = map(YAML().load, (original, overridden, current_text))
    for key in keys:
        if _get_nested(current, key) == _get_nested(during, key) is not _MISSING:
            _set_nested(current, key, _get_nested(before, key))
    return dump_yaml(current)


def _find_outermost_new_key(document: Any, key: str) -> str:
    """Return `key`, or its outermost parent section that `document` lacks."""
    parent = key.rpartition(".")[0]
    if parent and _get_nested(document, parent) in (None, _MISSING):
        return _find_outermost_new_key(document, parent)
    return key


def _parse_subscript(container: Any, name: str) -> int | str:
    return int(name) if isinstance(container, list) else name


def _get_nested(document: Any, key: str) -> Any:
    with suppress(LookupError, TypeError):
        for name in key.strip().split("."):
            document = document[_parse_subscript(document, name)]
        return document
    return _MISSING


def _set_nested(container: Any, key: str, value: Any) -> None:
    name, _, rest = key.strip().partition(".")
    subscript = _parse_subscript(container, name)
    if rest:
        if _get_nested(container, name) in (None, _MISSING):
            container[subscript] = {}
        _set_nested(container[subscript], rest, value)
    elif value is _MISSING:
        del container[subscript]
    else:
        container[subscript] = value


def dump_yaml(document: Any) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1000
    yaml.indent(sequence=4, offset=2)
    yaml.dump(document, text)
    return text.getvalue()
