"""Read CSV, TSV, xlsx and Parquet files as rows of named fields, finding the header where there is one."""

import csv
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple

from ruqlm_base.errors import RuqLMError, first_line

from .fields import is_misnamed, named_extractor
from .files import open_bytes, open_text
from .records import MAX_RECORD

logger = logging.getLogger(__name__)

MAX_WORKBOOK = 500_000_000  # bytes of XML; openpyxl holds a workbook's strings whole

Cells = tuple[int, list[str]]  # a row, after the number of its first line
Rows = Iterator[tuple[int, dict[str, Any]]]

_SAMPLE_ROWS, _SAMPLE_CHARACTERS, _TITLE_ROWS = 100, 1 << 18, 10
_ONE_COLUMN = "\x1f"  # a delimiter that never occurs, so that commas in the text stay
_NAME = re.compile(r"(?!\d)(?=.*[^\W\d_])[^\n,;\t!?؟،]{0,39}[^\n,;\t!?؟،.]")


class _Header(NamedTuple):
    """One reading of a table's top, with the strongest evidence first."""

    known: bool  # its names say where the text is
    named: bool  # its cells look like names
    fit: float  # the share of rows as wide as it is
    width: int
    line: int  # 0 if there is no header


def csv_rows(path: Path, text_field: str | None) -> Rows:
    """Yield (line, record) from a file separated by commas, semicolons or tabs."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    with open_text(path) as file:
        lines = _lines(file, path)
        head, size = [], 0
        for line in lines:
            head.append(line)
            if (size := size + len(line)) > _SAMPLE_CHARACTERS:
                break
        delimiter, header = _find_delimiter(head, "\t,;" if ".tsv" in path.name.lower() else ",;\t", text_field)
        # A space after a separator is part of the text, unless the header has one too.
        spaced = delimiter in ",;" and (not header.line or f"{delimiter} " in head[header.line - 1])
        cells = _parse(chain(head, lines), path, delimiter, _quoting(head, delimiter), spaced)
        yield from _records(cells, header, f"{path}, line")


def xlsx_sheets(path: Path, text_field: str | None) -> Iterator[tuple[str, Rows]]:
    """Yield (name, rows) for the sheets whose header names the text, or else for all the visible ones."""
    from openpyxl import load_workbook

    with open_bytes(path) as file, _parsing(path, "an xlsx workbook"):
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK:
            raise RuqLMError(f"{path} unpacks to more than {MAX_WORKBOOK:,} bytes; save it as CSV")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we don't read
            workbook = load_workbook(file, read_only=True, data_only=True)
        with closing(workbook):
            samples = {sheet: list(islice(_cells(sheet, path), _SAMPLE_ROWS)) for sheet in workbook.worksheets}
            headers = {sheet: _find_header(sample, text_field) for sheet, sample in samples.items() if sample}
            visible = [sheet for sheet in headers if sheet.sheet_state == "visible"]
            chosen = [sheet for sheet in visible if headers[sheet].known] or visible
            if len(chosen) > 1 and not headers[chosen[0]].known:
                titles = ", ".join(repr(sheet.title) for sheet in chosen)
                logger.info(f"{path}: reading the sheets {titles}; --text-field keeps those that have its column")
            for sheet, header in headers.items():
                name = f"{path}, sheet {sheet.title!r}"
                if sheet in chosen:
                    yield name, _records(_cells(sheet, path), header, f"{name}, row", ragged=True)
                else:
                    reason = "has no text column" if sheet in visible else "is hidden"
                    logger.warning(f"{name}: skipped, as it {reason}")


def parquet_rows(path: Path) -> Rows:
    """Yield (row number, record)."""
    from pyarrow.parquet import ParquetFile

    with open_bytes(path) as file, _parsing(path, "a Parquet file"):
        table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
        batches = table.iter_batches(min(1 + _SAMPLE_CHARACTERS * table.metadata.num_rows // (size + 1), 256))
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


@contextmanager
def _parsing(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except RuqLMError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything in these libraries
        raise RuqLMError(f"{path} is damaged, or is not {kind} ({first_line(error)})") from error


def _lines(file: io.TextIOWrapper, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise RuqLMError(f"{path}, line {number}: longer than {MAX_RECORD:,} characters; save it as .txt")
        # Excel reads "sep=;" on the first line as an instruction.
        yield "\n" if number == 1 and re.fullmatch(r'"?sep=."?\n', line) else line.removeprefix("\ufeff")


def _parse(lines: Iterable[str], path: Path, delimiter: str, quoting: Any, spaced: bool) -> Iterator[Cells]:
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        cause = "a quote is left open or is out of place; inside quotes, write a quote twice"
        if "limit" in str(error):
            cause = f"a cell is longer than {MAX_RECORD:,} characters, or a quote is left open"
        raise RuqLMError(f"{path}, line {line}: {cause}") from None


def _find_delimiter(head: list[str], delimiters: str, text_field: str | None) -> tuple[str, _Header]:
    """Prose is full of commas and semicolons, so the header decides: only then do the rows' widths count."""
    readings = {mark: _find_header(_sample(head, mark), text_field) for mark in delimiters + _ONE_COLUMN}
    wide = [mark for mark in delimiters if readings[mark].width > 1]
    wide = [mark for mark in wide if readings[mark].known or readings[mark].fit > 0.7]
    mark = max([*wide, _ONE_COLUMN], key=lambda mark: (*readings[mark][:2], mark in wide, *readings[mark][2:4]))
    return mark, readings[mark]


