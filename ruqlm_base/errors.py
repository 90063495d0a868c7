"""The error that a user can act on."""

from importlib import import_module
from types import ModuleType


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
