"""Share operations among threads, with no lock and no sleeping between them.

The caller posts parts to each thread's mailbox, and takes back any that nobody has started. So it never waits for a
thread that is late, absent or not scheduled, and the result is the same whichever thread ran a part.
"""

import os
from typing import Any

import numba
from numba import int64, void

from .compiler import entry, helper
from .memory import atomic_add, atomic_read, atomic_replace, atomic_write, invoke, longs, op_at, pause, slot_at, slot_range
from .records import STATE

# A mailbox is two cache lines: the posted job and the count of its finished parts.
# The one before the first holds the flag that ends the helpers, and the address of the system's yield.
MAILBOX = 128
_DONE = 8
_SPINS = 64  # before each yield
_PATIENCE = 4000  # yields with no work, a few milliseconds, after which a helper ends
_THREAD_COST = int(os.environ.get("TC", 500))  # the least work, in the nanoseconds of `Op.cost`, that pays for another thread
_PART_COST = int(os.environ.get("PC", 40000))  # a longer share is cut up, so that a slow core can be relieved
_PARTS = 8


@helper
def _run(state: Any, index: int, part: int, parts: int, thread: int) -> None:
    """Run one part of an operation and of those joined to it."""
    while True:
        op = op_at(state.ops, index)
        invoke(op.code, state, op, part, parts, state.scratch + thread * state.scratch_stride)
        index += 1
        if index >= state.op_count or not op_at(state.ops, index).joined:
            return


@helper
def _empty(state: Any, owner: int, thread: int) -> bool:
    """Run what is left in a mailbox. A job is four 16-bit fields: operation, threads, parts each, and parts left."""
    mailbox, worked = state.mailboxes + (owner + 1) * MAILBOX, False
    while True:
        job = atomic_read(mailbox)
        if job & 0xFFFF == 0:
            return worked
        if atomic_replace(mailbox, job, job - 1):
            threads, each = job >> 32 & 0xFFFF, job >> 16 & 0xFFFF
            _run(state, job >> 48, (owner + 1) * each - (job & 0xFFFF), threads * each, thread)
            atomic_add(mailbox + _DONE, 1)
            worked = True


@helper
def _relax(state: Any, spins: int) -> None:
    pause()
    if spins % _SPINS == 0:
        invoke(longs(state.mailboxes)[1])


@helper
def run_ops(state: Any, index: int, end: int) -> None:
    """Run the operations of a range in order, each on as many threads as it is worth."""
    while index < end:
        start, cost = index, 0
        first, last = slot_range(state, op_at(state.ops, start))
        while index == start or (index < end and op_at(state.ops, index).joined):
            op = op_at(state.ops, index)
            cost += op.cost * (last - first)
            if op.key_cost:
                for slot in range(first, last):
                    cost += op.key_cost * slot_at(state.slots, slot).position
            index += 1
        threads = min(state.threads, cost // _THREAD_COST)
        if threads < 2:
            if first < last:
                _run(state, start, 0, 1, 0)
            continue
        each = min(1 + cost // (threads * _PART_COST), _PARTS)
        for owner in range(threads - 1, -1, -1):
            mailbox = state.mailboxes + (owner + 1) * MAILBOX
            atomic_write(mailbox + _DONE, 0)
            atomic_write(mailbox, start << 48 | threads << 32 | each << 16 | each)
        for owner in range(threads):
            _empty(state, owner, 0)
        for owner in range(threads):
            spins = 0
            while atomic_read(state.mailboxes + (owner + 1) * MAILBOX + _DONE) < each:
                spins += 1
                _relax(state, spins)


@entry(void(numba.from_dtype(STATE), int64))
def serve(state: Any, thread: int) -> None:
    """A helper thread: it works until it is told to end, or is left idle."""
    mailboxes, spins = state.mailboxes, 0
    while spins < _SPINS * _PATIENCE and not atomic_read(mailboxes):
        spins += 1
        if _empty(state, thread, thread):
            spins = 0
            if atomic_read(mailboxes + (thread + 1) * MAILBOX + _DONE) > 1:  # a long job: the neighbour may lag
                _empty(state, thread - 1, thread)
        else:
            _relax(state, spins)
