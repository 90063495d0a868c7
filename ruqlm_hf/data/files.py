"""Find the data files under a path, and open one as text."""

import codecs
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from charset_normalizer import from_bytes

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.outputs import MANIFEST

logger = logging.getLogger(__name__)

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
    ".parquet": "parquet",
}
_CONVERT_FIRST = {
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z", ".rar"], "unpack it and name the folder"),
    **dict.fromkeys([".bz2", ".xz", ".zst"], "unpack it, or compress it with gzip"),
    **dict.fromkeys([".docx", ".doc", ".odt", ".rtf", ".epub"], "save it as plain text (.txt)"),
    **dict.fromkeys([".xls", ".ods"], "save it as .xlsx or .csv"),
    ".pdf": "convert it to plain text (.txt), with pdftotext for example",
    ".arrow": "write it as Parquet or JSONL, with Dataset.to_parquet for example",
}
_HIDDEN = (".", "~$", "__MACOSX")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying)\.(md|txt)|(dataset_infos?|dataset_dict|dataset-metadata)\.json", re.IGNORECASE
)

_GUESSES = ["cp1256", "cp1252", "utf_16_le", "utf_16_be"]
_HEAD = 1 << 20
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19\x7f]")


def file_format(path: Path) -> str:
    """The format that a file's name gives. A file that the user names is text unless its name says otherwise."""
    extension = _extension(path)
    if extension in _CONVERT_FIRST:
        raise RuqLMError(f"{path}: {extension} files are not read; {_CONVERT_FIRST[extension]}")
    return FORMATS.get(extension, "text")


def data_files(path: Path) -> list[Path]:
    """The file itself, or a folder's data files in a fixed order. A note counts what is left out."""
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    skipped: list[Path] = []
    for entry, is_data in _walk(path, {path.resolve()}):
        (found if is_data else skipped).append(entry)
    skipped.sort(key=lambda entry: entry.name.startswith(_HIDDEN))
    if not found:
        for entry in skipped:
            file_format(entry)
        raise RuqLMError(f"{path} holds no data files ({', '.join(FORMATS)}, plain or gzipped)")
    if skipped:
        names = ", ".join(str(entry.relative_to(path)) for entry in skipped[:3]) + ", ..." * (len(skipped) > 3)
        logger.warning(f"{path}: skipped {len(skipped):,} hidden or unrelated ({names})")
    return found


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file, through gzip if it is compressed."""
    with path.open("rb", buffering=_HEAD) as file:
        assert isinstance(file, io.BufferedReader)
        if not file.peek().startswith(b"\x1f\x8b"):
            yield file
            return
        try:
            yield io.BufferedReader(gzip.GzipFile(fileobj=file), _HEAD)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise RuqLMError(f"{path}: the gzip data is damaged or cut short ({first_line(error)})") from error


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open a file in whichever encoding it has, with no BOM and with every line ending in a bare line feed."""
    with open_bytes(path) as file:
        head = file.peek()
        encoding = _encoding(head)
        start = head[:8192].decode(encoding or "ascii", "ignore")
        if encoding is None or "\0" in start or len(_CONTROL.findall(start)) > 2 + len(start) // 50:
            raise RuqLMError(f"{path} is binary data or damaged text; save it as text in UTF-8")
        if encoding.startswith("cp"):
            _note_encoding(path.parent.absolute(), encoding)
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeDecodeError as error:
            where = f", line {_line_at(file, file.tell() - len(error.object) + error.start)}" if path.is_file() else ""
            raise RuqLMError(
                f"{path}{where}: not valid {error.encoding.upper()}, unlike the text before it; "
                "mend it, or save the whole file as UTF-8"
            ) from error


def _encoding(head: bytes) -> str | None:
    """Unicode is never put to the guess, which takes some mixed Arabic and English in UTF-8 for Windows-1256."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf_16"
    text, length = codecs.utf_8_decode(head, "ignore", len(head) < _HEAD)
    valid, plain = len(text.encode()), len(text.encode("ascii", "ignore"))
    # A few bad bytes are damage, and are reported as such. Many NULs are UTF-16 without a BOM.
    if 4 * (length - valid) <= valid - plain and 50 * head.count(0) <= len(head):
        return "utf_8_sig"
    match = from_bytes(head, cp_isolation=_GUESSES, threshold=1.0, preemptive_behaviour=False).best()
    return match.encoding if match else None


@cache
def _note_encoding(folder: Path, encoding: str) -> None:
    """Once a folder, however many files it holds."""
    logger.info(f"Text in {folder} that is not Unicode is read as Windows-{encoding[2:]}")


def _line_at(file: io.BufferedReader, offset: int) -> int:
    file.seek(0)
    return 1 + sum(file.read(min(_HEAD, offset - start)).count(b"\n") for start in range(0, offset, _HEAD))


def _extension(path: Path) -> str:
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, bool]]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(_HIDDEN):
            yield entry, False
        elif not entry.is_dir():
            yield entry, entry.is_file() and _extension(entry) in FORMATS and not _ABOUT_THE_DATA.fullmatch(entry.name)
        elif entry.resolve() in seen or (entry / MANIFEST).exists():  # a loop of links, or a model that we wrote
            yield entry, False
        else:
            seen.add(entry.resolve())
            yield from _walk(entry, seen)
