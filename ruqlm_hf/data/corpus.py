"""A corpus that is read once, split into training and held-out text, and tokenised through the cache."""

import hashlib
import logging
import marshal
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

from transformers import PreTrainedTokenizerFast

from ruqlm_base.errors import RuqLMError

from .cache import cache_folder, entry_path, writing_to
from .encoding import RecordEncoder
from .reader import Sources, read_records, text_records
from .records import Completion, Conversation, Passage, Record, batches
from .rows import TokenRows, is_whole, write_tokens
from .split import Entry, Split, choose_split, entry

logger = logging.getLogger(__name__)

TOKENIZER_SAMPLE_BYTES = 16_000_000  # training can take 100 bytes of memory for each, on text without spaces

_FORMAT = 1  # raise it when the same text and tokenizer would give another token file
_WORTH_A_NOTE = 20_000_000  # bytes, which take some seconds
_KINDS: tuple[type[Record], ...] = (Passage, Completion, Conversation)


class Corpus:
    """`documents` and `bytes` count all that was read for training, the part later held out included.

    `digest` changes with the text or with what is held out, and never with names, formats or encodings.
    """

    def __init__(self, records: Iterable[Record], validation: Iterable[Record] | None = None) -> None:
        self._spool = self._held_out = _Spool(records)
        if validation is None:
            self._split = choose_split(self._spool.entries, self._spool.bytes)
        else:
            self._held_out = _Spool(validation)
            self._split = Split(frozenset(key for key, _, _ in self._held_out.entries()))
            self._check_overlap()
        self.documents, self.bytes = self._spool.documents, self._spool.bytes
        self.has_answers = self._spool.has_answers
        split = (sorted(self._split.held), self._split.whole_bytes, self._split.piece)
        self.digest = _digest(self._spool.digest, self._held_out.digest, split)

    @classmethod
    def from_sources(
        cls, sources: Sources, text_field: str | None = None, validation: Sources | None = None
    ) -> "Corpus":
        """Read files, folders or Hub datasets. Without `validation`, a part of them is held out."""
        return cls(read_records(sources, text_field), read_records(validation, text_field) if validation else None)

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "Corpus":
        """Take each string as a document."""
        return cls(text_records(texts))

    def records(self, held_out: bool = False) -> Iterator[Record]:
        """The training part, or the held-out part."""
        return self._split.side((self._held_out if held_out else self._spool).entries(), held_out)

    def tokenizer_texts(self) -> Iterator[str]:
        """The training part; past `TOKENIZER_SAMPLE_BYTES`, a sample of about that size drawn evenly from it."""
        share = min(TOKENIZER_SAMPLE_BYTES / self.bytes, 1.0)
        if share < 1:
            logger.info(f"The tokenizer learns from {TOKENIZER_SAMPLE_BYTES // 10**6} MB, drawn evenly from the corpus")
        for index, record in enumerate(self.records()):
            # Steps of the golden ratio spread evenly, and never fall in step with a pattern in the corpus.
            if index * 0.6180339887498949 % 1 < share:
                yield from (text for _, text in record.turns) if isinstance(record, Conversation) else [record.text]

    def tokenize(self, tokenizer: PreTrainedTokenizerFast, context: int) -> tuple[TokenRows, TokenRows]:
        """The training rows and the held-out rows."""
        encoder = RecordEncoder(tokenizer)
        pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        sides = []
        for held_out in (False, True):
            path = entry_path(_digest(_FORMAT, self.digest, encoder.digest, held_out))
            if not is_whole(path):
                if self.bytes > _WORTH_A_NOTE and not held_out:
                    logger.info(f"Tokenising {self.bytes / 1e6:,.0f} MB into {path.parent}")
                write_tokens(path, encoder.encode(self.records(held_out)))
            sides.append(TokenRows(path, context, pad_id))
        train, valid = sides
        if shortened := train.shortened + valid.shortened:
            cut = train.cut_answers + valid.cut_answers
            logger.warning(
                f"Examples longer than the context of {context} tokens: "
                f"{shortened - cut:,} lose the start of their prompt, {cut:,} the end of their answer"
            )
        return train, valid

    def _check_overlap(self) -> None:
        shared = sum(size for key, size, _ in self._spool.entries() if key in self._split.held)
        if shared == self._spool.bytes:
            raise RuqLMError("all of the training text is in the validation text too; give other text for validation")
        if shared:
            logger.warning(f"{shared:,} bytes of training text are in the validation text too, and are not trained on")


class _Spool:
    """Records in a nameless temporary file: every later pass sees what the digest saw, and nothing is left behind."""

    def __init__(self, records: Iterable[Record]) -> None:
        folder = cache_folder()
        with writing_to(folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self._sizes: list[int] = []
        self.documents, self.bytes, self.has_answers = 0, 0, False
        digest = hashlib.sha256()
        for batch in batches(records):
            rows = [(key, size, _KINDS.index(type(record)), tuple(record)) for key, size, record in map(entry, batch)]
            data = marshal.dumps(rows, 2)  # later versions write shared objects differently from equal ones
            digest.update(data)
            with writing_to(folder):
                self._sizes.append(self._file.write(data))
                self._file.flush()
            self.documents += sum(not isinstance(record, Passage) or record.opens for record in batch)
            self.bytes += sum(row[1] for row in rows)
            self.has_answers |= any(row[2] for row in rows)
        if not self.documents:
            raise RuqLMError("the corpus has no text")
        self.digest = digest.hexdigest()

    def entries(self) -> Iterator[Entry]:
        offset = 0
        for length in self._sizes:
            self._file.seek(offset)
            offset += length
            for key, size, kind, fields in marshal.loads(self._file.read(length)):
                yield key, size, _KINDS[kind]._make(fields)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries again to write what a full disk refused
        file.close()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
