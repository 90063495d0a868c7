"""Three demonstrations of RoPE, as text: its table, one query at several positions, and scores by distance."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ruqlm_base.errors import RuqLMError

from . import rope
from .rope import Floats

MAX_HEAD_DIM, MAX_POSITION = 1024, 10**8  # past that position, fp64 angles blur the sixth decimal


@dataclass(frozen=True)
class Lesson:
    """What to demonstrate. `pairs` are the positions of a query and a key."""

    head_dim: int = 4
    theta: float = 10000.0
    key_theta: float | None = None
    positions: Sequence[int] = (0, 1, 2)
    pairs: Sequence[tuple[int, int]] = ((5, 3), (100, 98), (1, 0))

    def __post_init__(self) -> None:
        if self.head_dim > MAX_HEAD_DIM:
            raise RuqLMError(f"head_dim is {self.head_dim}; a demonstration shows at most {MAX_HEAD_DIM}")
        for theta in {self.theta, self.theta if self.key_theta is None else self.key_theta}:
            if not theta >= 1:
                raise RuqLMError(f"theta must be at least 1, not {theta:g}: later pairs are to turn more slowly")
            rope.frequencies(self.head_dim, theta)
        places = [*self.positions, *(place for pair in self.pairs for place in pair)]
        if not (len(self.positions) and len(self.pairs) and all(0 <= place <= MAX_POSITION for place in places)):
            raise RuqLMError(f"give at least one position and one pair, all from 0 to {MAX_POSITION:,}")

    @property
    def query(self) -> Floats:
        return np.resize([1.0, 0.5, -0.3, 0.8], self.head_dim)

    @property
    def key(self) -> Floats:
        return np.resize([0.2, -0.7, 0.4, 0.1], self.head_dim)

    @property
    def setting(self) -> str:
        for_key = "" if self.key_theta is None else f" for the query and {self.key_theta:g} for the key"
        return f"head_dim {self.head_dim}, theta {self.theta:g}{for_key}"


def demonstrate(lesson: Lesson) -> str:
    """The three demonstrations. Each verdict is read from the numbers above it."""
    parts = [[f"RoPE with {lesson.setting}"], _table(lesson), _rotations(lesson), _scores(lesson)]
    return "\n\n".join("\n".join(lines) for lines in parts)


def _table(lesson: Lesson) -> list[str]:
    cos, sin = rope.table(lesson.positions, lesson.head_dim, lesson.theta)
    speeds = " ".join(f"{speed:.3g}" for speed in rope.frequencies(lesson.head_dim, lesson.theta))
    return [
        "1. The cos/sin table",
        f"Numbers i and i + {lesson.head_dim // 2} form a pair. The pairs' speeds, in radians a position: {speeds}",
        *_rows([*_by_position("cos", lesson, cos), *_by_position("sin", lesson, sin)]),
    ]


def _rotations(lesson: Lesson) -> list[str]:
    turned = rope.rotate(lesson.query, lesson.positions, lesson.theta)
    lines = [
        "2. One query at several positions",
        *_rows([("query", lesson.query), *_by_position("turned", lesson, turned)]),
    ]
    lines.append(
        f"Its length is {np.linalg.norm(lesson.query):.3f}, and once turned: {_list(np.linalg.norm(turned, axis=1))}"
    )
    if len(turned) > 1:
        lines.append(
            f"From each position to the next it moves by: {_list(np.linalg.norm(np.diff(turned, axis=0), axis=1))}"
        )
    return lines


def _scores(lesson: Lesson) -> list[str]:
    lines = ["3. The score of a query and a key", *_rows([("query", lesson.query), ("key", lesson.key)])]
    lines.append(f"  {'query at':>9} {'key at':>9} {'distance':>9} {'score':>11}")
    by_distance = defaultdict(list)
    for m, n in lesson.pairs:
        value = float(rope.score(lesson.query, lesson.key, m, n, lesson.theta, lesson.key_theta))
        by_distance[m - n].append(value)
        lines.append(f"  {m:9} {n:9} {m - n:9} {value:z11.6f}")
    for distance, values in by_distance.items():
        if len(values) > 1 and np.ptp(values) < 1e-6:
            lines.append(f"At distance {distance} the scores agree: where the two stand does not matter.")
        elif len(values) > 1:
            lines.append(
                f"At distance {distance} the scores differ by {np.ptp(values):.6f}: "
                "turned at different speeds, the two no longer keep their angle."
            )
    return lines


def _by_position(name: str, lesson: Lesson, vectors: Floats) -> list[tuple[str, Floats]]:
    return [(f"{name} at {position}", vector) for position, vector in zip(lesson.positions, vectors, strict=True)]


def _rows(rows: list[tuple[str, Floats]]) -> list[str]:
    width = max(len(label) for label, _ in rows)
    return [f"  {label:{width}} " + "".join(f"{number:z7.3f}" for number in vector) for label, vector in rows]


def _list(numbers: Iterable[float]) -> str:
    return " ".join(f"{number:.3f}" for number in numbers)
