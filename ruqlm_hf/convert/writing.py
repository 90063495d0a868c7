"""Guards that converting and exporting share: never write over the source, and report a failed write plainly."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.sources import Source


def check_apart(source: Source, out: Source) -> None:
    """Refuse an output that is the source, holds it, or is one of its files: `force` would destroy the original."""
    origin, target = Path(source).resolve(), Path(out).resolve()
    own_file = target.parent == origin and target.is_file() and target.suffix not in (".gguf", ".pt", ".pth")
    if own_file or (origin.exists() and origin.is_relative_to(target)):
        raise RuqLMError(f"writing to {out} would replace the source, {source}; choose another --out")


@contextmanager
def write_errors(out: Source) -> Iterator[None]:
    """Name the output when the disk fails. safetensors and tokenizers report that in exceptions of their own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or "(os error " in str(error):
            raise RuqLMError(f"cannot write {out}: {first_line(error)}") from error
        raise
