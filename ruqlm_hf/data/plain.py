"""Read a text file: one document, or several with a line of `<|endoftext|>` between them."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TextIO

from ruqlm_base.errors import RuqLMError

from .files import open_text
from .records import MAX_RECORD, Passage, passages

SEPARATOR = "<|endoftext|>"
# Editors put direction marks around Latin letters in Arabic text, and files joined with `cat` keep their BOMs.
_UNSEEN = "[ \t\xa0\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]{0,64}"
_SEPARATOR_LINE = re.compile(rf"\n{_UNSEEN}{re.escape(SEPARATOR)}{_UNSEEN}(?=\n)")
_LOOKBACK = 256  # longer than any separator line
_CHUNK = 1 << 18


def read_plain(path: Path) -> Iterator[Passage]:
    """A file's documents, less the white space around each."""
    with open_text(path) as file:
        for _, chunks in groupby(_numbered_chunks(file, path), key=lambda pair: pair[0]):
            yield from passages(_stripped((chunk for _, chunk in chunks), path))


def _numbered_chunks(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    """Yield (document number, text). The last characters wait for the next read, in case they begin a separator."""
    number, rest, chunk = 0, "\n", "\n"
    while chunk:
        chunk = file.read(_CHUNK)
        if "\0" in chunk:
            raise RuqLMError(f"{path} holds binary data (a NUL byte); save it as text in UTF-8")
        *ended, rest = _SEPARATOR_LINE.split(rest + (chunk or "\n"))
        for text in ended:
            yield number, text
            number += 1
        yield number, rest[:-_LOOKBACK]
        rest = rest[-_LOOKBACK:]
    yield number, rest


def _stripped(chunks: Iterable[str], path: Path) -> Iterator[str]:
    started, space = False, ""
    for chunk in chunks:
        if not started:
            chunk = chunk.lstrip().removeprefix("\ufeff").lstrip()
        if text := chunk.rstrip():
            yield space + text
            started, space = True, ""
        space += chunk[len(text) :]
        if len(space) > MAX_RECORD:
            raise RuqLMError(f"{path} has a run of more than {MAX_RECORD:,} blank characters; remove it")
