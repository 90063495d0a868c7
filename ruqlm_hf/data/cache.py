"""A private, bounded cache of token files, each named by a digest of all that it was made from."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ruqlm_base.errors import RuqLMError

MAX_BYTES = 10_000_000_000
_IN_USE_SECONDS = 600  # a file this fresh may be about to be opened, or still being written


def cache_folder() -> Path:
    """The folder of token files, under $RUQLM_CACHE or else the user's cache folder."""
    root = os.environ.get("RUQLM_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ruqlm")
    folder = Path(root).expanduser().absolute() / "tokens"
    with writing_to(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Name the cache in an error from a full disk or a read-only folder."""
    try:
        yield
    except OSError as error:
        raise RuqLMError(f"can't write to {folder}: {error.strerror}; set RUQLM_CACHE to another folder") from error


@contextmanager
def new_entry(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that becomes `path` once whole. Processes that race here write the same bytes."""
    with writing_to(path.parent):
        handle, partial = tempfile.mkstemp(suffix=".ruqlm-partial", dir=path.parent)
        try:
            with open(handle, "wb") as file:
                yield file
                file.flush()
                os.fsync(handle)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    _evict(path.parent)


def entry_path(key: str) -> Path:
    """Where the entry for a key is or will be. Asking for it counts as a use."""
    path = cache_folder() / f"{key}.ruqlm-tokens"
    with suppress(OSError):
        os.utime(path)
    return path


def _evict(folder: Path) -> None:
    """Remove what killed runs left, and the least recently used entries past the bound."""
    entries = []
    for path in folder.glob("*.ruqlm-*"):
        with suppress(OSError):
            entries.append((path.stat(), path))
    total = 0
    for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        abandoned = path.suffix == ".ruqlm-partial"
        total += 0 if abandoned else stat.st_size
        if (abandoned or total > MAX_BYTES) and time.time() - stat.st_mtime > _IN_USE_SECONDS:
            with suppress(OSError):
                path.unlink()
