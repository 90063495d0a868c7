"""Share operations among threads, with no lock and no sleeping between them.

The caller posts parts to each thread's mailbox, and takes back any that nobody has started. So it never waits for a
thread that is late, absent or not scheduled, and the result is the same whichever thread ran a part.
"""

from typing import Any

import numba
from numba import int64, void

from .compiler import entry, helper
from .memory import atomic_add, atomic_read, atomic_replace, atomic_write, invoke, longs, op_at, pause, share, slot_at
from .records import EVERY_SLOT, LAST_TOKENS, STATE

# A mailbox holds the latest job, running counts of the parts taken and done, and whether its thread missed the last
# job. Each has a pair of cache lines, so that none moves between cores for another's sake. Before the first mailbox
# lie the flag that ends the helpers, and the address of the system's yield.
MAILBOX, _TAKEN, _DONE, _ABSENT = 512, 128, 256, 384
_SPINS = 128  # before an idle helper yields, and before the caller looks for parts that nobody took
_CALLER_SPINS = 4096  # before the caller yields: on a busy machine, that stops all progress for a time slice
_PATIENCE = 1000  # yields with no work, a few milliseconds, after which a helper ends
_THREAD_COST = 1000  # the least work, in the nanoseconds of `Op.cost`, that pays for another thread
_PART_COST = 40_000  # a longer share is cut up, so that a slow core can be relieved
# A job is one word. From the top: first operation (15 bits), threads (8), parts each (4), by slots (1), and the
# running count of parts at its end.
MAX_THREADS, _COUNT = 255, 2**35 - 1


@helper
def _slots(state: Any, index: int) -> tuple[int, int]:
    scope = op_at(state.ops, index).scope
    if scope == EVERY_SLOT:
        return state.first, state.count
    return 0, state.wanted if scope == LAST_TOKENS else state.first_pass


@helper
def _stage_end(state: Any, start: int, by_slots: bool) -> int:
    """Where threads must next wait for one another. Only attention reads what another slot wrote."""
    for index in range(start + 1, state.op_count):
        op = op_at(state.ops, index)
        if op.key_cost or not (by_slots or op.joined):
            return index
    return max(state.op_count, start + 1)


@helper
def _run(state: Any, start: int, by_slots: bool, part: int, parts: int, thread: int) -> None:
    first, last = _slots(state, start)
    if by_slots:
        first, last = share(first, last, part, parts)
        part, parts = 0, 1
    for index in range(start, _stage_end(state, start, by_slots)):
        op = op_at(state.ops, index)
        invoke(op.code, state, op, first, last, part, parts, state.scratch + thread * state.scratch_stride)


@helper
def _empty(state: Any, owner: int, thread: int) -> int:
    """Run what is left in a mailbox, and return how many parts that was."""
    mailbox, worked = state.mailboxes + (owner + 1) * MAILBOX, 0
    while True:
        job, taken = atomic_read(mailbox), atomic_read(mailbox + _TAKEN)
        left, each, threads = (job & _COUNT) - taken, job >> 36 & 15, job >> 40 & 255
        if left <= 0:
            return worked
        if atomic_replace(mailbox + _TAKEN, taken, taken + 1):
            by_slots, part = job >> 35 & 1 == 1, (owner + 1) * each - left
            if by_slots:  # later tokens attend to more, so the parts are dealt there and back
                part = (each - left) * threads + (threads - 1 - owner if (each - left) % 2 else owner)
            _run(state, job >> 48, by_slots, part, threads * each, thread)
            atomic_add(mailbox + _DONE, 1)
            worked += 1


@helper
def _relax(state: Any, spins: int, period: int) -> None:
    pause()
    if spins % period == 0:
        invoke(longs(state.mailboxes)[1])


@helper
def _share_out(state: Any, start: int, by_slots: bool, threads: int, each: int) -> None:
    for owner in range(threads - 1, -1, -1):
        mailbox = state.mailboxes + (owner + 1) * MAILBOX
        end = (atomic_read(mailbox) & _COUNT) + each
        atomic_write(mailbox, start << 48 | threads << 40 | each << 36 | by_slots << 35 | end)
    _empty(state, 0, 0)
    for owner in range(threads):
        mailbox, spins = state.mailboxes + (owner + 1) * MAILBOX, 0
        absent = longs(mailbox + _ABSENT)
        if absent[0]:
            absent[0] = _empty(state, owner, 0) == each
        while atomic_read(mailbox + _DONE) < atomic_read(mailbox) & _COUNT:
            spins += 1
            if spins == _SPINS:
                absent[0] = _empty(state, owner, 0) == each
            _relax(state, spins, _CALLER_SPINS)


@helper
def run_ops(state: Any, start: int, end: int) -> None:
    """Run a range of operations, stage by stage.

    Many slots are divided among the threads, so that activations stay with one core. A few are split by outputs, so
    that each weight is read by one core. That never pays for a tiny model, whose `slots_a_thread` is 0.
    """
    while start < end:
        first, last = _slots(state, start)
        slots = last - first
        by_slots = slots >= max(state.slots_a_thread * state.threads, 2)
        stop, cost = _stage_end(state, start, by_slots), 0
        for index in range(start, stop):
            cost += op_at(state.ops, index).cost * slots
        if op_at(state.ops, start).key_cost:
            for slot in range(first, last):
                cost += op_at(state.ops, start).key_cost * slot_at(state.slots, slot).position
        threads = min(state.threads, cost // _THREAD_COST, state.threads if state.slots_a_thread else slots)
        if threads > 1:
            each = 1 + (slots // (64 * threads + 1) if by_slots else cost // (threads * _PART_COST))
            _share_out(state, start, by_slots, threads, min(each, 8))
        elif slots:
            _run(state, start, by_slots, 0, 1, 0)
        start = stop


@entry(void(numba.from_dtype(STATE), int64))
def serve(state: Any, thread: int) -> None:
    """A helper thread: it works until it is told to end, or is left idle."""
    spins = 0
    while spins < _SPINS * _PATIENCE and not atomic_read(state.mailboxes):
        worked = _empty(state, thread, thread)
        if worked > 1:  # a long job, in which the neighbour may lag
            _empty(state, thread - 1, thread)
        spins = 1 if worked else spins + 1
        _relax(state, spins, _SPINS)
