"""Guards that converting and exporting share: never write over the source, and report a failed write plainly."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.sources import Source


def check_apart(source: Source, out: Source) -> None:
    """Refuse an output that is the source, or that holds it: `force` would destroy the original."""
    if Path(source).exists() and Path(source).resolve().is_relative_to(Path(out).resolve()):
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
