"""Stream the records of a JSON file, whether it holds one a line or an array of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ruqlm_base.errors import RuqLMError

from .files import open_text
from .records import MAX_RECORD

MAX_NESTING = 100

_CHUNK = 1 << 18
_NEXT_MARK = re.compile(r"[^ \t\n\ufeff]").search  # files joined with `cat` have a BOM between them
# Numbers stay as they were typed, and a raw tab in a string is accepted.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False).raw_decode


def json_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield (line, value) for each top-level value, and for each item of a top-level array."""
    with open_text(path) as file:
        stream = _Stream(file, path)
        while mark := stream.peek():
            if mark == "[":
                yield from _array(stream.items())
            else:
                yield stream.line, stream.value()


def _array(items: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """An array's records. An array of messages is one record: a conversation."""
    for line, value in items:
        if _is_message(value):
            value = [value, *(message for _, message in items)]
        is_chat = isinstance(value, list) and value and _is_message(value[0])
        yield line, {"messages": value} if is_chat else value


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict) and len(value) == 2 and "content" in value and value.get("role") in ("system", "user")
    )


class _Stream:
    """A window on a file, which grows only until it holds one whole value."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.position, self.line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it."""
        while not (match := _NEXT_MARK(self.text, self.position)):
            self._advance(len(self.text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def items(self) -> Iterator[tuple[int, Any]]:
        self.position += 1
        while (mark := self.peek()) != "]":
            if not mark:
                raise self._error("the file ends before its array does")
            yield self.line, self.value()
            if (mark := self.peek()) == ",":
                self.position += 1
            elif mark and mark != "]":
                raise self._error("not valid JSON: a comma is missing before this record")
        self.position += 1

    def value(self) -> Any:
        too_deep = f"the record is nested more than {MAX_NESTING} levels deep"
        while True:
            try:
                value, end = _decode(self.text, self.position)
            except RecursionError:
                raise self._error(too_deep) from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (may_go_on and self._read_more()):
                    line = self.line + self.text.count("\n", self.position, error.pos)
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    where = f" on line {line}" * (line != self.line)
                    raise self._error(f"the record is not valid JSON ({cause}{where})") from None
            else:
                if isinstance(value, str) and self.text[self.position] != '"':
                    raise self._error("a record must be an object or a string, not a number")
                if end - self.position > 2 * MAX_NESTING and _is_too_deep(value):
                    raise self._error(too_deep)
                self._advance(end)
                return value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        held = len(self.text) - self.position
        if held >= MAX_RECORD:
            raise self._error(f"the record is longer than {MAX_RECORD:,} characters; split it, or save it as .txt")
        if chunk := self.file.read(min(max(_CHUNK, held), MAX_RECORD - held)):
            self.text, self.position = self.text[self.position :] + chunk, 0
        return bool(chunk)

    def _error(self, cause: str) -> RuqLMError:
        return RuqLMError(f"{self.path}, line {self.line}: {cause}")


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        if not (level := [child for group in children for child in group if isinstance(child, dict | list)]):
            return False
    return True
