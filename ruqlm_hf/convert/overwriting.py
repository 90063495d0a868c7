"""Keep a conversion or an export from writing over its own source."""

from pathlib import Path

from ruqlm_base.errors import RuqLMError
from ruqlm_base.sources import Source


def check_apart(source: Source, out: Source) -> None:
    """Refuse an output that is the source, holds it, or is one of its files: `force` would destroy the original."""
    origin, target = Path(source).resolve(), Path(out).resolve()
    own_file = target.parent == origin and target.is_file() and target.suffix not in (".gguf", ".pt", ".pth")
    if own_file or (origin.exists() and origin.is_relative_to(target)):
        raise RuqLMError(f"writing to {out} would replace the source, {source}; choose another --out")
