"""The structures that Python and the kernel share. Addresses are integers, and strides are in bytes."""

from typing import NamedTuple

import numba
import numpy as np

QUERY_TILE = 16  # queries that share one reading of a head's keys
PADDING = 32  # elements that every scratch row is rounded up to: two of the widest registers
MORE, INVALID = -1, -2  # what `advance` returns when it is not done, and when a row has nothing to draw from
EVERY_SLOT, LAST_TOKENS, FIRST_PASS = range(3)  # what an operation applies to


class Op(NamedTuple):
    """One operation of a forward pass, from `width` numbers a slot at `source` to `size` at `target`."""

    code: int
    source: int = 0
    source_stride: int = 0
    width: int = 0
    target: int = 0
    target_stride: int = 0
    size: int = 0
    weight: int = 0
    extra: int = 0  # a second array: a bias, a table of positions, int8 scales, or cached values
    epsilon: float = 0.0
    cost: int = 0  # rough nanoseconds a slot, which decide how many threads are worth it
    key_cost: int = 0  # the same for each key that a slot attends to
    scope: int = EVERY_SLOT
    joined: bool = False  # splits into the same parts as the one before, so no thread waits between them


def _integers(names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names.split()]


OP = np.dtype([(name, np.float64 if name == "epsilon" else np.int64) for name in Op._fields])

# One sequence of the batch. Its window starts `dropped` tokens after its padding, and `cached` of it have their keys.
ROW = np.dtype(_integers("padding dropped cached finished"))

# One token of a pass. The last tokens of the rows come first, then any earlier ones that still lack their keys.
SLOT = np.dtype(_integers("row position token"))

STATE = np.dtype(
    _integers("vocab heads kv_heads head_dim context stride capacity residual queries cos sin")
    + _integers("rows batch tokens token_stride column keep_finished")  # the sequences, `column` tokens wide so far
    + _integers("slots slot_limit first count wanted")  # this pass: slots [first, count), and logits for [0, wanted)
    + _integers("ops op_count first_pass")  # the sampler is operation `op_count`
    + _integers("slot_budget ready invalid")
    + _integers("threads slots_a_thread mailboxes scratch scratch_stride")
    + _integers("greedy top_k min_length eos eos_count pad seed")
    + [(name, np.float64) for name in ("temperature", "top_p", "min_p", "penalty")]
)

# (state, op, first slot, last slot + 1, part, parts, this thread's scratch memory)
OPERATION = numba.void(numba.from_dtype(STATE), numba.from_dtype(OP), *[numba.int64] * 5)
