"""Store tokens in one file, and view that file as rows of any length.

The file holds uint32s: all plain text, then all examples, then three numbers an example (tokens, tokens before its
answer, bytes), then a footer. A token's top two bits say whether it starts a document and whether it is scored.
"""

import shutil
import struct
import tempfile
from bisect import bisect_left, insort
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from ruqlm_base.errors import RuqLMError

from .cache import new_entry
from .encoding import EncodedRecord
from .records import Passage

IGNORED = -100
_STARTS, _UNSCORED, _ID = 1 << 31, 1 << 30, (1 << 30) - 1
_TOKEN = struct.Struct("=I")
_FOOTER = struct.Struct("=4Q")  # tokens of text, tokens of examples, examples, bytes of text


def write_tokens(path: Path, records: Iterable[EncodedRecord]) -> None:
    """Write a token file, whole or not at all."""
    with new_entry(path) as file, tempfile.TemporaryFile(dir=path.parent) as examples:
        index, text_bytes = bytearray(), 0
        for record, ids, size, scored in records:
            if scored is not None:
                tokens = np.frombuffer(ids, np.uint32) | ~scored * np.uint32(_UNSCORED)
                tokens[0] |= _STARTS
                examples.write(tokens.data)
                index += struct.pack("=3I", len(tokens), scored.argmax(), size)
            elif isinstance(record, Passage):
                file.write(_TOKEN.pack(_TOKEN.unpack_from(ids)[0] | _STARTS) + ids[4:] if record.opens else ids)
                text_bytes += size
        footer = _FOOTER.pack(file.tell() // 4, examples.tell() // 4, len(index) // 12, text_bytes)
        examples.seek(0)
        shutil.copyfileobj(examples, file)
        file.write(index + footer)


def is_whole(path: Path) -> bool:
    """Whether a token file exists and is as long as its footer says."""
    try:
        words = np.memmap(path, np.uint32, "r")
        text_tokens, example_tokens, examples, _ = _FOOTER.unpack(words[-8:].tobytes())
    except (OSError, ValueError, struct.error):
        return False
    return len(words) == text_tokens + example_tokens + 3 * examples + 8 > 8


class TokenRows(Dataset[dict[str, torch.Tensor]]):
    """Rows of `input_ids`, unshifted `labels` and `position_ids`, each `context` long.

    Plain text flows across rows. Each row starts with the last token of the one before, so every token is a target
    exactly once. Examples are packed whole, in the rows after those. `tokens` counts the real tokens, and `bytes` the
    UTF-8 size of the scored text.
    """

    def __init__(self, path: Path, context: int, pad_id: int) -> None:
        if context < 2:
            raise RuqLMError(f"a row must hold at least 2 tokens, not {context}")
        self.path, self.context, self.pad_id = path, context, pad_id
        words = np.asarray(np.memmap(path, np.uint32, "r"))
        text_tokens, example_tokens, _, text_bytes = _FOOTER.unpack(words[-8:].tobytes())
        self._text, self._examples, index = np.split(words[:-8], [text_tokens, text_tokens + example_tokens])
        self._text_rows = -(-max(text_tokens - 1, 0) // (context - 1))

        lengths, prompts, sizes = index.reshape(-1, 3).T.astype(np.int64)
        answers = lengths - prompts
        # An over-long example loses the start of its prompt. Only an answer too long by itself loses its end.
        room = np.where(answers < context, context - answers, max(context // 4, 1))
        kept_prompts = np.minimum(prompts, room)
        kept_answers = np.minimum(answers, context - kept_prompts)
        self._starts = np.cumsum(lengths) - lengths
        self._skips, self._lengths = prompts - kept_prompts, kept_prompts + kept_answers
        self._order, self._row_starts = _pack(self._lengths, context)

        self.shortened, self.cut_answers = int((lengths > context).sum()), int((kept_answers < answers).sum())
        self.tokens: int = text_tokens + int(self._lengths.sum())
        self.bytes: int = text_bytes + int((sizes * kept_answers // answers).sum())

    def with_context(self, context: int) -> "TokenRows":
        """The same tokens in rows of another length, without tokenising again."""
        return TokenRows(self.path, context, self.pad_id)

    def __reduce__(self) -> tuple[type, tuple[Path, int, int]]:
        return TokenRows, (self.path, self.context, self.pad_id)  # a loader's workers map the file, not copy it

    def __len__(self) -> int:
        return self._text_rows + len(self._row_starts) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        real = self._real_tokens(range(len(self))[index])
        row = np.full(self.context, self.pad_id | _UNSCORED, np.int64)
        row[: len(real)] = real
        row[len(real) : len(real) + 1] |= _STARTS
        row[0] |= _STARTS
        ids, offsets = row & _ID, np.arange(self.context, dtype=np.int64)
        return {
            "input_ids": torch.from_numpy(ids),
            "labels": torch.from_numpy(np.where(row == ids, ids, IGNORED)),
            "position_ids": torch.from_numpy(offsets - np.maximum.accumulate(offsets * (row >= _STARTS))),
        }

    def _real_tokens(self, row: int) -> np.ndarray:
        if row < self._text_rows:
            return self._text[row * (self.context - 1) :][: self.context]
        first, last = self._row_starts[row - self._text_rows :][:2]
        parts = []
        for example in self._order[first:last]:
            tokens = self._examples[self._starts[example] :]
            parts += [tokens[:1], tokens[self._skips[example] :][1 : self._lengths[example]]]
        return np.concatenate(parts)


def _pack(lengths: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Best fit, longest first. Returns the examples in row order, and where each row starts among them."""
    row_of = np.empty(len(lengths), np.int64)
    rows_with: dict[int, list[int]] = {}  # by free space
    spaces: list[int] = []  # the keys of rows_with, sorted
    rows = 0
    for example in np.argsort(-lengths, kind="stable"):
        length = int(lengths[example])
        if (fit := bisect_left(spaces, length)) == len(spaces):
            row, space, rows = rows, context, rows + 1
        else:
            space = spaces[fit]
            row = rows_with[space].pop()
            if not rows_with[space]:
                del rows_with[space], spaces[fit]
        row_of[example] = row
        if space - length not in rows_with:
            insort(spaces, space - length)
        rows_with.setdefault(space - length, []).append(row)
    order = np.argsort(row_of, kind="stable")
    return order, np.searchsorted(row_of[order], np.arange(rows + 1))
