"""Results go to standard output and notes to standard error, both as plain text."""

import logging
import sys

from ruqlm_base.terminal import printable


def show(text: str, end: str = "\n") -> None:
    """Print a result."""
    print(printable(text), end=end, flush=True)


def note(text: str) -> None:
    """Print a remark or an error."""
    print(printable(text), file=sys.stderr, flush=True)


class NoteHandler(logging.Handler):
    """Prints the library's log records as notes."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())
