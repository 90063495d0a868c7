"""Tell a local path from a Hub id, so that a mistyped path never reaches the network."""

import os
import re
from pathlib import Path

from .errors import RuqLMError

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
_FILE_NAME = re.compile(
    r".*\.(txt|text|md|markdown|jsonl|ndjson|json|csv|tsv|xls[xm]?|parquet|gz|zip|docx?|pdf"
    r"|pth?|bin|ckpt|safetensors|gguf|onnx)",
    re.IGNORECASE,
)


def is_hub_id(source: Source) -> bool:
    """True for a string `owner/name` that has no data or checkpoint extension, where `owner` is no local folder."""
    if not isinstance(source, str):
        return False
    match = _HUB_ID.fullmatch(source)
    return match is not None and not _FILE_NAME.fullmatch(source) and not Path(match[1]).is_dir()


def check_source(source: Source) -> None:
    """Refuse a source that is neither on disk nor a Hub id."""
    if not is_hub_id(source):
        check_local(source)


def check_local(source: Source) -> None:
    """Refuse a source that is not on disk."""
    if not os.path.exists(source):
        raise RuqLMError(f"{source}: no such file or folder")
