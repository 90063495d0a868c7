"""Write files and folders so that no fault damages an old result or leaves a half-written one that looks whole.

A folder's new contents are built in a hidden folder inside it, which works on a mount point too. One rename marks
them whole. They then move into place, `config.json` last; if that is cut short, the next command finishes it.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import RuqLMError
from .sources import Source

MANIFEST = ".ruqlm-files.json"
_STAGING, _READY, _LOCK = ".ruqlm-staging", ".ruqlm-ready", ".ruqlm-lock"
_LITTER = {MANIFEST, f".{MANIFEST}.partial", _STAGING, _READY, _LOCK, ".DS_Store", "Thumbs.db", "__pycache__"}


def contents(folder: Path) -> set[str]:
    """The names in a folder, less our bookkeeping and the system's."""
    return set(os.listdir(folder)) - _LITTER if folder.is_dir() else set()


def check_folder(out: Source, force: bool = False) -> None:
    """Refuse an output folder that holds anything, unless `force` is set and we wrote all of it."""
    folder = Path(out)
    if folder.exists() and not folder.is_dir():
        raise RuqLMError(f"{folder} is a file; --out must name a folder")
    found = contents(folder)
    if foreign := found - _recorded(folder) - _recorded(folder / _READY):
        raise RuqLMError(
            f"{folder} holds {min(foreign)}, which ruqlm did not write and --force never deletes; choose another --out"
        )
    if found and not force:
        raise RuqLMError(f"{folder} already exists; pass --force to replace it")


def check_file(out: Source, force: bool = False) -> None:
    """Refuse an output file that exists, unless `force` is set."""
    if os.path.isdir(out):
        raise RuqLMError(f"{out} is a folder; name a file to write")
    if os.path.lexists(out) and not force:
        raise RuqLMError(f"{out} already exists; pass --force to replace it")


@contextmanager
def staged_file(out: Source, force: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which becomes `out` if the block ends well."""
    target = Path(out)
    check_file(target, force)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    with _lock(target.with_name(f".{target.name}.lock"), target):
        try:
            yield partial
            sync(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def staged_folder(out: Source, force: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill, whose contents become those of `out` if the block ends well."""
    check_folder(out, force)
    with locked(out) as folder:
        check_folder(folder, force)
        with replacing(folder) as staging:
            yield staging


@contextmanager
def locked(out: Source) -> Iterator[Path]:
    """Hold a folder against other writers. One that we create and leave empty is removed again."""
    folder = Path(out)
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _lock(folder / _LOCK, folder):
            _move_into_place(folder)
            yield folder
    finally:
        if created:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """In a folder that is `locked`, yield an empty one whose contents will replace everything we wrote there."""
    staging = folder / _STAGING
    remove(staging)
    staging.mkdir()
    try:
        yield staging
        record(staging, *contents(staging))
        sync(staging)
        staging.rename(folder / _READY)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        _move_into_place(folder)


def record(folder: Path, *names: str) -> None:
    """List names as ours, so that a later `--force` may replace them."""
    partial = folder / f".{MANIFEST}.partial"
    partial.write_text(json.dumps({"format": 1, "files": sorted(_recorded(folder) | set(names))}), encoding="utf-8")
    partial.replace(folder / MANIFEST)


def recover(folder: Source) -> None:
    """Finish a replacement that was cut short, before reading a folder."""
    if (Path(folder) / _READY).is_dir():
        with locked(folder):
            pass


def sync(path: Path) -> None:
    """Flush a file, or every file in a folder, so that a rename never outlives the data."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _recorded(folder: Path) -> set[str]:
    try:
        return set(json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return set()


def _move_into_place(folder: Path) -> None:
    """Safe to repeat from any point: the old manifest stays until every new file is in."""
    ready = folder / _READY
    if (ready / MANIFEST).exists():
        waiting = contents(ready)
        moved = _recorded(ready) - waiting
        for name in sorted((_recorded(folder) & contents(folder)) - moved, key=lambda name: name != "config.json"):
            remove(folder / name)
        for name in [*sorted(waiting, key=lambda name: name == "config.json"), MANIFEST]:
            (ready / name).replace(folder / name)
    remove(ready)


@contextmanager
def _lock(file: Path, guarded: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout  # loads asyncio, which --help must not pay for

    try:
        held = FileLock(file).acquire(blocking=False)
    except Timeout:
        raise RuqLMError(f"another run is writing to {guarded}; wait for it, or choose another --out") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                file.unlink()
