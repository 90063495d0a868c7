"""The decoding loop: move each row's window, fill its cache, run the table of operations, and draw."""

from typing import Any

import numba
from numba import int64

from .compiler import entry, helper
from .memory import longs, row_at, slot_at
from .records import INVALID, MORE, STATE
from .threads import run_ops


@helper
def _add_slot(state: Any, index: int, position: int) -> None:
    row, slot = row_at(state.rows, index), slot_at(state.slots, state.count)
    slot.row, slot.position = index, position
    slot.token = longs(state.tokens + index * state.token_stride)[row.padding + row.dropped + position]
    state.count += 1


@helper
def _plan_pass(state: Any) -> bool:
    """Fill the slots. True if every row's window fits in, so that this pass ends in logits."""
    state.count = 0
    for index in range(state.batch):
        row = row_at(state.rows, index)
        if state.keep_finished or not row.finished:
            while state.column - row.padding - row.dropped > state.context:
                row.dropped, row.cached = row.dropped + state.stride, 0
            _add_slot(state, index, state.column - row.padding - row.dropped - 1)
    active = state.count
    for index in range(active):
        last = slot_at(state.slots, index)
        row = row_at(state.rows, last.row)
        while row.cached < last.position:
            if state.count == state.slot_limit:
                state.first, state.wanted = active, 0
                return False
            _add_slot(state, last.row, row.cached)
            row.cached += 1
    for index in range(active):
        row_at(state.rows, slot_at(state.slots, index).row).cached += 1
    state.first, state.wanted = 0, active
    return True


@entry(int64(numba.from_dtype(STATE), int64))
def advance(state: Any, until: int) -> int:
    """Decode until the rows are `until` tokens wide or all finished, and return their width.

    At that width already, stop with the next logits ready. Return `MORE` once `state.slot_budget` is spent, so that
    Python can hear Ctrl-C.
    """
    budget = state.slot_budget
    while budget > 0:
        if not state.ready:
            state.ready = _plan_pass(state)
            run_ops(state, 0, state.op_count)
            state.first_pass, budget = 0, budget - state.count
        if state.ready:
            if state.column == until:
                return until
            run_ops(state, state.op_count, state.op_count + 1)
            if state.invalid:
                return INVALID
            state.ready, state.column, unfinished = 0, state.column + 1, False
            for index in range(state.batch):
                unfinished |= not row_at(state.rows, index).finished
            if state.column == until or not unfinished:
                return state.column
    return MORE
