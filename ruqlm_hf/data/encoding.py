"""Turn prompts, conversations and whole corpora into ids, with our tokenizer or another's."""

import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, takewhile
from operator import eq
from typing import NamedTuple

import numpy as np
from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerFast

from ruqlm_base.errors import RuqLMError, first_line

from .reader import Sources, read_records
from .records import Completion, Conversation, Example, Passage, Record, batches
from .tokenizer import ASSISTANT, CHAT_TEMPLATE, DIACRITICS, USER, strips_diacritics


class EncodedDocument(NamedTuple):
    """A document's int32 ids from the start token to EOS, and the UTF-8 size of the text that is scored.

    `scored` marks an example's answers. It is None for plain text, where every token after the first is scored.
    """

    ids: np.ndarray
    bytes: int
    scored: np.ndarray | None = None


def start_id(tokenizer: PreTrainedTokenizerFast) -> int:
    """The token that opens a document: BOS, or EOS where there is none."""
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def encode_prompt(tokenizer: PreTrainedTokenizerFast, text: str) -> list[int]:
    """The text, in which a typed `</s>` is only text. It opens as in `pipeline`, but is never empty or closed."""
    _check_unicode(text)
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    opens = not ids or tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    return [start_id(tokenizer)] * opens + ids


def encode_chat(tokenizer: PreTrainedTokenizerFast, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """A conversation in the tokenizer's chat template, up to where the next answer begins."""
    for message in messages:
        _check_unicode(message["content"])
    return _apply_template(tokenizer, messages, add_generation_prompt=True)


def encode_documents(
    tokenizer: PreTrainedTokenizerFast, sources: Sources, text_field: str | None = None
) -> Iterator[EncodedDocument]:
    """Read and encode a corpus in batches, yielding one document at a time."""
    ids, size = bytearray(), 0
    for record, piece, piece_size, scored in RecordEncoder(tokenizer).encode(read_records(sources, text_field)):
        ids += piece
        size += piece_size
        if not isinstance(record, Passage) or record.closes:
            yield EncodedDocument(np.frombuffer(ids, np.int32), size, scored)
            ids, size = bytearray(), 0


# A record, its ids as int32 bytes, the size of its scored text, and the mask of its answers if it has any.
EncodedRecord = tuple[Record, bytes, int, np.ndarray | None]
# An example is laid out as (text or ids, whether it is scored).
_Part = tuple[str | bytes, bool]


class RecordEncoder:
    """Encodes records for training and for scoring."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        if tokenizer.eos_token_id is None:
            raise RuqLMError("the tokenizer names no end token; set its eos_token")
        self.tokenizer, self._strips = tokenizer, strips_diacritics(tokenizer)
        # A copy, because every call of a transformers tokenizer leaves its own settings on the original.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        self.start, self.end = _packed([start_id(tokenizer)]), _packed([tokenizer.eos_token_id])
        added = tokenizer.get_added_vocab()
        ours = tokenizer.chat_template == CHAT_TEMPLATE and tokenizer.bos_token and {USER, ASSISTANT} <= added.keys()
        self._role_ids = {token: _packed([added[token]]) for token in (USER, ASSISTANT)} if ours else None
        everything_that_decides_ids = f"{self._backend.to_str()} {self.start!r} {self.end!r} {tokenizer.chat_template}"
        self.digest = hashlib.sha256(everything_that_decides_ids.encode()).hexdigest()

    def encode(self, records: Iterable[Record]) -> Iterator[EncodedRecord]:
        """While `tokenizers` works on one batch, without the GIL, we finish the last and read the next."""
        with ThreadPoolExecutor(2) as worker:  # with one, the cores idle between batches while it waits for the GIL
            waiting = None
            for batch in batches(records):
                layouts = [None if isinstance(record, Passage) else self._layout(record) for record in batch]
                texts = []
                for record, layout in zip(batch, layouts, strict=True):
                    texts += [record.text] if layout is None else [part for part, _ in layout if isinstance(part, str)]
                job = worker.submit(self._backend.encode_batch_fast, texts, add_special_tokens=False)
                yield from waiting or ()
                waiting = self._assemble(batch, layouts, job)
            yield from waiting or ()

    def _assemble(
        self, batch: list[Record], layouts: list[list[_Part] | None], job: Future[list[Encoding]]
    ) -> Iterator[EncodedRecord]:
        encoded = (_packed(encoding.ids) for encoding in job.result())
        for record, layout in zip(batch, layouts, strict=True):
            if isinstance(record, Passage):
                ids = self.start * record.opens + next(encoded) + self.end * record.closes
                yield record, ids, self._size(record.text), None
            elif layout:
                whole, scored = bytearray(), bytearray()
                for part, flag in layout:
                    whole += next(encoded) if isinstance(part, str) else part
                    scored += bytes([flag]) * (len(whole) // 4 - len(scored))
                yield record, bytes(whole), self._size(record.answer), np.frombuffer(scored, bool)

    def _size(self, text: str) -> int:
        """Marks that the tokenizer drops are not scored, so counting them would flatter bits per byte."""
        return len((re.sub(DIACRITICS, "", text) if self._strips else text).encode())

    def _layout(self, example: Example) -> list[_Part]:
        if isinstance(example, Completion):
            # Encoded apart, so that the prompt has the tokens that it will have when the model is asked.
            return [(self.start, False), (example.prompt, False), (example.answer, True), (self.end, True)]
        if self._role_ids is None:
            return self._layout_by_template(example)
        parts: list[_Part] = [(self.start, False)]
        answers = set(example.answer_turns)
        for index, (role, content) in enumerate(example.turns[: max(answers) + 1]):
            if role == "assistant":
                parts += [(self._role_ids[ASSISTANT], False), (content, index in answers), (self.end, index in answers)]
            else:
                parts += [(b"" if role == "system" and index == 0 else self._role_ids[USER], False), (content, False)]
        return parts

    def _layout_by_template(self, chat: Conversation) -> list[_Part]:
        """In another's template, an answer is what its turn adds to the prompt for it, up to a closing token."""
        messages = [{"role": role, "content": content} for role, content in chat.turns[: chat.answer_turns[-1] + 1]]
        ids = _apply_template(self.tokenizer, messages)
        scored = np.zeros(len(ids), bool)
        closing = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        for index in chat.answer_turns:
            asked = _apply_template(self.tokenizer, messages[:index], add_generation_prompt=True) if index else []
            answered = _apply_template(self.tokenizer, messages[: index + 1])
            start, end = max(_shared_start(asked, ids), 1), _shared_start(answered, ids)
            if end <= start:
                raise RuqLMError("the chat template rewrites earlier turns, so answers can't be told from prompts")
            scored[start : max((i + 1 for i in range(start, end) if ids[i] in closing), default=end)] = True
        pairs = list(zip(ids, scored.tolist(), strict=True))[: np.flatnonzero(scored)[-1] + 1]
        return [(_packed(token for token, _ in run), flag) for flag, run in groupby(pairs, key=lambda pair: pair[1])]


def _apply_template(
    tokenizer: PreTrainedTokenizerFast, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = False
) -> list[int]:
    if tokenizer.chat_template is None:
        raise RuqLMError("the tokenizer has no chat template; use plain prompts, or add a chat_template.jinja to it")
    try:
        return tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=add_generation_prompt, sanitize_control_tokens=True, return_dict=False
        )
    except (TemplateError, ValueError) as error:
        raise RuqLMError(f"the chat template refuses this conversation: {first_line(error)}") from error


def _shared_start(first: list[int], second: list[int]) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def _check_unicode(text: str) -> None:
    """A terminal that is not UTF-8 hands Python its bytes as lone surrogates, which `tokenizers` can't take."""
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise RuqLMError("the prompt is not valid Unicode; set the terminal to UTF-8")


def _packed(ids: Iterable[int]) -> bytes:
    return array("i", ids).tobytes()
