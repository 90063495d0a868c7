"""The error that a user can act on."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


class RuqLMError(ValueError):
    """Bad input or a failed operation. The message is one line: what, why, and the way out."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that only an optional extra installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise RuqLMError(
            f'{error.name} is not installed; in the ruqlm-hf checkout, run: pip install ".[{extra}]"'
        ) from error


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def disk_errors(out: object) -> Iterator[None]:
    """Name the output when its disk fails, which each library that writes reports in a way of its own."""
    try:
        yield
    except RuqLMError:
        raise
    except Exception as error:
        from_rust = re.search(r"\(os error (\d+)\)", str(error))  # safetensors and tokenizers
        code = int(from_rust[1]) if from_rust else getattr(error, "errno", None)
        if code in _DISK_FAULTS:
            raise RuqLMError(f"cannot write {out}: {os.strerror(code)}") from error
        if re.search(r"failed writing file|unexpected pos \d+ vs", str(error)):  # torch.save drops the cause
            raise RuqLMError(f"cannot write {out}: the disk may be full") from error
        raise
