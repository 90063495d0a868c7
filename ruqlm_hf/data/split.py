"""Choose the held-out text by a hash of its content, so that copies of a text always fall on one side."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from itertools import groupby

from ruqlm_base.errors import RuqLMError

from .records import LAST_LINE_START, LAST_WORD_START, MAX_PASSAGE, Passage, Record, cut

SHARE = 0.05
MAX_BYTES = 500_000  # about 100,000 tokens

Entry = tuple[int, int, Record]  # a record, after its key and its size in bytes


def entry(record: Record) -> Entry:
    """Measure and hash a record. White space around a text does not make it another text."""
    data = record.text.encode()
    return int.from_bytes(blake2b(data.strip(), digest_size=8).digest()), len(data), record


@dataclass(frozen=True)
class Split:
    """The keys of the held-out units. A unit is a record, or a piece of a document too long to hold out whole."""

    held: frozenset[int] = frozenset()
    whole_bytes: float = float("inf")  # the largest passage that is one unit
    piece: int = MAX_PASSAGE  # characters in the units of a larger one

    def side(self, entries: Iterable[Entry], held_out: bool) -> Iterator[Record]:
        """The records on one side. A passage after a gap opens afresh; the one before the gap does not close."""
        gap = False
        for key, size, record in entries:
            runs = self._runs(record) if self._is_cut(size, record) else ((key in self.held, record),)
            for held, run in runs:
                if held == held_out:
                    yield run._replace(opens=True) if gap and isinstance(run, Passage) else run
                gap = held != held_out

    def units(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for key, size, record in entries:
            if self._is_cut(size, record):
                yield from map(entry, self._pieces(record))
            else:
                yield key, size, record

    def _is_cut(self, size: int, record: Record) -> bool:
        if not isinstance(record, Passage) or len(record.text) <= self.piece:
            return False
        return size > self.whole_bytes or not (record.opens and record.closes)

    def _pieces(self, record: Record) -> Iterator[Passage]:
        assert isinstance(record, Passage)
        for text, opens, closes in cut(record.text, self.piece, LAST_LINE_START, LAST_WORD_START):
            yield Passage(text, opens and record.opens, closes and record.closes)

    def _runs(self, record: Record) -> Iterator[tuple[bool, Record]]:
        for held, group in groupby(self._pieces(record), key=lambda piece: entry(piece)[0] in self.held):
            pieces = list(group)
            yield held, Passage("".join(piece.text for piece in pieces), pieces[0].opens, pieces[-1].closes)


def choose_split(entries: Callable[[], Iterable[Entry]], total_bytes: int) -> Split:
    """Hold out `SHARE` of a corpus, up to `MAX_BYTES`: whole documents where they are small enough."""
    target = min(SHARE * total_bytes, MAX_BYTES)
    # The finer cuts serve a corpus that is one text repeated.
    for whole_bytes, piece in ((2 * target, min(max(int(target) // 16, 32), 4096)), (0, 32), (0, 4)):
        if held := _draw(Split(frozenset(), whole_bytes, piece).units(entries()), target):
            return Split(held, whole_bytes, piece)
    raise RuqLMError("the corpus is too small to hold any of it out for validation; add more text or examples")


def _draw(units: Iterable[Entry], target: float) -> frozenset[int]:
    """Take the units of lowest key that add up to the target, keeping only a few targets' worth in memory."""
    weights: dict[int, int] = {}  # bytes, over all copies
    highest: list[tuple[int, int]] = []
    kept, bound = 0, 1 << 64
    for key, size, record in units:
        if key >= bound or record.text.isspace():
            continue
        if key not in weights:
            heapq.heappush(highest, (-key, size))
            kept += size
        weights[key] = weights.get(key, 0) + size
        while kept > 4 * target and len(highest) > 64:
            negated, size = heapq.heappop(highest)
            kept, bound = kept - size, -negated
            del weights[bound]
    if len(weights) < 2:
        return frozenset()
    held, total = [], 0
    for key in sorted(weights):
        if total < target and total + weights[key] <= 1.25 * target:
            held.append(key)
            total += weights[key]
    return frozenset(held or [min(weights, key=lambda key: (weights[key], key))])
