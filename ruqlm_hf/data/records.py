"""What a corpus is made of: passages of plain text, and examples that have an answer."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_PASSAGE = 16_384  # characters; a longer document travels in pieces, which keeps memory flat
MAX_RECORD = 64_000_000  # characters in one JSON value or table cell, which a parser must hold whole
MAX_EXAMPLE = 1_000_000  # characters in a prompt and its answers, which are tokenised whole
# More records at a time would outlive the garbage collector's young generations, and set off full collections.
_BATCH_CHARACTERS, _BATCH_RECORDS = 1_000_000, 256

# Tokenizers start a new word at these places, so a text cut there gives the tokens of the whole.
LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
LAST_LINE_START = re.compile(r".*\n(?=\S)", re.DOTALL)


class Passage(NamedTuple):
    """A document of plain text, or a piece of a long one."""

    text: str
    opens: bool = True
    closes: bool = True


class Completion(NamedTuple):
    """A plain prompt and the text that follows it, which alone is learned."""

    prompt: str
    answer: str

    @property
    def text(self) -> str:
        return self.prompt + self.answer


class Conversation(NamedTuple):
    """Turns of (role, content). The assistant's are learned, except among the first `given` turns."""

    turns: tuple[tuple[str, str], ...]
    given: int = 0

    @property
    def text(self) -> str:
        return "\n".join(content for _, content in self.turns)

    @property
    def answer_turns(self) -> list[int]:
        """The indices of the turns that are learned."""
        return [index for index, (role, _) in enumerate(self.turns) if role == "assistant" and index >= self.given]

    @property
    def answer(self) -> str:
        return "".join(self.turns[index][1] for index in self.answer_turns)


Example = Completion | Conversation
Record = Passage | Example


def passages(chunks: Iterable[str]) -> Iterator[Passage]:
    """Cut one document into passages, at the same places however it arrives."""
    rest, opens = "", True
    for chunk in chunks:
        for piece in cut(rest + chunk, MAX_PASSAGE, LAST_WORD_START, LAST_LINE_START):
            if piece.closes:
                rest = piece.text
            else:
                yield Passage(piece.text, opens, False)
                opens = False
    if rest:
        yield Passage(rest, opens)


def cut(text: str, size: int, *places: re.Pattern[str]) -> Iterator[Passage]:
    """Cut a text into pieces of at most `size` characters, each at the first kind of place found in its second half."""
    start = 0
    while len(text) - start > size:
        matches = (place.match(text, start + size // 2, start + size) for place in places)
        end = next((match.end() for match in matches if match), start + size)
        yield Passage(text[start:end], start == 0, False)
        start = end
    yield Passage(text[start:], start == 0)


def batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Group records into lists of bounded size."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record.text)
        if size > _BATCH_CHARACTERS or len(batch) == _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
