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

from .errors import RuqLMError, disk_errors
from .sources import Source

MANIFEST = ".ruqlm-files.json"
_STAGING, _READY, _LOCK = ".ruqlm-staging", ".ruqlm-ready", ".ruqlm-lock"
_LITTER = {MANIFEST, f".{MANIFEST}.partial", _STAGING, _READY, _LOCK, ".DS_Store", "Thumbs.db", "__pycache__"}
# What makes a folder look whole is the first to go and the last to come.
_MARKS_WHOLE = {"tokenizer.json": 1, "config.json": 2}


def contents(folder: Path) -> set[str]:
    """The names in a folder, less our bookkeeping and the system's."""
    return set(os.listdir(folder)) - _LITTER if folder.is_dir() else set()


def check_folder(out: Source, force: bool = False) -> None:
    """Refuse an output folder that holds anything, unless `force` is set and we wrote all of it."""
    folder = Path(out)
    if folder.exists() and not folder.is_dir():
        raise RuqLMError(f"{folder} is a file; --out must name a folder")
    _check_writable(folder)
    if foreign := _foreign(folder):
        raise RuqLMError(
            f"{folder} holds {min(foreign)}, which ruqlm did not write and --force never deletes; choose another --out"
        )
    if contents(folder) and not force:
        raise RuqLMError(f"{folder} already exists; pass --force to replace it")


def check_file(out: Source, force: bool = False) -> None:
    """Refuse an output file that exists, unless `force` is set."""
    if os.path.isdir(out):
        raise RuqLMError(f"{out} is a folder; name a file to write")
    if os.path.exists(out) and not os.path.isfile(out):
        raise RuqLMError(f"{out} is a device or a pipe; name a file to write")
    _check_writable(Path(out).parent)
    if os.path.lexists(out) and not force:
        raise RuqLMError(f"{out} already exists; pass --force to replace it")


@contextmanager
def staged_file(out: Source, force: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which becomes `out` if the block ends well."""
    target = Path(out)
    check_file(target, force)
    partial = target.with_name(f".{target.name}.partial")
    with _lock(target.with_name(f".{target.name}.lock"), target):
        check_file(target, force)  # another writer may have finished since
        try:
            partial.unlink(missing_ok=True)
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
    _check_writable(folder)
    created = not folder.exists()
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
        for inner in [staging, *filter(Path.is_dir, staging.rglob("*"))]:
            record(inner, *contents(inner))
        for weights in staging.rglob("*.safetensors"):  # written for their owner alone, whatever the umask
            with suppress(OSError):
                shutil.copymode(staging / MANIFEST, weights)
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
        with file.open("rb+" if os.name == "nt" else "rb") as handle:
            os.fsync(handle.fileno())


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _check_writable(folder: Path) -> None:
    if any("\ud800" <= character <= "\udfff" for character in str(folder)):  # tokenizers and safetensors refuse it
        raise RuqLMError(f"cannot write in {folder}: its name is not valid Unicode; choose another")
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise RuqLMError(f"cannot write in {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise RuqLMError(f"cannot write in {nearest}: it is read-only; choose another place")


def _foreign(folder: Path) -> set[str]:
    """What we did not write, here or in an inner folder that has a list of its own."""
    found = contents(folder)
    listed = [name for name in found if os.path.isfile(folder / name / MANIFEST)]
    inner = {f"{name}/{path}" for name in listed for path in _foreign(folder / name)}
    return (found - _recorded(folder) - _recorded(folder / _READY)) or inner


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
        for name in reversed(_in_order((_recorded(folder) & contents(folder)) - moved)):
            remove(folder / name)
        for name in _in_order(waiting):
            if os.path.lexists(folder / name):  # someone put it there while we worked
                (folder / name).rename(folder / f"{name}.yours")
            (ready / name).rename(folder / name)
        (ready / MANIFEST).replace(folder / MANIFEST)
    remove(ready)


def _in_order(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (_MARKS_WHOLE.get(name, 0), name))


@contextmanager
def _lock(file: Path, guarded: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout  # loads asyncio, which --help must not pay for

    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(file).acquire(blocking=False)
    except (Timeout, FileNotFoundError, FileExistsError):  # the last two: it has just removed a folder that it made
        raise RuqLMError(f"another run is writing to {guarded}; wait for it, or choose another --out") from None
    with held, disk_errors(guarded):
        try:
            yield
        finally:
            with suppress(OSError):
                file.unlink()
