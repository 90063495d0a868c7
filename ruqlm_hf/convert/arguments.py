"""Gather a native checkpoint's constructor arguments: from inside it, from a JSON file, and from the caller."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruqlm_base.errors import RuqLMError

from ..models.configuration import NATIVE_NAMES
from .checkpoint import Record
from .native import Layout

logger = logging.getLogger(__name__)

# A later holder wins: `args` is often the whole training script's, and `model_args` the constructor's own.
_HOLDERS = ("hyper_parameters", "args", "config", "model", "model_config", "model_args")
_FILES = ("model_args.json", "args.json", "model_config.json", "config.json", "params.json")


def gather_arguments(
    layout: Layout, file: Path, stored: Mapping[str, Any], json_file: Path | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The checkpoint's own arguments, completed from a JSON file, then overridden by those the caller gave."""
    arguments = _extract(layout, stored)
    beside = [path for name in (f"{file.stem}.json", *_FILES) if (path := file.with_name(name)).is_file()]
    for path in [json_file] if json_file else beside:
        try:
            found = _extract(layout, _read_json(path, file.stem))
            if clash := next((name for name in found if name in arguments and arguments[name] != found[name]), None):
                raise RuqLMError(f"{path} says {clash}={found[clash]!r}, against the stored {arguments[clash]!r}")
        except RuqLMError as error:
            if json_file:
                raise
            logger.warning("%s; ignored that file", error)  # it may belong to another run
            continue
        if found.keys() - arguments.keys():
            logger.info("read the arguments in %s", path)
            arguments |= found
        elif json_file and not found:
            raise RuqLMError(f"{path} holds none of {layout.name}'s arguments, such as n_heads")
    for name, value in given.items():
        if not (own := _extract(layout, {name: value})):
            raise RuqLMError(f"a native {layout.name} has no argument {name}")
        [(name, value)] = own.items()
        if name in arguments and (old := arguments[name]) != value:
            if name == "n_heads" and isinstance(old, int):
                raise RuqLMError(f"its stored arguments say n_heads={old}, not {value}; leave out --n-heads")
            logger.warning("used %s=%r in place of the stored %r", name, value, old)
        arguments[name] = value
    return arguments


def _extract(layout: Layout, holder: Any, depth: int = 3) -> dict[str, Any]:
    """The arguments of this architecture in a dict or a pickled object, under their native or their Llama names."""
    fields = getattr(holder, "fields", {}) if isinstance(holder, Record) else holder
    if not isinstance(fields, Mapping) or not depth:
        return {}
    ours = {NATIVE_NAMES.get(name, name): name for name in layout.arguments}
    found = {
        ours[field]: _number(value)
        for name, value in fields.items()
        if (field := NATIVE_NAMES.get(name, name)) in ours and value is not None
    }
    for key in _HOLDERS:
        found |= _extract(layout, fields.get(key), depth - 1)
    return found


def _number(value: Any) -> Any:
    """A size may be stored as 4.0, and YAML reads 1e-5 as text."""
    with suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read_json(path: Path, checkpoint_name: str) -> Any:
    """One file may hold the arguments of several checkpoints, each under its name."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RuqLMError(f"{path} is not valid JSON: {error}") from error
    own = content.get(checkpoint_name) if isinstance(content, dict) and checkpoint_name not in _HOLDERS else None
    return own if isinstance(own, dict) else content
