"""The one reader of corpora: files, folders and Hub datasets in, records out."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ruqlm_base.errors import RuqLMError, first_line, import_extra
from ruqlm_base.sources import Source, check_source, is_hub_id

from .fields import (
    BadRecord,
    Row,
    canonical,
    evident_field,
    is_misnamed,
    longest_string,
    missing_field,
    named_extractor,
)
from .files import data_files, file_format
from .json_values import json_rows
from .plain import read_plain
from .records import MAX_EXAMPLE, MAX_PASSAGE, Example, Passage, Record, passages
from .tables import csv_rows, parquet_rows, xlsx_sheets

logger = logging.getLogger(__name__)

Sources = Source | Iterable[Source]

_SAMPLE_ROWS, _SAMPLE_BYTES = 50, 10_000_000


@dataclass
class _Wanted:
    """The field that the user named, if any. Of several files, those whose own names tell the text may lack it."""

    field: str | None
    everywhere: bool = True
    found: bool = False
    lacking: str = ""  # the error to give if no file has it

    def field_for(self, name: str, sample: list[dict[str, Any]]) -> str | None:
        """The field to read in a file that starts with these rows, or None to go by each record's names."""
        if self.field is None and "text" not in map(canonical, sample[0]) and is_misnamed(sample):
            if evident_field(sample) is None:
                raise RuqLMError(f"{name}: {missing_field(list(sample[0]), None, [])}")
        elif any(named_extractor(tuple(row), self.field) for row in sample):
            self.found = True
            return self.field
        if self.field is None:
            field = evident_field(sample)
            if field is not None and list(sample[0]) != ["1"]:  # all but a lone column with no header
                logger.info(f"{name}: reading the field {field!r}; --text-field chooses another")
            return field
        if self.everywhere or not named_extractor(tuple(sample[0]), None):
            return self.field
        self.lacking = self.lacking or f"{name}: {missing_field(list(sample[0]), self.field, [])}"
        logger.warning(f"{name} has no field {self.field!r}, and is read as it would be without --text-field")
        return None


def read_documents(sources: Sources, text_field: str | None = None) -> Iterator[str]:
    """Yield the text of each document in one or several files, folders or Hub datasets.

    `text_field` names the field or column that holds the text, where that is not evident. A conversation gives its
    turns, one a line.
    """
    pieces = []
    for record in read_records(sources, text_field):
        pieces.append(record.text)
        if not isinstance(record, Passage) or record.closes:
            yield "".join(pieces)
            pieces.clear()


def read_records(sources: Sources, text_field: str | None = None) -> Iterator[Record]:
    """Yield passages and examples. Every name is checked before the first file is read."""
    names = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    wanted = _Wanted(text_field)
    readers = [reader for source in names for reader in _readers(source, wanted)]
    wanted.everywhere = len(readers) == 1
    empty = []
    for name, records in readers:
        if (first := next(records, None)) is None:
            empty.append(name)
        else:
            yield first
            yield from records
    if wanted.lacking and not wanted.found:
        raise RuqLMError(wanted.lacking)
    if len(empty) == len(readers):
        raise RuqLMError(f"{', '.join(map(str, names)) or 'the corpus'}: there is no text to read")
    if empty:
        logger.warning(f"{empty[0]}{f' and {len(empty) - 1:,} more' * (len(empty) > 1)}: no text")


def text_records(texts: Iterable[str]) -> Iterator[Record]:
    """The records of texts that are already in memory."""
    return _records("the texts", "item", enumerate([texts] if isinstance(texts, str) else texts, 1), _Wanted(None))


def _readers(source: Source, wanted: _Wanted) -> list[tuple[str, Iterator[Record]]]:
    check_source(source)
    if is_hub_id(source):
        return [(str(source), _records(str(source), "row", _hub_rows(str(source)), wanted))]
    return [(str(path), _read_file(path, file_format(path), wanted)) for path in data_files(Path(source))]