def _quoting(head: list[str], delimiter: str) -> int:
    """Spreadsheets quote the cells of a TSV file; most programs don't, and there a quote is only text."""
    if delimiter != "\t":
        return csv.QUOTE_MINIMAL
    try:
        cells = list(chain.from_iterable(csv.reader(head, delimiter=delimiter, strict=True)))
        swallows_rows = any("\n" in cell and "\t" in cell for cell in cells)
        tabs = {line.count("\t") for line in head if line.strip()}
        if swallows_rows and len(tabs) == 1:  # each line is a whole row, so the quotes only pair by luck
            return csv.QUOTE_NONE
    except csv.Error as error:
        if "end of data" not in str(error) or sum(map(len, head)) <= _SAMPLE_CHARACTERS:
            return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _sample(head: list[str], delimiter: str) -> list[Cells]:
    rows: list[Cells] = []
    with suppress(RuqLMError):  # the wrong delimiter, or a fault that the full pass will report
        rows.extend(islice(_parse(head, Path(), delimiter, _quoting(head, delimiter), delimiter != "\t"), _SAMPLE_ROWS))
    return rows


def _cells(sheet: Any, path: Path) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some writers record the wrong size
    with _parsing(path, "an xlsx workbook"):
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            row = ["" if value is None else re.sub("\r\n?", "\n", unescape(str(value))) for value in values]
            if "".join(row).strip():
                yield number, row[: _width(row)]


def _width(row: list[str]) -> int:
    return max((index for index, cell in enumerate(row, 1) if cell.strip()), default=0)


def _find_header(sample: list[Cells], text_field: str | None) -> _Header:
    """The header is the widest row near the top that names the text, or else the first as wide as most rows."""
    if not sample:
        return _Header(False, False, 0, 0, 0)
    usual = median_high(_width(row) for _, row in sample)
    first_full, *later = [cells for cells in sample if _width(cells[1]) >= usual]
    if later and _groups_columns(first_full[1], later[0][1]):
        first_full = later[0]
    candidates = [cells for cells in sample[:_TITLE_ROWS] if _are_names(cells[1])]
    if text_field is None:
        candidates = [cells for cells in candidates if cells[0] <= first_full[0] or not _is_data(cells, sample)]
    # Odd names ("What happened?", "2024") may stand beside a known one, which unlike a label does not recur below.
    seen = {cell for line, row in sample if line > first_full[0] for cell in row}
    if not (text_field or "").isdigit():
        candidates.append((first_full[0], [cell if cell not in seen else "" for cell in first_full[1]]))
    known = [line for line, row in candidates if named_extractor(tuple(row), text_field)]
    line, names = max((cells for cells in sample if cells[0] in known), key=lambda c: _width(c[1]), default=first_full)
    below = [row for number, row in sample if number > line]
    fit = sum(_width(names) <= len(row) and _width(row) <= len(names) for row in below) / len(below) if below else 1
    # A short first row in a table of short rows is as likely to be data.
    named = bool(known) or (_are_names(names) and not (below and all(map(_are_names, below))))
    return _Header(bool(known), named, fit, len(names), line * named)


def _groups_columns(row: list[str], below: list[str]) -> bool:
    """Whether a row holds headings that each span several of the names below it."""
    return "" in row[1 : _width(row)] and all(below[1 : _width(row)]) and _are_names(below)


def _is_data(cells: Cells, sample: list[Cells]) -> bool:
    """Whether a row only seems a header because a category or a short entry in it is "story" or the like."""
    line, names = cells
    rows = [dict(zip(names, row, strict=False)) for number, row in sample if number > line]
    return not rows or is_misnamed(rows)


def _are_names(row: list[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) and len(cell.split()) <= 4 for cell in row if cell.strip())


def _records(cells: Iterable[Cells], header: _Header, place: str, ragged: bool = False) -> Rows:
    """Name each row's cells after the header, or number them from 1 where there is none."""
    titles, names = [], [str(number) for number in range(1, header.width + 1)]
    for line, row in cells:
        if line < header.line:
            logger.info(f"{place} {line}: skipped, as it is above the header")
        elif line == header.line:
            titles = row
            for index, title in enumerate(map(str.strip, row)):
                names[index] = title if title and title not in names else f"{title} {index + 1}".strip()
        elif row == titles:
            logger.info(f"{place} {line}: skipped, as it repeats the header")
        elif len(row) > len(names) and _width(row) > len(names) and not ragged:
            raise RuqLMError(
                f"{place} {line}: {_width(row)} cells under a header of {len(names)}; "
                "put quotes around text that holds the separator"
            )
        else:
            yield line, dict(zip(names, row + [""] * len(names) if ragged else row, strict=False))
