"""Find the text, or the prompt and the answer, among the fields of a record."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from statistics import mean
from typing import Any

from .records import Completion, Conversation, Example

Row = Mapping[str, Any]
Extractor = Callable[[Row], str | Example]

_TEXT_NAMES: tuple[str, ...]
_TEXT_NAMES = ("text", "content", "body", "story", "article", "document", "sentence", "conversations", "conversation")
_TEXT_NAMES += ("نص", "النص", "محتوى", "المحتوى", "قصة", "القصة", "الجملة")
_PROSE_WORDS = 3
_LABEL = re.compile(r" ?[\w./:-]{1,64} ?")  # no mark that ends or divides a sentence in a script without spaces
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class BadRecord(Exception):
    """What is wrong with a record. The reader adds the file and the line."""


@lru_cache(maxsize=1024)
def canonical(name: str) -> str:
    """A field's name without regard to case, spacing or direction marks. "Text #" is not "Text"."""
    return "".join(character for character in name.casefold() if character.isalnum() or character == "#")


@lru_cache(maxsize=256)
def named_extractor(names: tuple[str, ...], text_field: str | None) -> Extractor | None:
    """How to read records with these fields, if their names say."""
    field = {canonical(name): name for name in reversed(names)}
    extract = _by_name(names, field, text_field)
    if extract and field.keys() & {"system", "history"}:
        return lambda row: _with_opening(extract(row), row, field.get("system"), field.get("history"))
    return extract


def _by_name(names: tuple[str, ...], field: dict[str, str], text_field: str | None) -> Extractor | None:
    if text_field is not None:
        for wanted in ([text_field], text_field.split(",")):
            found = [name if name in names else field.get(canonical(name)) for name in wanted]
            if None not in found:
                return _text_of(*filter(None, found))
        return None
    if "messages" in field:
        return lambda row: Conversation(_turns(row[field["messages"]]))
    if "prompt" in field and "completion" in field:
        return lambda row: _completion(row, field["prompt"], field["completion"])
    if "instruction" in field and (output := field.get("output") or field.get("response")):
        asked = [field[name] for name in ("instruction", "input", "context") if name in field]
        return lambda row: _instruction(row, asked, output)
    known = [field[name] for name in _TEXT_NAMES if name in field]
    return _text_of(known[0]) if "text" in field or len(known) == 1 else None


def is_misnamed(rows: Sequence[Row]) -> bool:
    """Whether the only names that point to the text, such as `article`, head ids or labels beside a field of prose."""
    rest = tuple(name for name in rows[0] if not (canonical(name) in _TEXT_NAMES and _holds_labels(name, rows)))
    if len(rest) == len(rows[0]) or named_extractor(rest, None):
        return False
    return any(words >= _PROSE_WORDS for words in _words(rows).values())


def evident_field(rows: Sequence[Row]) -> str | None:
    """The only field that holds prose, or failing that the only one with letters."""
    words = _words(rows)
    prose = [name for name, count in words.items() if count >= _PROSE_WORDS] or list(words)
    return prose[0] if len(prose) == 1 else None


def longest_string(value: Any) -> str:
    """The longest string in a value, or among the first that it holds at any depth."""
    return max(islice(_strings(value), 1000), key=len, default="")


def _holds_labels(name: str, rows: Sequence[Row]) -> bool:
    values = [row[name] for row in rows if row.get(name)]
    return bool(values) and all(isinstance(value, int | str) and _LABEL.fullmatch(str(value)) for value in values)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _words(rows: Sequence[Row]) -> dict[str, float]:
    """The mean number of words in each field that has letters. Lists count, or a title would pass for the text."""
    words: dict[str, list[int]] = {}
    for row in rows:
        for name, value in row.items():
            if any(map(str.isalpha, text := longest_string(value)[:1000])):
                words.setdefault(name, []).append(sum(not word[0].isdigit() for word in text.split()))
    return {name: mean(counts) for name, counts in words.items()}


def missing_field(names: Sequence[str], text_field: str | None, others: Iterable[Row]) -> BadRecord:
    """The error for a record in which the text can't be found, given some others from its file."""
    for other in others:
        if named_extractor(tuple(other), text_field):
            return BadRecord(f"the record lacks {_listed([name for name in other if name not in names])}")
    cause = "no field is evidently the text" if text_field is None else f"there is no field {text_field!r}"
    return BadRecord(f"{cause}; the fields are {_listed(names)}; choose with --text-field")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + ", ..." * (len(names) > 20) or "none"


def _text_of(*names: str) -> Extractor:
    def extract(row: Row) -> str | Example:
        value = row[names[0]]
        if isinstance(value, str):
            return value
        return Conversation(_turns(value)) if _is_chat(value) else _string(row, names[0])

    return extract if len(names) == 1 else lambda row: "\n".join(filter(None, (_string(row, name) for name in names)))


def _completion(row: Row, prompt: str, completion: str) -> Example:
    if not (_is_chat(row[prompt]) or _is_chat(row[completion])):
        return Completion(_string(row, prompt), _string(row, completion))
    given, answer = (
        _turns(row[name]) if _is_chat(row[name]) else ((role, _string(row, name)),)
        for name, role in ((prompt, "user"), (completion, "assistant"))
    )
    return Conversation(given + answer, len(given))


def _instruction(row: Row, asked: list[str], output: str) -> Conversation:
    question = "\n\n".join(text for name in asked if (text := _string(row, name)).strip())
    return Conversation((("user", question), ("assistant", _string(row, output))))


def _with_opening(chat: str | Example, row: Row, system: str | None, history: str | None) -> str | Example:
    """Open a chat with the system prompt and the earlier exchanges that its record keeps in fields of their own."""
    if not isinstance(chat, Conversation) or not chat.turns:
        return chat
    own = chat.turns[0][0] == "system"
    opening = [("system", text)] if system and not own and (text := _string(row, system)) else []
    pairs = (history and _from_cell(row[history])) or []
    for pair in pairs if isinstance(pairs, list) else [pairs]:
        if not (isinstance(pair, list) and [type(text) for text in pair] == [str, str]):
            raise BadRecord("the history must be a list of [question, answer] pairs")
        opening += zip(("user", "assistant"), pair, strict=True)
    return Conversation((*chat.turns[:own], *opening, *chat.turns[own:]), chat.given and chat.given + len(opening))


def _from_cell(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value or "[]")
    return value


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(message, dict) for message in value)


def _turns(messages: Any) -> tuple[tuple[str, str], ...]:
    messages = _from_cell(messages)
    if messages is not None and not _is_chat(messages):
        raise BadRecord("the messages must be a list of objects with a role and a content; or pass --text-field")
    turns = []
    for message in messages or []:
        message = {canonical(name): value for name, value in message.items()}
        role, content = message.get("role") or message.get("from"), message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "".join(_string(part, "text") for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise BadRecord("every message needs a role, and text as its content")
        role = _ROLES.get(canonical(role), canonical(role))
        if role not in ("system", "user", "assistant", "tool"):
            raise BadRecord(f"the role {role[:40]!r} is none of system, user, assistant and tool")
        turns.append((role, content))
    return tuple(turns)


def _string(row: Row, name: str) -> str:
    value = row[name]
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRecord(f"the field {name!r} holds a {type(value).__name__}, not text")
    return str(value)