def _read_file(path: Path, kind: str, wanted: _Wanted) -> Iterator[Record]:
    if kind == "text":
        yield from read_plain(path)
    elif kind == "json":
        yield from _records(str(path), "line", json_rows(path), wanted)
    elif kind == "csv":
        yield from _records(str(path), "line", csv_rows(path, wanted.field), wanted)
    elif kind == "parquet":
        yield from _records(str(path), "row", parquet_rows(path), wanted)
    else:
        for name, rows in xlsx_sheets(path, wanted.field):
            yield from _records(name, "row", rows, wanted)


def _hub_rows(name: str) -> Iterator[tuple[int, Row]]:
    datasets = import_extra("datasets", "datasets")
    try:
        splits = datasets.load_dataset(name, streaming=True)
        split = "train" if "train" in splits else next(iter(splits))
        if len(splits) > 1:
            logger.info(f"{name}: reading the split {split!r}, of {', '.join(splits)}")
        yield from enumerate(splits[split], 1)
    except Exception as error:  # `datasets` passes on the errors of many libraries
        raise RuqLMError(f"{name} is no local path, and can't be read as a Hub dataset: {first_line(error)}") from error


def _records(name: str, unit: str, rows: Iterator[tuple[int, Any]], wanted: _Wanted) -> Iterator[Record]:
    """Turn numbered rows into records. The first rows settle which field is the text."""
    head = _head(rows)
    if len(head) == 1 and (wrapped := _wrapped(head[0][1], wanted.field)):
        unit, head = "record", list(enumerate(wrapped, 1))
    sample = [row for _, row in head[:_SAMPLE_ROWS] if isinstance(row, dict)]
    text_field = wanted.field_for(name, sample) if sample else wanted.field
    empty, first_empty = 0, 0
    for number, row in chain(head, rows):
        try:
            if isinstance(row, dict):
                if (extract := named_extractor(tuple(row), text_field)) is None:
                    raise missing_field(list(row), text_field, sample)
                row = extract(row)
            usable = _is_usable(row)
        except BadRecord as error:
            raise RuqLMError(f"{name}, {unit} {number}: {error}") from None
        if not usable:
            empty, first_empty = empty + 1, first_empty or number
        elif not isinstance(row, str):
            yield row
        elif len(row) <= MAX_PASSAGE:
            yield Passage(row)
        else:
            yield from passages([row])
    if empty:
        logger.warning(f"{name}: skipped {empty:,} with no text or no answer, the first at {unit} {first_empty}")


def _head(rows: Iterator[tuple[int, Any]]) -> list[tuple[int, Any]]:
    """The first rows; fewer if they are huge."""
    head, size = [], 0
    for number, row in islice(rows, _SAMPLE_ROWS):
        head.append((number, row))
        size += sum(map(sys.getsizeof, row.values() if isinstance(row, dict) else [row]))
        if size > _SAMPLE_BYTES and len(head) > 1:
            break
    return head


def _wrapped(value: Any, text_field: str | None) -> list[Any] | None:
    """The records of a file such as {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or named_extractor(tuple(value), text_field):
        return None
    lists = [items for items in value.values() if isinstance(items, list) and items]
    tables = [items for items in lists if isinstance(items[0], dict)] or lists * (len(value) == 1)
    if len(tables) != 1:
        return None
    # One story with a list of tags has the same shape.
    own = max((len(item) for item in value.values() if isinstance(item, str)), default=0)
    return tables[0] if text_field or len(tables[0]) * len(longest_string(tables[0])) >= own else None


def _is_usable(content: object) -> bool:
    """False for a record that has nothing to learn; an error for one that is broken."""
    if content is None:
        return False
    if not isinstance(content, str | Example):
        raise BadRecord(f"a record must be an object or a string, not a {type(content).__name__}")
    text = content if isinstance(content, str) else content.text
    if len(text) > MAX_EXAMPLE and not isinstance(content, str):
        raise BadRecord(f"a prompt and its answers may have {MAX_EXAMPLE:,} characters, and these have {len(text):,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"the text holds half of a character, {text[error.start]!a}; remove it") from None
    return bool((content if isinstance(content, str) else content.answer).strip())
